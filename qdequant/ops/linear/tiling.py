"""How the fused product divides its work and its shared memory.

A tile is 16 weight rows, and a pass is as many columns as a block's warps decode at once. One step of a block is one
pass over one tile. A block goes through all its tiles before the next pass, so its activations stay in registers.
"""

import functools
import math
from dataclasses import dataclass

from qdequant.device import Properties
from qdequant.formats import BlockFormat, Format

LANES = 32
LANES_PER_ROW = 4
TILE_ROWS = 16
GROUP_ROWS = 8
"""The activation rows of one `mma`. More rows are further groups, each with blocks of its own."""
VECTOR_BYTES = 16
TILE_SUM_BYTES = TILE_ROWS * GROUP_ROWS * 4
MAX_TILES = 16
"""A block's share, which bounds the running sums that it keeps."""

_LANE_VALUES = 64
_PLAIN_LANE_BYTES = 64
_OVERREAD_BYTES = 8
_SHARED_BYTES_RESERVED_PER_BLOCK = 1024
_RESIDENT_WARPS = 16
"""What a multiprocessor's registers hold, at 128 for each thread."""
_WARP_CHOICES = (16, 8, 4)
_MIN_STAGES, _MAX_STAGES = 3, 4


@dataclass(frozen=True)
class Tiling:
    format: Format
    warps: int
    stages: int
    """Steps that shared memory holds: one being decoded, and the others on their way."""
    row_alignment: int
    """Divides the address of every weight row."""

    @property
    def lane_values(self) -> int:
        return _LANE_VALUES if isinstance(self.format, BlockFormat) else _PLAIN_LANE_BYTES // self.format.block_bytes

    @property
    def pass_values(self) -> int:
        return self.lane_values * LANES_PER_ROW * self.warps

    @property
    def pass_bytes(self) -> int:
        return self.pass_values // self.format.block_values * self.format.block_bytes

    @property
    def alignment(self) -> int:
        """Divides the address of every pass. Copies start at the aligned vector before it, so rows land skewed."""
        return math.gcd(self.row_alignment, self.pass_bytes, VECTOR_BYTES)

    @property
    def row_vectors(self) -> int:
        return -(-(self.pass_bytes + VECTOR_BYTES - self.alignment) // VECTOR_BYTES)

    @property
    def row_pitch(self) -> int:
        """An odd number of vectors, which puts the eight rows that a warp reads at once in different banks."""
        return (self.row_vectors + -(-_OVERREAD_BYTES // VECTOR_BYTES) | 1) * VECTOR_BYTES

    @property
    def stage_bytes(self) -> int:
        return TILE_ROWS * self.row_pitch

    # Shared memory holds the stages, two steps' sums of each warp, the tiles' running sums, and the code book.
    @property
    def warp_sums_offset(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def tile_sums_offset(self) -> int:
        return self.warp_sums_offset + 2 * self.warps * TILE_SUM_BYTES

    @property
    def code_book_offset(self) -> int:
        return self.tile_sums_offset + MAX_TILES * TILE_SUM_BYTES

    @property
    def code_book_bytes(self) -> int:
        return 0 if self.format.code_book is None else self.format.code_book.nbytes

    @property
    def shared_bytes(self) -> int:
        return self.code_book_offset + self.code_book_bytes

    @property
    def blocks_by_registers(self) -> int:
        return _RESIDENT_WARPS // self.warps

    def resident_blocks(self, gpu: Properties) -> int:
        """How many blocks one multiprocessor runs at once."""
        fit = gpu.shared_bytes_per_multiprocessor // (self.shared_bytes + _SHARED_BYTES_RESERVED_PER_BLOCK)
        return min(fit, self.blocks_by_registers)


@functools.cache
def choose_tiling(format: Format, k: int, row_alignment: int, gpu: Properties) -> Tiling:
    """The widest block that a row keeps busy, with as many stages as fit."""
    for warps in _WARP_CHOICES:
        tilings = [Tiling(format, warps, stages, row_alignment) for stages in range(_MAX_STAGES, _MIN_STAGES - 1, -1)]
        is_busy = warps == _WARP_CHOICES[-1] or 4 * k >= 3 * tilings[0].pass_values
        best = max(tilings, key=lambda tiling: tiling.resident_blocks(gpu))
        if is_busy and best.resident_blocks(gpu):
            return best
    return Tiling(format, _WARP_CHOICES[-1], 2, row_alignment)


def tiles_per_block(tiling: Tiling, n: int, groups: int, gpu: Properties) -> int:
    """Few enough that every multiprocessor has work, and the same in each wave of blocks."""
    tiles, slots = -(-n // TILE_ROWS), gpu.multiprocessors * tiling.resident_blocks(gpu)
    waves = -(-tiles * groups // (slots * MAX_TILES))
    blocks_per_group = max(1, slots * waves // groups)
    return min(MAX_TILES, -(-tiles // blocks_per_group))
