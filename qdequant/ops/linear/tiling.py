"""How the fused product divides its work and its shared memory.

A tile is 16 weight rows, and a pass is as many columns as a block's warps decode at once. One step of a block is one
pass over one tile. A block goes through all its tiles before the next pass, so its activations stay in registers.
"""

import math
from dataclasses import dataclass

from qdequant.device import Properties
from qdequant.formats import BlockFormat, Format
from qdequant.ptx import LANES, VECTOR_BYTES, WORD_BYTES
from qdequant.sizes import ceil_div

LANES_PER_ROW = 4
TILE_ROWS = 16
GROUP_ROWS = 8
"""The activation rows of one `mma`. More rows are further groups, each with blocks of its own."""

_LANE_VALUES = 64
_PLAIN_LANE_BYTES = 64
_WARPS, _WARPS_FOR_SHORT_ROWS = 8, 4
_RESIDENT_WARPS = 16
"""What a multiprocessor's registers hold, at 128 for each thread."""
_SUMS_PER_LANE = 16
"""Bounds a block's tiles, so that the largest tiling fits the 99 KB of the smallest GPUs."""


@dataclass(frozen=True)
class Tiling:
    format: Format
    warps: int
    row_alignment: int
    """Divides the address of every weight row."""
    one_row: bool
    """Whether each block multiplies codes with a single activation row."""

    @property
    def threads(self) -> int:
        return self.warps * LANES

    @property
    def warp_values(self) -> int:
        if isinstance(self.format, BlockFormat):
            return LANES_PER_ROW * _LANE_VALUES
        return LANES_PER_ROW * _PLAIN_LANE_BYTES // max(self.format.block_bytes, 2)

    @property
    def pass_values(self) -> int:
        return self.warp_values * self.warps

    @property
    def pass_bytes(self) -> int:
        return self.format.bytes_of(self.pass_values)

    @property
    def alignment(self) -> int:
        """Divides the address of every pass. Copies start at the aligned vector before it, so rows land skewed."""
        return math.gcd(self.row_alignment, self.pass_bytes, VECTOR_BYTES)

    @property
    def row_vectors(self) -> int:
        return ceil_div(self.pass_bytes + VECTOR_BYTES - self.alignment, VECTOR_BYTES)

    @property
    def row_pitch(self) -> int:
        """Has room for reads past the end. An odd number of vectors puts a warp's eight rows in different banks."""
        return (self.row_vectors + 1 | 1) * VECTOR_BYTES

    @property
    def lane_sums(self) -> int:
        """How many numbers of a tile's result each lane has a share in."""
        return 2 if self.one_row else 4

    @property
    def max_tiles(self) -> int:
        return _SUMS_PER_LANE // self.lane_sums

    # Shared memory holds two stages (one being decoded, one being filled), the code book, and each lane's sums.
    @property
    def stage_bytes(self) -> int:
        return TILE_ROWS * self.row_pitch

    @property
    def code_book_offset(self) -> int:
        return 2 * self.stage_bytes

    @property
    def code_book_bytes(self) -> int:
        return 0 if self.format.code_book is None else self.format.code_book.nbytes

    @property
    def sums_offset(self) -> int:
        return self.code_book_offset + self.code_book_bytes

    @property
    def shared_bytes(self) -> int:
        return self.sums_offset + self.threads * _SUMS_PER_LANE * WORD_BYTES

    @property
    def blocks_by_registers(self) -> int:
        return _RESIDENT_WARPS // self.warps


def choose_tiling(format: Format, k: int, row_alignment: int, one_row: bool) -> Tiling:
    narrow = Tiling(format, _WARPS_FOR_SHORT_ROWS, row_alignment, one_row)
    return narrow if k <= narrow.pass_values else Tiling(format, _WARPS, row_alignment, one_row)


def blocks_per_group(tiling: Tiling, tiles: int, groups: int, gpu: Properties) -> int:
    """Enough to fill the GPU a whole number of times."""
    slots = gpu.multiprocessors * min(gpu.blocks_that_fit(tiling.shared_bytes), tiling.blocks_by_registers)
    fewest = ceil_div(tiles, tiling.max_tiles)
    waves = ceil_div(fewest * groups, slots)
    return min(tiles, slots * waves // groups)
