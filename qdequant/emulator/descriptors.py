"""The operands of `wgmma` in shared memory: with no swizzle, or K-major with the 128-byte swizzle."""

import numpy as np

from .datatypes import Value
from .races import LINE_BYTES
from .thread_set import WARP_SIZE, Indices
from .threads import Threads

_MATRIX = 8  # rows and columns
_ROW_BYTES = 128  # with the swizzle
_STEP_BYTES = 32  # of such a row, for one instruction
_PATTERN_BYTES = _MATRIX * _ROW_BYTES

# A descriptor's fields, which count lines. A swizzled K-major operand has no use for the leading offset.
_FIELD = 0x3FFF
_START, _LEADING_OFFSET, _STRIDE_OFFSET = 0, 16, 32
_SWIZZLED = 1 << 62 | _PATTERN_BYTES // LINE_BYTES << _STRIDE_OFFSET


def read_operand(
    descriptor: Value,
    threads: Threads,
    dtype: type[np.generic],
    rows: int,
    first_rows: Value | int = 0,
    is_transposed: bool = False,
) -> tuple[Value, Indices]:
    """Each warp's rows of 32 bytes, as float32, and their lines. Warps share their tiles, so each is read only once."""
    leaders = threads.leaders
    address = _line_addresses(_of_each_warp(descriptor, threads), leaders, rows, first_rows, is_transposed)
    _, first, tile = np.unique(leaders.block << 32 | address[:, 0], return_index=True, return_inverse=True)
    readers = leaders.select(np.repeat(first, address.shape[1]))
    _, items, lines = leaders.batch.shared.locate_lines(address[first].ravel().view(np.uint64), readers)
    numbers = items.take(lines).view(np.uint16).reshape(len(first), -1, 2, _MATRIX, _MATRIX)
    matrices = numbers.transpose(0, 1, 4, 2, 3) if is_transposed else numbers.swapaxes(2, 3)
    values = np.ascontiguousarray(matrices.reshape(len(first), rows, 2 * _MATRIX)).view(dtype).astype(np.float32)
    return values[tile], lines.reshape(len(first), -1)[tile]


def _of_each_warp(descriptor: Value, threads: Threads) -> Indices:
    by_lane = threads.spread(descriptor).reshape(-1, WARP_SIZE)
    if (wrong := by_lane != by_lane[:, :1]).any():
        raise threads.fault(wrong.ravel(), "the lanes of a warp have different descriptors")
    return np.asarray(by_lane[:, 0], np.intp)


def _line_addresses(
    descriptor: Indices, leaders: Threads, rows: int, first_rows: Value | int, is_transposed: bool
) -> Indices:
    """For each warp, the lines of its 8 x 8 matrices: two along K for each eight rows."""
    start, leading, stride = (
        (descriptor >> at & _FIELD) * LINE_BYTES for at in (_START, _LEADING_OFFSET, _STRIDE_OFFSET)
    )
    eight, half, line = np.indices((rows // _MATRIX, 2, _MATRIX)).reshape(3, -1)
    corner = (start + first_rows // _MATRIX * stride)[:, None] + eight * stride[:, None]
    mode = descriptor & ~(_FIELD << _START | _FIELD << _LEADING_OFFSET)
    if not (mode & ~(_FIELD << _STRIDE_OFFSET)).any():
        return np.asarray(corner + half * leading[:, None] + line * LINE_BYTES)
    if (wrong := (mode != _SWIZZLED) | is_transposed).any():
        raise leaders.fault(
            wrong,
            f"expected no swizzle, or K-major with the 128-byte swizzle, a stride offset of {_PATTERN_BYTES} and no "
            f"base offset, found the descriptor {int(descriptor[wrong][0]) % 2**64:#x}",
        )
    if (wrong := (start % _PATTERN_BYTES >= _ROW_BYTES) | (start % _STEP_BYTES != 0)).any():
        raise leaders.fault(
            wrong,
            f"expected B to start 0, 32, 64 or 96 bytes past a multiple of {_PATTERN_BYTES}, "
            f"found {int(start[wrong][0]):#x}",
        )
    address: Indices = corner + half * LINE_BYTES + line * _ROW_BYTES
    return address ^ address // _ROW_BYTES % _MATRIX * LINE_BYTES
