"""How a warp multiplies a step of a strip with one row of `x`. Each lane gets the sums of its own columns."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence

from qdequant.formats import QUAD, BlockFormat, CodeBook, Codes, PlainFormat
from qdequant.ops.floats import unpack
from qdequant.ops.linear import halves
from qdequant.ops.linear.few_rows.step import LANE_VALUES, LookAhead, Rows, as_float16, is_in_row
from qdequant.ops.linear.strip import LANES_PER_ROW, Strip, lane, lane_quarter, lane_row
from qdequant.ptx import VECTOR_BYTES, WORD_BYTES, Float, Int, Memory, Predicate

_HALF_BYTES = 2


class _OneRow(ABC):
    def __init__(self, strip: Strip, x: Rows, first_step: Int, staging: Int, book: CodeBook) -> None:
        self._code, self._strip, self._rows, self._staging, self._book = book.code, strip, x, staging, book
        self._ahead = LookAhead(strip, x, first_step)

    def take_up(self, step: Int) -> None:
        """Brings that step of `x` into registers, and starts to load the next pass's."""
        self._code.warp_barrier()  # after which no lane still reads the last step
        self._stage(step, self._ahead.words())
        self._ahead.load_after(step)

    @abstractmethod
    def _stage(self, step: Int, words: Sequence[Int]) -> None: ...

    def accumulate(self, sums: Sequence[Float], address: Int, is_later_pass: Predicate) -> None:
        """Sums over a row's four lanes. Lane 4g then has upper sum g, and lane 4g + 1 the lower one."""
        code, quarter, (upper, lower) = self._code, lane_quarter(self._code), sums
        own = address + (lane_row(code) * 2 + quarter % 2) * WORD_BYTES
        (earlier,) = code.load_or_zero("shared", own, 0, WORD_BYTES, is_later_pass & (quarter < 2))
        keeps_upper = (quarter % 2).equals(0)
        total = keeps_upper.select(upper, lower) + keeps_upper.select(lower, upper).shuffle("bfly", 1)
        total += total.shuffle("bfly", 2)
        code.store("shared", own, [total + earlier.as_float()], WORD_BYTES, quarter < 2)


class CodeProduct(_OneRow):
    """Multiplies the bare codes on the tensor cores, and scales only their sums.

    Lanes have different scales, so their sums must stay apart: lane t's activations go to column 2t of the `mma`'s
    second operand, whose rest is zero. That returns each lane's own sums to that lane.
    """

    def _stage(self, step: Int, words: Sequence[Int]) -> None:
        code, strip, positions = self._code, self._strip, self._strip.positions(self._code)
        words, self._divisor = as_float16(strip, self._rows.dtype, words)
        code.store("shared", self._staging + lane(code) * VECTOR_BYTES, words, VECTOR_BYTES)
        code.warp_barrier()
        holds_column = lane(code).equals(lane_quarter(code) * (2 * LANES_PER_ROW + 1))
        own, self._x = self._staging + (positions[0] * _HALF_BYTES).value, {}
        for at in positions[::2]:
            loaded = code.load_or_zero("shared", own, at.constant * _HALF_BYTES, VECTOR_BYTES, holds_column)
            self._x[at.constant], self._x[at.constant + QUAD] = loaded[:2], loaded[2:]
        self._groups = strip.scale_groups(code)
        self._exist = [is_in_row(strip, step, group[0]) for group in self._groups]
        # For formats with an offset; ptxas drops these sums from the others.
        ones = [halves.constant_pair(code, halves.SMALLEST)] * 4
        self._x_sums = [self._dot({at.constant: ones for at in group})[0] for group in self._groups]

    def multiply(self, rows: Sequence[Memory]) -> list[Float]:
        format, totals = self._strip.format, [self._code.value(Float, 0)] * len(rows)
        assert isinstance(format, BlockFormat)
        for group, exists, x_sum in zip(self._groups, self._exist, self._x_sums, strict=True):
            quads = {at.constant: [format.codes(row, self._book, at) for row in rows] for at in group}
            dots = self._dot({at: halves.fragment(*map(self._centred, both)) for at, both in quads.items()})[::2]
            for i, codes in enumerate(quads[group[0].constant]):
                total = dots[i].fma(codes.scale, totals[i])
                total = total if codes.offset is None else x_sum.fma(codes.offset, total)
                totals[i] = total if exists is None else exists.select(total, totals[i])
        totals = [total * (1 / halves.SMALLEST) for total in totals]
        return totals if self._divisor is None else [total * self._divisor for total in totals]

    def _centred(self, codes: Codes) -> Sequence[Int]:
        """Two pairs of `code - zero`. Taken from the sums instead, the zero would cancel beside a large activation."""
        pairs = halves.code_pairs(codes, self._book)
        if not codes.zero:
            return pairs
        zeros = halves.constant_pair(self._code, codes.zero * halves.SMALLEST)
        return [self._code.compute(Int, "sub.rn.f16x2", f"{pair}, {zeros}") for pair in pairs]

    def _dot(self, fragments: dict[int, list[Int]]) -> list[Float]:
        return halves.sum_of_products((fragment, self._x[at]) for at, fragment in fragments.items())


class PlainProduct(_OneRow):
    """Multiplies in float32, since memory is far slower than that for types of a byte or more to a value."""

    def _stage(self, step: Int, words: Sequence[Int]) -> None:
        code, strip = self._code, self._strip
        values = unpack(words, self._rows.dtype)
        own = self._staging + lane(code) * (LANE_VALUES * WORD_BYTES)
        has_values = lane(code) < strip.step_values // LANE_VALUES
        for first in range(0, LANE_VALUES, QUAD):
            code.store("shared", own + first * WORD_BYTES, values[first : first + QUAD], VECTOR_BYTES, has_values)
        code.warp_barrier()
        self._x = [
            (at + i, word.as_float(), is_in_row(strip, step, at + i))
            for at in strip.positions(code)
            for i, word in enumerate(code.load("shared", self._staging + (at * WORD_BYTES).value, 0, VECTOR_BYTES))
        ]

    def multiply(self, rows: Sequence[Memory]) -> list[Float]:
        format, totals = self._strip.format, [self._code.value(Float, 0)] * len(rows)
        assert isinstance(format, PlainFormat)
        for (at, x, exists), (i, row) in itertools.product(self._x, enumerate(rows)):
            total = format.value(row, at).fma(x, totals[i])
            totals[i] = total if exists is None else exists.select(total, totals[i])
        return totals
