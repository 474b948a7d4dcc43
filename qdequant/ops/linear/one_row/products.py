"""How a warp multiplies one step of a strip with one row of `x`. Each lane gets the sums of its own columns."""

import itertools
from collections.abc import Sequence
from typing import Protocol

from qdequant.formats import QUAD, BlockFormat, Codes, PlainFormat
from qdequant.ops.floats import packed_words, unpack
from qdequant.ops.linear import halves
from qdequant.ops.linear.strip import LANES_PER_ROW, Strip, lane, lane_quarter
from qdequant.ptx import VECTOR_BYTES, WORD_BYTES, Float, Index, Int, Memory, Predicate

LANE_VALUES = 8
"""Of a step of `x`, each lane loads so many. They reach the lanes that need them by way of shared memory."""
_HALF_BYTES = 2


class Product(Protocol):
    def __init__(self, strip: Strip, dtype: str, words: Sequence[Int], staging: Int, step: Int) -> None:
        """Takes up a step of `x`, from this lane's `LANE_VALUES` as they were loaded."""

    def multiply(self, rows: Sequence[Memory], book: Memory) -> list[Float]:
        """For the upper and the lower row."""


class CodeProduct:
    """Multiplies the bare codes on the tensor cores, and scales only their sums.

    Lanes have different scales, so their sums must stay apart: lane t's activations go to column 2t of the `mma`'s
    second operand, whose rest is zero. That returns each lane's own sums to that lane.
    """

    def __init__(self, strip: Strip, dtype: str, words: Sequence[Int], staging: Int, step: Int) -> None:
        assert isinstance(strip.format, BlockFormat)
        self._format, self._code = strip.format, staging.code
        self._divisor: Float | None = None
        if dtype != "float16":
            words = self._fit_float16([value for word in words for value in unpack(word, dtype)])
        code, positions = self._code, strip.positions(self._code)
        selectors = halves.pair_selectors(strip.pairing)
        words = [low.permute(high, s) for low, high in zip(words[::2], words[1::2], strict=True) for s in selectors]
        code.store("shared", staging + lane(code) * VECTOR_BYTES, words, VECTOR_BYTES)
        code.warp_barrier()

        holds_column = lane(code).equals(lane_quarter(code) * (2 * LANES_PER_ROW + 1))
        assert positions[0].register is not None
        own = staging + positions[0].register * _HALF_BYTES
        self._x = {}
        for at in positions[::2]:
            loaded = code.load_or_zero("shared", own, at.constant * _HALF_BYTES, VECTOR_BYTES, holds_column)
            self._x[at.constant], self._x[at.constant + QUAD] = loaded[:2], loaded[2:]
        self._groups = strip.scale_groups(code)
        self._exist = [_is_in_row(strip, step, group[0]) for group in self._groups]
        # For formats with an offset; ptxas drops these sums from the others.
        ones = [halves.constant_pair(code, halves.SMALLEST)] * 4
        self._x_sums = [self._dot({at.constant: ones for at in group})[0] for group in self._groups]

    def _fit_float16(self, values: list[Float]) -> list[Int]:
        """Divides by a power of two that suits this step."""
        factor = halves.fitting_factor(halves.largest_in_warp(values))
        self._divisor = factor.reciprocal_of_power_of_two()
        return packed_words([value * factor for value in values], "float16")

    def multiply(self, rows: Sequence[Memory], book: Memory) -> list[Float]:
        totals = [self._code.value(Float, 0)] * len(rows)
        for group, exists, x_sum in zip(self._groups, self._exist, self._x_sums, strict=True):
            quads = {at.constant: [self._format.codes(row, book, at) for row in rows] for at in group}
            dots = self._dot({at: halves.fragment(*map(_centred, both)) for at, both in quads.items()})[::2]
            for i, codes in enumerate(quads[group[0].constant]):
                total = dots[i].fma(codes.scale, totals[i])
                total = total if codes.offset is None else x_sum.fma(codes.offset, total)
                totals[i] = total if exists is None else exists.select(total, totals[i])
        totals = [total * (1 / halves.SMALLEST) for total in totals]
        return totals if self._divisor is None else [total * self._divisor for total in totals]

    def _dot(self, fragments: dict[int, list[Int]]) -> list[Float]:
        sums = [self._code.value(Float, 0)] * 4
        for at, fragment in fragments.items():
            earlier, sums = sums, [self._code.register(Float) for _ in sums]
            halves.mma(sums, fragment, self._x[at], earlier)
        return sums


class PlainProduct:
    """In float32, since memory is far slower than that for types of a byte or more to a value."""

    def __init__(self, strip: Strip, dtype: str, words: Sequence[Int], staging: Int, step: Int) -> None:
        assert isinstance(strip.format, PlainFormat)
        self._format, code = strip.format, staging.code
        values = [value for word in words for value in unpack(word, dtype)]
        own, has_values = (
            staging + lane(code) * (LANE_VALUES * WORD_BYTES),
            lane(code) < strip.step_values // LANE_VALUES,
        )
        for first in range(0, LANE_VALUES, QUAD):
            code.store("shared", own + first * WORD_BYTES, values[first : first + QUAD], VECTOR_BYTES, has_values)
        code.warp_barrier()
        self._x = [
            (at + i, word.as_float(), _is_in_row(strip, step, at + i))
            for at in strip.positions(code)
            for i, word in enumerate(code.load("shared", staging + (at * WORD_BYTES).value, 0, VECTOR_BYTES))
        ]

    def multiply(self, rows: Sequence[Memory], book: Memory) -> list[Float]:
        totals = [book.code.value(Float, 0)] * len(rows)
        for (at, x, exists), (i, row) in itertools.product(self._x, enumerate(rows)):
            assert exists is not None
            totals[i] = exists.select(self._format.value(row, at).fma(x, totals[i]), totals[i])
        return totals


def _is_in_row(strip: Strip, step: Int, at: Index) -> Predicate | None:
    """None if rows are whole steps. Past a row's end `x` is zero, but a stale weight may be NaN."""
    format = strip.format
    if format.block_values == strip.step_values:
        return None
    start = step * strip.step_bytes + (at // format.block_values * format.block_bytes).value
    return start < step.code.number("row_bytes")


def _centred(codes: Codes) -> Sequence[Int]:
    """Two pairs of `code - zero`. Taking the zero from the sums instead would cancel beside a large activation."""
    code, pairs = codes.word.code, halves.code_pairs(codes)
    if not codes.zero:
        return pairs
    zeros = halves.constant_pair(code, codes.zero * halves.SMALLEST)
    return [code.compute(Int, "sub.rn.f16x2", f"{pair}, {zeros}") for pair in pairs]
