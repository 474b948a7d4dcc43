"""How a warp multiplies a step of a strip with one row of `x`. Each lane gets the sums of its own columns."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence

from qdequant.formats import QUAD, BlockFormat, CodeBook, Codes, PlainFormat
from qdequant.formats.description import OFFSET_CODE_BITS
from qdequant.ops.floats import unpack
from qdequant.ops.linear import halves
from qdequant.ops.linear.few_rows.step import LANE_VALUES, LookAhead, Rows, as_float16, is_in_row
from qdequant.ops.linear.strip import Strip, lane, lane_quarter, lane_row
from qdequant.ptx import VECTOR_BYTES, WORD_BYTES, Float, Int, Memory, Predicate, bit_fields

_HALF_BYTES = 2
STAGING_BYTES = 512 + VECTOR_BYTES
"""For one step of `x`, and a gap that puts a folded strip's second step in other banks."""


def steps_of_halves(strip: Strip, step: Int) -> list[Int]:
    """The step of `x` that a strip's rows meet, and if it is folded, the one that its lower rows meet instead."""
    return [step, step + step.code.number("steps")] if strip.is_folded else [step]


class _OneRow(ABC):
    def __init__(self, strip: Strip, x: Rows, ahead: Sequence[LookAhead], staging: Int, book: CodeBook) -> None:
        """`ahead` is for each of `steps_of_halves`, or none."""
        self._code, self._strip, self._rows, self._staging, self._book = book.code, strip, x, staging, book
        self._ahead = ahead

    def take_up(self, step: Int) -> None:
        """Brings that step of `x` into registers, and starts to load the next pass's."""
        steps = steps_of_halves(self._strip, step)
        loaded = [ahead.words() for ahead in self._ahead] or [self._rows.load(self._strip, own) for own in steps]
        self._code.warp_barrier()  # after which no lane still reads the last step
        self._stage(step, loaded)
        for ahead, own in zip(self._ahead, steps, strict=False):
            ahead.load_after(own)

    @abstractmethod
    def _stage(self, step: Int, loaded: Sequence[Sequence[Int]]) -> None:
        """`loaded` has this lane's words for each of `steps_of_halves`."""

    def accumulate(self, sums: Sequence[Float], address: Int, is_later_pass: Predicate) -> None:
        """Sums over a row's four lanes. Lane 4g then has upper sum g, and lane 4g + 1 the lower one."""
        code, quarter, (upper, lower) = self._code, lane_quarter(self._code), sums
        own = address + (lane_row(code) * 2 + quarter % 2) * WORD_BYTES
        (earlier,) = code.load_or_zero("shared", own, 0, WORD_BYTES, is_later_pass & (quarter < 2))
        if self._strip.is_folded:  # the two are added in the end, so any two parts of their sum will do
            total = upper + lower
        else:
            keeps_upper = (quarter % 2).equals(0)
            total = keeps_upper.select(upper, lower) + keeps_upper.select(lower, upper).shuffle("bfly", 1)
        total += total.shuffle("bfly", 2)
        code.store("shared", own, [total + earlier.as_float()], WORD_BYTES, quarter < 2)


class CodeProduct(_OneRow):
    """Multiplies the bare codes on the tensor cores, and scales only their sums.

    Lanes have different scales, so their sums must stay apart: lane t's activations go to column 2t of the `mma`'s
    second operand, whose rest is zero. That returns each lane's own sums to that lane. In a folded strip, the lower
    rows' activations take column 2t + 1.
    """

    def _stage(self, step: Int, loaded: Sequence[Sequence[Int]]) -> None:
        code, strip, positions = self._code, self._strip, self._strip.positions(self._code)
        converted = [as_float16(strip, self._rows.dtype, words) for words in loaded]
        for i, (words, _) in enumerate(converted):
            code.store("shared", self._staging + lane(code) * VECTOR_BYTES + i * STAGING_BYTES, words, VECTOR_BYTES)
        code.warp_barrier()
        column = lane_row(code) - lane_quarter(code) * 2
        own, self._x = self._staging + column * STAGING_BYTES + (positions[0] * _HALF_BYTES).value, {}
        for at in positions[::2]:
            words = code.load_or_zero("shared", own, at.constant * _HALF_BYTES, VECTOR_BYTES, column < len(loaded))
            self._x[at.constant], self._x[at.constant + QUAD] = words[:2], words[2:]
        self._divisors = converted[0][1], converted[-1][1]
        self._groups = strip.scale_groups(code)
        self._exist = [is_in_row(strip, step, group[0]) for group in self._groups]
        # For formats with an offset; ptxas drops these sums from the others.
        ones = [halves.constant_pair(code, 1)] * 4
        self._x_sums = [self._dot({at.constant: ones for at in group}) for group in self._groups]

    def multiply(self, rows: Sequence[Memory]) -> list[Float]:
        format = self._strip.format
        assert isinstance(format, BlockFormat)
        totals = [_Total(format.codes(row, self._book, self._groups[0][0])) for row in rows]
        for group, exists, x_sums in zip(self._groups, self._exist, self._x_sums, strict=True):
            quads = {at.constant: [format.codes(row, self._book, at) for row in rows] for at in group}
            dots = self._dot({at: halves.fragment(*map(self._centred, both)) for at, both in quads.items()})
            for total, codes, dot, x_sum in zip(totals, quads[group[0].constant], dots, x_sums, strict=True):
                total.add(codes, dot, x_sum, exists)
        results = zip((total.result() for total in totals), self._divisors, strict=True)
        return [result if divisor is None else result * divisor for result, divisor in results]

    def _centred(self, codes: Codes) -> Sequence[Int]:
        """Two pairs of `code - zero`. Taken from the sums instead, the zero would cancel beside a large activation."""
        pairs = halves.code_pairs(codes._replace(word=_raised(codes).word), self._book)
        if not codes.zero:
            return pairs
        zeros = halves.constant_pair(self._code, codes.zero * halves.SMALLEST)
        return [self._code.compute(Int, "sub.rn.f16x2", f"{pair}, {zeros}") for pair in pairs]

    def _dot(self, fragments: dict[int, list[Int]]) -> list[Float]:
        """The upper row's and the lower row's."""
        sums = halves.sum_of_products((fragment, self._x[at]) for at, fragment in fragments.items())
        return [sums[0], sums[3 if self._strip.is_folded else 2]]


class _Total:
    """A lane's sum over a step of one weight row. With `Factors` a step is one block, so `d` and `dmin` come last."""

    def __init__(self, first: Codes) -> None:
        self._first, self._scaled = first, first.word.code.value(Float, 0)
        self._offsets, self._factor = self._scaled, _raised(first).factor

    def add(self, codes: Codes, dot: Float, x_sum: Float, exists: Predicate | None) -> None:
        """Takes a run of values that share the scale and the offset of `codes`."""
        assert _raised(codes).factor == self._factor
        factors, scale, offset = codes.factors, codes.scale, codes.offset
        if factors:
            scale, offset = factors.scale.to_float(), factors.minimum.number.to_float() if factors.minimum else None
        self._scaled = _add_product(self._scaled, dot, scale, exists)
        if offset is not None:
            self._offsets = _add_product(self._offsets, x_sum, offset, exists)

    def result(self) -> Float:
        factors, units = self._first.factors, 1 / (halves.SMALLEST * self._factor)
        if not factors:
            return self._scaled * units if self._first.offset is None else self._scaled * units + self._offsets
        total = self._scaled * (factors.d * units)
        return self._offsets.fma(-factors.minimum.dmin, total) if factors.minimum else total


def _add_product(total: Float, a: Float, b: Float, exists: Predicate | None) -> Float:
    return a.fma(b, total) if exists is None else exists.select(a.fma(b, total), total)


def _raised(codes: Codes) -> bit_fields.Multiple:
    """A sum loses a bit for each leading zero of its subnormal codes, which shows where an offset cancels them."""
    if codes.offset is None:
        return bit_fields.Multiple(codes.word, 1)
    assert not codes.zero
    return bit_fields.at_top_of_bytes(codes.word, OFFSET_CODE_BITS)


class PlainProduct(_OneRow):
    """Multiplies in float32, since memory is far slower than that for types of a byte or more to a value."""

    def _stage(self, step: Int, loaded: Sequence[Sequence[Int]]) -> None:
        code, strip, (words,) = self._code, self._strip, loaded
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
            totals[i] = _add_product(totals[i], format.value(row, at), x, exists)
        return totals
