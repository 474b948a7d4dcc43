"""A K/V cache and attention in plain NumPy, and a real cache driven alongside it."""

import dataclasses

import gguf
import numpy as np

from qdequant import KVCache
from qdequant.dtypes import bfloat16
from tests.support import assert_same_bits, poisoned, relative_error, to_device, to_host

GGUF_TYPES = {bits: gguf.GGMLQuantizationType[f"Q{bits}_0"] for bits in (4, 5, 8)}
DTYPES = (np.dtype(np.float32), np.dtype(np.float16), bfloat16())
TOLERANCE = 3e-3
BFLOAT16_ROUNDING = 2e-3


def round_trip(rows, bits):
    """gguf's own quantizers where it has one, and Q4_0's rule at the other widths."""
    if bits == 16:
        return rows.astype(np.float16).astype(np.float32)
    if bits in GGUF_TYPES:
        return gguf.dequantize(gguf.quantize(rows, GGUF_TYPES[bits]), GGUF_TYPES[bits])
    groups, zero = rows.reshape(-1, 32), np.float32(2 ** (bits - 1))
    scale = np.take_along_axis(groups, abs(groups).argmax(-1, keepdims=True), -1) / -zero
    inverse = np.divide(1, scale, out=np.zeros_like(scale), where=scale != 0)
    codes = np.trunc(groups * inverse + (zero + np.float32(0.5))).clip(0, 2 * zero - 1)
    return (scale.astype(np.float16).astype(np.float32) * (codes - zero)).reshape(rows.shape)


def hadamard(rows):
    """Sylvester's matrix by butterflies in float32, shortest stride first."""
    size = rows.shape[-1] & -rows.shape[-1]
    result = rows
    for stride in (1 << level for level in range(size.bit_length() - 1)):
        pairs = result.reshape(-1, 2, stride)
        result = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], axis=1)
    return result.reshape(rows.shape) * np.float32(size**-0.5)


def stored(rows, bits, recent_start, rotate):
    """What a cache gives back for one side of one sequence."""
    if not len(rows):
        return rows
    dim = rows.shape[-1]
    turn = hadamard if rotate and bits < 8 else lambda same: same
    rows = turn(np.pad(rows, [(0, 0), (0, 0), (0, -dim % 32)]))
    result = round_trip(rows, bits)
    if bits < 8 and recent_start < len(rows):
        result[recent_start:] = round_trip(rows[recent_start:], 8)
    return turn(result)[..., :dim]


def attention(q, k, v, scale=None, sliding_window=None, softcap=None, sinks=None):
    """In float64, for queries at the last positions of `k` and `v`."""
    q, k, v = (np.asarray(array, np.float64).swapaxes(0, 1) for array in (q, k, v))
    (heads, rows, dim), (kv_heads, length, _) = q.shape, k.shape
    scores = (q.reshape(kv_heads, -1, dim) @ k.swapaxes(1, 2)).reshape(heads, rows, length)
    scores *= dim**-0.5 if scale is None else scale
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)
    age = np.arange(length - rows, length)[:, None] - np.arange(length)
    scores[:, (age < 0) | (age >= (sliding_window or length))] = -np.inf
    largest = scores.max(-1, keepdims=True)
    weights = np.exp(scores - largest)
    total = weights.sum(-1, keepdims=True)
    if sinks is not None:
        total += np.exp(np.asarray(sinks, np.float64)[:, None, None] - largest)
    return ((weights / total).reshape(kv_heads, -1, length) @ v).reshape(q.shape).swapaxes(0, 1)


def fill_with_nan(cache):
    """All ones is NaN as a scale and as a float16 value."""
    cache._storage.pool.fill(0xFF)
    cache._storage.rings.fill(0xFF)


@dataclasses.dataclass
class History:
    rows: np.ndarray
    """(length, layers, side, heads, head_dim), as appended."""
    recent_start: int = 0

    def cut(self, length):
        return History(self.rows[:length], min(self.recent_start, length))


class Mirror:
    """A cache whose memory starts as NaN, and a record of all that went into it."""

    def __init__(self, num_layers=1, num_kv_heads=2, head_dim=64, *, capacity=2048, seed=0, **options):
        self.cache = KVCache(num_layers, num_kv_heads, head_dim, capacity=capacity, **options)
        fill_with_nan(self.cache)
        self.random = np.random.default_rng(seed)
        self.row_shape = (num_layers, 2, num_kv_heads, head_dim)
        self.widths = np.stack(
            [np.broadcast_to(bits, num_layers) for bits in (self.cache.k_bits, self.cache.v_bits)], 1
        )
        self.histories = {}
        self.counts, self.step_rows = {}, 0

    def new(self, length=0):
        seq = self.cache.new_sequence()
        self.histories[seq] = History(np.empty((0, *self.row_shape), np.float32))
        if length:
            self.step({seq: length})
        return seq

    def fork(self, seq, length=None):
        child = self.cache.fork(seq, length)
        self.histories[child] = self.histories[seq].cut(len(self.histories[seq].rows) if length is None else length)
        return child

    def truncate(self, seq, length):
        self.cache.truncate(seq, length)
        self.histories[seq] = self.histories[seq].cut(length)

    def free(self, seq):
        self.cache.free(seq)
        del self.histories[seq]

    def plan(self, counts, rows=None, dtype=np.float32, pad_to=None):
        """Plans a step, and returns the rows that must be appended in it."""
        self.cache.plan(counts, pad_to=pad_to)
        self.counts, self.step_rows = counts, pad_to or sum(counts.values())
        if rows is None:
            rows = self.random.standard_normal((self.step_rows, *self.row_shape), np.float32).astype(dtype)
        recent = self.cache.recent if self.widths.min() < 8 else 0
        for seq, new_rows in self._by_sequence(rows):
            history = self.histories[seq]
            history.rows = np.concatenate([history.rows, new_rows.astype(np.float32)])
            history.recent_start = max(history.recent_start, len(history.rows) - recent)
        return rows

    def step(self, counts, rows=None, dtype=np.float32, pad_to=None):
        rows = self.plan(counts, rows, dtype, pad_to)
        for layer in range(self.cache.num_layers):
            self.cache.append(layer, to_device(rows[:, layer, 0]), to_device(rows[:, layer, 1]))

    def expected(self, seq, layer=0):
        history = self.histories[seq]
        return [
            stored(history.rows[:, layer, side], bits, history.recent_start, self.cache.rotate)
            for side, bits in enumerate(self.widths[layer])
        ]

    def check_read(self, seq, dtype=np.float32):
        assert self.cache.length(seq) == len(self.histories[seq].rows)
        assert self.cache.recent_start(seq) == self.histories[seq].recent_start
        for layer in range(self.cache.num_layers):
            for found, expected in zip(self.cache.read(seq, layer, dtype), self.expected(seq, layer), strict=True):
                assert_same_bits(to_host(found), expected.astype(dtype))

    def queries(self, group_size, dtype=np.float32):
        shape = (self.step_rows, group_size * self.cache.num_kv_heads, self.cache.head_dim)
        return self.random.standard_normal(shape, np.float32).astype(dtype)

    def attend(self, q, layer=0, sinks=None, **options):
        out = poisoned(q.shape, q.dtype)
        sinks = None if sinks is None else to_device(sinks)
        assert self.cache.attend(layer, to_device(q), sinks=sinks, out=out, **options) is out
        return to_host(out)

    def check_attend(self, q, layer=0, tolerance=TOLERANCE, **options):
        self.check_output(q, self.attend(q, layer, **options), layer, tolerance, **options)

    def check_output(self, q, found, layer=0, tolerance=TOLERANCE, **options):
        """Row by row: the large early rows of a prompt would otherwise hide an error in the late ones."""
        tolerance += BFLOAT16_ROUNDING if q.dtype == bfloat16() else 0
        for (seq, queries), (_, rows) in zip(self._by_sequence(q), self._by_sequence(found), strict=True):
            expected = attention(queries, *self.expected(seq, layer), **options)
            errors = np.array([relative_error(*pair) for pair in zip(rows, expected, strict=True)])
            assert errors.max() < tolerance, f"row {errors.argmax()} of {seq}"
        assert not found[sum(self.counts.values()) :].astype(np.float32).any()

    def _by_sequence(self, rows):
        return zip(self.counts, np.split(rows, np.cumsum(list(self.counts.values())))[:-1], strict=True)
