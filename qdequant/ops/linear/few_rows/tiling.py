"""How the few-row product divides its work and its shared memory.

A block has one group of rows and some neighbouring strips. A pass is as many steps as it has warps, and a stage is one
pass of one strip. The block goes down its strips before the next pass, while each warp keeps its step of `x`:

                 pass 0                    pass 1
              warp 0   warp 1   ...     warp 0   warp 1   ...
    strip 0   [      stage 0      ]     [      stage 2      ]
    strip 1   [      stage 1      ]     [      stage 3      ]

Where whole strips would load the GPU unevenly, a block has only a run of their steps, and the sums are merged later.
"""

from dataclasses import dataclass

from qdequant.ops import code_book
from qdequant.ops.linear.epilogue import PAIR_BYTES
from qdequant.ops.linear.few_rows import banked_book, one_row, several_rows
from qdequant.ops.linear.halves import MMA_ROWS
from qdequant.ops.linear.strip import HALF_ROWS, Strip
from qdequant.ptx import LANES
from qdequant.ptx.pipeline import Ring

WARPS_WITH_168_REGISTERS, WARPS_WITH_128_REGISTERS, WARPS_WITH_96_REGISTERS = 12, 16, 20
"""The most warps on a multiprocessor that leave each thread so many."""
SHORT_HEIGHT = 4
"""The least height above one. It is half of an `mma`'s."""
_LARGE_BOOK_BYTES = 64 * 1024


@dataclass(frozen=True)
class RowTiling:
    strip: Strip
    height: int
    """The rows of a group."""
    stages: int
    resident_blocks: int
    """How many blocks share a multiprocessor."""
    has_one_pass: bool
    """Whether one pass covers all steps, which spares registers."""
    has_banked_book: bool

    @property
    def warps(self) -> int:
        """The warps that multiply. One more fetches the weights."""
        return self.strip.stage_steps

    @property
    def threads(self) -> int:
        return (self.warps + 1) * LANES

    @property
    def resident_warps(self) -> int:
        return self.resident_blocks * (self.warps + 1)

    @property
    def has_most_registers(self) -> bool:
        return self.resident_warps <= WARPS_WITH_168_REGISTERS

    @property
    def looks_ahead(self) -> bool:
        """Whether the next step of `x` is on its way during a pass, in registers that are to spare."""
        most_warps = WARPS_WITH_128_REGISTERS if self.height <= SHORT_HEIGHT else WARPS_WITH_168_REGISTERS
        return self.resident_warps <= most_warps and self.height <= MMA_ROWS and not self.has_one_pass

    @property
    def staged_rows(self) -> int:
        """The rows of `x` that pass through shared memory at once. Beside a large book, two leave room for 12 warps."""
        has_large_book = self.has_banked_book and banked_book.nbytes(self.strip.format) > _LARGE_BOOK_BYTES
        return 2 if self.height == SHORT_HEIGHT and has_large_book else min(self.height, MMA_ROWS)

    @property
    def staging_bytes(self) -> int:
        if self.height > 1:
            return self.staged_rows * several_rows.STAGED_ROW_BYTES
        return one_row.STAGING_BYTES * (2 if self.strip.is_folded else 1)

    @property
    def strip_pairs(self) -> int:
        """The pairs of an upper and a lower sum that one strip makes."""
        return HALF_ROWS * self.height

    # Shared memory holds the stages, the code book, each warp's step of `x`, the barriers, and each strip's sums.
    @property
    def code_book_offset(self) -> int:
        return self.stages * self.strip.stage_bytes

    @property
    def x_offset(self) -> int:
        size_of = banked_book.nbytes if self.has_banked_book else code_book.nbytes
        return self.code_book_offset + size_of(self.strip.format)

    @property
    def barriers_offset(self) -> int:
        return self.x_offset + self.warps * self.staging_bytes

    @property
    def sums_offset(self) -> int:
        return self.barriers_offset + self.stages * Ring.STAGE_BYTES

    @property
    def strip_sums_bytes(self) -> int:
        return self.warps * self.strip_pairs * PAIR_BYTES

    def shared_bytes(self, strips: int) -> int:
        return self.sums_offset + strips * self.strip_sums_bytes
