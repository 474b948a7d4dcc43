"""Which columns of a pass each lane of the fused product decodes."""

import functools

from qdequant.formats import QUAD, BlockFormat
from qdequant.ops.linear.tiling import GROUP_ROWS, LANES_PER_ROW, Tiling
from qdequant.ptx import LANES, VECTOR_BYTES, Code, Index, Int, UnalignedSharedMemory

# Pairs of position bits that cut 256 values in four, and how many cache lines a row of 16-bit activations then
# takes to load. Which is cheapest to decode depends on the bytes and scales that a format's values share.
_QUARTERINGS = {(64, 128): 4, (16, 128): 2, (32, 64): 2, (16, 32): 1}
_INSTRUCTIONS_PER_CACHE_LINE = 6


def lane_positions(code: Code, tiling: Tiling) -> list[Index]:
    """The first column, within a pass, of each run of four that this lane decodes."""
    return _positions(code, tiling, _cheapest_quartering(tiling))


def _positions(code: Code, tiling: Tiling, quartering: tuple[int, int]) -> list[Index]:
    thread, format = code.special("tid.x"), tiling.format
    lane, warp = Index(thread % LANES_PER_ROW, LANES_PER_ROW - 1), Index(thread // LANES, tiling.warps - 1)
    quarter, span = lane, warp
    if tiling.one_row and format.block_values == tiling.warp_values and format.block_bytes % VECTOR_BYTES:
        # Quarters of one block would lie in the same banks, so a row's lanes take one quarter of four blocks.
        quarter, span = warp % LANES_PER_ROW, warp // LANES_PER_ROW * LANES_PER_ROW + lane
    low, high = quartering
    first = quarter % 2 * low + quarter // 2 * high + span * tiling.warp_values
    return [first + at for at in range(0, tiling.warp_values, QUAD) if not at & (low | high)]


@functools.cache
def _cheapest_quartering(tiling: Tiling) -> tuple[int, int]:
    format = tiling.format
    if not isinstance(format, BlockFormat):
        run = VECTOR_BYTES // 2  # a vector of 16-bit activations
        return run, 2 * run

    def cost(quartering: tuple[int, int]) -> int:
        code = Code()
        positions = _positions(code, tiling, quartering)
        for _ in range(2):  # the second row reuses what depends on the positions alone, as every step does
            before, memory = len(code), UnalignedSharedMemory(code.register(Int), tiling.alignment)
            for at in positions:
                format.codes(memory, memory, at)
        cache_lines = 0 if tiling.one_row else _QUARTERINGS[quartering] * GROUP_ROWS
        return len(code) - before + _INSTRUCTIONS_PER_CACHE_LINE * cache_lines

    return min(_QUARTERINGS, key=cost)
