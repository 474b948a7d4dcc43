"""How the one-row product divides its work and its shared memory.

A block has some neighbouring strips. Their steps, taken column by column, are dealt to its warps in equal runs, so a
warp keeps one step of `x` in registers for several strips:

              step 0   step 1   step 2   step 3
    strip 0   warp 0   warp 0   warp 1   warp 2
    strip 1   warp 0   warp 1   warp 1   warp 2
    strip 2   warp 0   warp 1   warp 2   warp 2
"""

from dataclasses import dataclass

from qdequant.ops import code_book
from qdequant.ops.linear.strip import HALF_ROWS, Strip
from qdequant.ptx import LANES, WORD_BYTES

MAX_STRIPS = 16
"""Of a block."""
STRIP_SUMS_BYTES = 2 * HALF_ROWS * WORD_BYTES
X_BYTES = 512


@dataclass(frozen=True)
class RowTiling:
    strip: Strip
    warps: int
    stages: int
    resident_blocks: int
    """How many share a multiprocessor's registers."""
    late: int = 0

    @property
    def threads(self) -> int:
        return self.warps * LANES

    # Each warp has its sums, a step of `x` and its ring of weights. The code book follows the last warp's.
    @property
    def x_offset(self) -> int:
        return MAX_STRIPS * STRIP_SUMS_BYTES

    @property
    def ring_offset(self) -> int:
        return self.x_offset + X_BYTES

    @property
    def warp_bytes(self) -> int:
        return self.ring_offset + self.stages * self.strip.stage_bytes

    @property
    def code_book_offset(self) -> int:
        return self.warps * self.warp_bytes

    @property
    def shared_bytes(self) -> int:
        return self.code_book_offset + code_book.nbytes(self.strip.format)
