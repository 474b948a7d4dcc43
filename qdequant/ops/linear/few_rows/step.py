"""What the ways of multiplying a step share. A step of `x` is loaded evenly, and dealt out in shared memory."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from qdequant.dtypes import FLOAT_BYTES
from qdequant.ops.floats import packed_words, unpack
from qdequant.ops.linear import halves
from qdequant.ops.linear.strip import Strip, lane
from qdequant.ptx import VECTOR_BYTES, Float, Index, Int, Long, Memory, Predicate, Variable

LANE_VALUES = 8
"""The values that each lane loads of one step of a row of `x`."""


class Rows(NamedTuple):
    """A block's rows of `x`."""

    start: Long
    number: Int
    dtype: str

    def load(self, strip: Strip, step: Int, row: int = 0) -> list[Int]:
        """This lane's `LANE_VALUES`. Zeros past the last row or column."""
        code, size, k = step.code, FLOAT_BYTES[self.dtype], step.code.number("k")
        column = step * strip.step_values + lane(code) * LANE_VALUES % strip.step_values
        address, exists = self.start + column.times(size) + k.times(row * size), column < k
        exists = exists & (self.number >= row + 1) if row else exists
        offsets = range(0, LANE_VALUES * size, VECTOR_BYTES)
        return [word for at in offsets for word in code.load_or_zero("global", address, at, VECTOR_BYTES, exists)]


class LookAhead:
    """A row's next step of `x`, which stays in registers from one pass to the next."""

    def __init__(self, strip: Strip, x: Rows, first_step: Int, row: int = 0) -> None:
        self._strip, self._rows, self._row = strip, x, row
        self._loaded = [Variable(word) for word in x.load(strip, first_step, row)]

    def words(self) -> list[Int]:
        return [variable.get() for variable in self._loaded]

    def load_after(self, step: Int) -> None:
        following = self._rows.load(self._strip, step + self._strip.stage_steps, self._row)
        for variable, word in zip(self._loaded, following, strict=True):
            variable.set(word)


class StepProduct(Protocol):
    """The product of one warp, which has some shared memory to itself for staging `x`."""

    def take_up(self, step: Int) -> None:
        """Brings that step of `x` into registers."""

    def multiply(self, rows: Sequence[Memory]) -> list[Float]:
        """This lane's sums of the step, for a strip's upper and lower row."""

    def accumulate(self, sums: Sequence[Float], address: Int, is_later_pass: Predicate) -> None:
        """Adds `sums` to the warp's pairs of an upper and a lower sum. Those lie by weight row, then by row of `x`."""


def as_float16(strip: Strip, dtype: str, words: Sequence[Int]) -> tuple[list[Int], Float | None]:
    """A lane's values, paired up as the weights are. Wider types are divided by a power of two that suits the step."""
    if dtype != "float16":
        values = unpack(words, dtype)
        factor = halves.fitting_factor(halves.largest_in_warp(values))
        ordered = [values[first + i] * factor for first in (0, len(strip.pairing)) for i in strip.pairing]
        return packed_words(ordered, "float16"), factor.reciprocal_of_power_of_two()
    selectors = halves.pair_selectors(strip.pairing)
    return [low.permute(high, s) for low, high in zip(words[::2], words[1::2], strict=True) for s in selectors], None


def is_in_row(strip: Strip, step: Int, at: Index) -> Predicate | None:
    """Whether value `at` exists, or None if all do. Past a row's end `x` is zero, but a stale weight may be NaN."""
    format = strip.format
    if strip.has_whole_steps:
        return None
    start = step * strip.step_bytes + (at // format.block_values * format.block_bytes).value
    return start < step.code.number("row_bytes")
