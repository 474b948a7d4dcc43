"""What a cache gives back for the rows that it was given, in NumPy, rounding as docs/kvcache-layout.md says."""

import gguf
import numpy as np

GGUF_TYPES = {bits: gguf.GGMLQuantizationType[f"Q{bits}_0"] for bits in (4, 5, 8)}
SINK_TOKENS = 8


def marked(scales, marks):
    """Float16 scales, whose lowest bits are the groups' marks if there are any."""
    halves = scales.astype(np.float16)
    if marks is not None:
        halves = (halves.view(np.uint16) & 0xFFFE | marks.reshape(halves.shape)).view(np.float16)
    return halves.astype(np.float32)


def with_room_for_marks(scales, marks):
    """Each magnitude rounded up to an odd or even multiple of 2^-24, as far as float32 holds one plus it."""
    base = 1 - marks.reshape(scales.shape) * 2.0**-24
    exact = abs(scales) + base
    nearest = exact.astype(np.float32)
    above = np.where(nearest < exact, np.nextafter(nearest, np.float32(np.inf)), nearest)
    return np.copysign(above - base.astype(np.float32), scales)


def round_trip(rows, bits, marks=None):
    """gguf's own quantizers where it has one and there are no marks, and else the rule of Q8_0 or Q4_0."""
    if bits == 16:
        return rows.astype(np.float16).astype(np.float32)
    if bits in GGUF_TYPES and marks is None:
        blocks = gguf.quantize(rows.reshape(-1, 32), GGUF_TYPES[bits])
        return gguf.dequantize(blocks, GGUF_TYPES[bits]).reshape(rows.shape)
    groups, zero = rows.reshape(-1, 32), np.float32(2 ** (bits - 1))
    extreme = np.take_along_axis(groups, abs(groups).argmax(-1, keepdims=True), -1)
    scale = abs(extreme) / 127 if bits == 8 else extreme / -zero
    if marks is not None:
        scale = with_room_for_marks(scale, marks)
    scaled = groups * np.divide(1, scale, out=np.zeros_like(scale), where=scale != 0)
    if bits == 8:
        codes = gguf.quants.np_roundf(scaled) + zero
    else:
        codes = np.trunc(scaled + (zero + np.float32(0.5))).clip(0, 2 * zero - 1)
    return (marked(scale, marks) * (codes - zero)).reshape(rows.shape)


def fused(a, b, c):
    return (np.float64(a) * b + c).astype(np.float32)


def sum_of_lanes(parts):
    """The four lanes of a group, which are the second axis."""
    return (parts[:, :1] + parts[:, 1:2]) + (parts[:, 2:3] + parts[:, 3:])


def dot_of_lane(a, b):
    total = np.zeros_like(a[..., :1])
    for j in range(8):
        total = fused(a[..., j : j + 1], b[..., j : j + 1], total)
    return total


def dot_of_group(a, b):
    """Of (groups, 4, 8), as (groups, 1, 1)."""
    return sum_of_lanes(dot_of_lane(a, b))


def searched_round_trip(rows, bits, marks=None):
    groups, zero = rows.reshape(-1, 32), np.float32(2 ** (bits - 1))
    size = -np.take_along_axis(groups, abs(groups).argmax(-1, keepdims=True), -1)[..., None]
    units = groups.reshape(-1, 4, 8) * np.divide(1, size, out=np.zeros_like(size), where=size != 0)
    levels, cross, squares = np.zeros_like(units), np.zeros_like(size), np.ones_like(size)
    last = 2 * zero - 1
    for reach in zero - np.float32(0.3) + np.float32([0, 0.5, 1]):
        fraction = fused(units, reach * (1 / last), zero / last).clip(0, 1)
        tried = fused(fraction, last, 2.0**23) - (2**23 + zero)
        found = tried, dot_of_group(tried, units), dot_of_group(tried, tried)
        is_better = found[1] * found[1] * squares > cross * cross * found[2]
        levels, cross, squares = (
            np.where(is_better, *pair) for pair in zip(found, (levels, cross, squares), strict=True)
        )
    return (marked(size * (cross / squares), marks) * levels).reshape(rows.shape)


def center_of(sink_tokens):
    samples = sink_tokens[1:].reshape(SINK_TOKENS - 1, -1, 4, 8)
    low, high = samples.min(0), samples.max(0)
    mean = (sum(samples) - low - high) * np.float32(1 / 5)
    spread = np.zeros_like(mean)
    for sample in samples:
        spread = fused(sample - mean, sample - mean, spread)
    squares = fused(low - mean, mean - low, fused(high - mean, mean - high, spread))
    noise = sum_of_lanes(sum(squares[..., j : j + 1] for j in range(8))) * np.float32(2 / 4)
    with np.errstate(divide="ignore", invalid="ignore"):
        share = noise / dot_of_group(mean, mean)
    return round_trip(np.where(share < 1, mean * (1 - share), 0), 16).reshape(sink_tokens.shape[1:])


def is_harmed(rows, center):
    """For each group, whether the centre would add over a quarter to its sum of squares."""
    plain, centered = rows.reshape(-1, 4, 8), (rows - center).reshape(-1, 4, 8)
    excess = sum_of_lanes(fused(dot_of_lane(plain, plain), -1.25, dot_of_lane(centered, centered)))
    return excess.reshape(*rows.shape[:-1], -1) > 0


def hadamard(rows, largest=256):
    """Sylvester's matrix by butterflies in float32, shortest stride first."""
    size = min(rows.shape[-1] & -rows.shape[-1], largest)
    result = rows
    for stride in (1 << level for level in range(size.bit_length() - 1)):
        pairs = result.reshape(-1, 2, stride)
        result = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], axis=1)
    return result.reshape(rows.shape) * np.float32(size**-0.5)


def stored(rows, bits, recent_start, rotate, center=None, largest_rotation=256):
    """One side of one sequence."""
    if not len(rows):
        return rows
    dim, rotated = rows.shape[-1], rotate and bits < 8
    centered = (rotate if center is None else center) and bits < 16
    first = SINK_TOKENS if rotated or centered else 0

    def turn(rows):
        return hadamard(rows, largest_rotation) if rotated else rows

    rows = turn(np.pad(rows, [(0, 0), (0, 0), (0, -dim % 32)]))
    result = round_trip(rows, 16) if first else rows.copy()
    if len(rows) > first:
        marks, start = None, max(recent_start, first)
        if centered:
            middle = center_of(result[:first])
            marks = is_harmed(rows, middle)
            middle = np.where(marks.repeat(32, -1), 0, middle)
            rows = rows - middle

        def coded(code, bits, start):
            return code(rows[start:], bits, None if marks is None else marks[start:])

        result[first:] = coded(searched_round_trip if first and bits <= 4 else round_trip, bits, first)
        if bits < 8 and start < len(rows):
            result[start:] = coded(round_trip, 8, start)
        if centered:
            result[first:] += middle[first:]
    return turn(result)[..., :dim]
