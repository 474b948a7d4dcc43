"""A strip is the 16 rows of weights in one `mma`, and a step is as many of their columns as a warp decodes at once.

Lane 4g + t works on a quarter of the columns of two rows, an upper and a lower one:

                       upper row             lower row
    without a gate     2g of the weight      2g + 1 of the weight      so that their results are neighbours
    with a gate        g of the weight       g of the gate             so that they meet in one lane
    folded             first half of g       second half of g          so that they share out more evenly

Which quarter is free, as long as weights and activations agree. So a lane takes the cheapest to read and decode.
"""

import functools
import itertools
import math
from dataclasses import dataclass

from qdequant.formats import QUAD, BlockFormat, CodeBook, Format
from qdequant.ptx import LANES, VECTOR_BYTES, Code, Index, Int, UnalignedSharedMemory
from qdequant.sizes import ceil_div

LANES_PER_ROW = 4
HALF_ROWS = LANES // LANES_PER_ROW
"""The number of a strip's upper rows, and of its lower ones."""

_BLOCK_STEP, _PLAIN_STEP = 256, 64
# Pairs of position bits that cut a step in four.
_BLOCK_QUARTERINGS = ((64, 128), (16, 128), (32, 64), (16, 32))
_PLAIN_QUARTERING = (16, 32)
# Look-ups keep shared memory busy, so their types take the quartering whose lanes meet least often in its banks. Rows
# with one skew all begin in a bank that is a multiple of four, and then a row's lanes must not be whole vectors apart.
_LOOK_UP_QUARTERINGS = {True: (32, 64), False: (64, 128)}


@dataclass(frozen=True)
class Strip:
    format: Format
    row_alignment: int
    """The alignment of the address of each of its rows."""
    has_gate: bool
    has_whole_steps: bool
    """Whether no row ends within a step."""
    has_one_skew: bool
    """Whether the upper rows lie whole vectors apart, and so do the lower ones."""
    stage_steps: int = 1
    """How many steps lie together in shared memory."""
    is_folded: bool = False

    @property
    def outputs(self) -> int:
        """How many columns of the result the strip makes."""
        return HALF_ROWS * self.lane_outputs

    @property
    def lane_outputs(self) -> int:
        return 1 if self.has_gate or self.is_folded else 2

    @functools.cached_property
    def step_values(self) -> int:
        return step_values_of(self.format)

    def steps_in(self, columns: int) -> int:
        """The steps in which it gets through so many columns."""
        return ceil_div(columns, self.step_values * (2 if self.is_folded else 1))

    @functools.cached_property
    def step_bytes(self) -> int:
        return self.format.bytes_of(self.step_values)

    @property
    def alignment(self) -> int:
        """The alignment of every step's address."""
        return math.gcd(self.row_alignment, self.step_bytes)

    @property
    def max_skew(self) -> int:
        """A row's copy starts at the aligned vector before its stage, so it lands up to so many bytes late."""
        return VECTOR_BYTES - self.alignment

    @property
    def is_skewed(self) -> bool:
        return self.max_skew > 0

    @property
    def row_vectors(self) -> int:
        return ceil_div(self.stage_steps * self.step_bytes + self.max_skew, VECTOR_BYTES)

    @property
    def pitch(self) -> int:
        """The bytes from row to row in shared memory. An odd number of vectors puts eight rows in different banks."""
        return (self.row_vectors | 1) * VECTOR_BYTES

    @property
    def half_bytes(self) -> int:
        return HALF_ROWS * self.pitch

    @functools.cached_property
    def stage_bytes(self) -> int:
        """The size of a stage, with room for reads past the end."""
        return 2 * self.half_bytes + VECTOR_BYTES

    @property
    def pairing(self) -> tuple[int, ...]:
        """The order in which a run's four values are paired up for the tensor cores."""
        return _pairing(self.format, self.alignment, self.quartering)

    @property
    def quartering(self) -> tuple[int, int]:
        """The bits of a column's number that say which of a row's lanes decodes it."""
        if self.format.signs_per_run:
            return _LOOK_UP_QUARTERINGS[self.has_one_skew]
        return _cheapest_quartering(self.format, self.alignment)

    @functools.cached_property
    def decoding_instructions(self) -> int:
        """Those in PTX for a lane's codes of one row's step, or 0 for a plain type."""
        format = self.format
        return _count_instructions(format, self.alignment, self.quartering) if isinstance(format, BlockFormat) else 0

    def positions(self, code: Code) -> list[Index]:
        """The first column, within a step, of each run of four that this lane decodes."""
        return _positions(code, self.step_values, self.quartering)

    def scale_groups(self, code: Code) -> list[list[Index]]:
        """This lane's `positions`, in runs that share a scale."""
        assert isinstance(self.format, BlockFormat)
        span = self.format.scale_values
        return [list(run) for _, run in itertools.groupby(self.positions(code), lambda at: at.constant // span)]


def step_values_of(format: Format) -> int:
    return _BLOCK_STEP if isinstance(format, BlockFormat) else _PLAIN_STEP


def lane(code: Code) -> Int:
    return code.special("tid.x") % LANES


def lane_row(code: Code) -> Int:
    """The g of lane 4g + t."""
    return lane(code) // LANES_PER_ROW


def lane_quarter(code: Code) -> Int:
    """The t of lane 4g + t."""
    return code.special("tid.x") % LANES_PER_ROW


def warp(code: Code) -> Int:
    return (code.special("tid.x") // LANES).uniform()


def _positions(code: Code, step_values: int, quartering: tuple[int, int]) -> list[Index]:
    quarter, (low, high) = Index(lane_quarter(code), LANES_PER_ROW - 1), quartering
    first = quarter % 2 * low + quarter // 2 * high
    return [first + at for at in range(0, step_values, QUAD) if not at & (low | high)]


@functools.cache
def _cheapest_quartering(format: Format, alignment: int) -> tuple[int, int]:
    if not isinstance(format, BlockFormat):
        return _PLAIN_QUARTERING

    return min(_BLOCK_QUARTERINGS, key=functools.partial(_count_instructions, format, alignment))


@functools.cache
def _count_instructions(format: BlockFormat, alignment: int, quartering: tuple[int, int]) -> int:
    code = Code()
    positions = _positions(code, _BLOCK_STEP, quartering)
    for _ in range(2):  # the second row reuses what depends on the positions alone, as every step does
        before, memory = len(code), UnalignedSharedMemory(code.register(Int), alignment)
        for at in positions:
            format.codes(memory, CodeBook(memory), at)
    return len(code) - before


@functools.cache
def _pairing(format: Format, alignment: int, quartering: tuple[int, int]) -> tuple[int, ...]:
    if not isinstance(format, BlockFormat):
        return tuple(range(QUAD))
    code = Code()
    memory = UnalignedSharedMemory(code.register(Int), alignment)
    first = _positions(code, _BLOCK_STEP, quartering)[0]
    return format.codes(memory, CodeBook(memory), first).word.paired_bytes
