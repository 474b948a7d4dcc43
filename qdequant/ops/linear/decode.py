"""Weights as float16, which alone is too narrow for them.

So each weight row has a factor, a power of two, that keeps its largest scale so far near the top of float16's range.
When a larger scale comes, the factor shrinks, and the row's sums with it.
"""

import functools
from collections.abc import Callable, Sequence

from qdequant.formats import QUAD, BlockFormat, CodeBook, Codes, PlainFormat
from qdequant.formats.description import SCALE_GROUP
from qdequant.ops.floats import packed_words
from qdequant.ops.linear import halves, minimums
from qdequant.ops.linear.strip import Strip
from qdequant.ptx import WORD_BYTES, Float, Index, Int, Memory, Predicate, Variable

_LIMIT = 60000.0
"""The bound on a scale times its row's factor: a little under float16's largest."""
_OFFSET_WEIGHT = 2 * halves.CODE_UNIT
"""What an offset counts for beside a scale. It leaves half of the range to the code that is added."""


class RowDecoder:
    """Decodes one of a lane's weight rows to float16, and keeps that row's factor."""

    def __init__(
        self, strip: Strip, book: CodeBook, height: int, exists: Callable[[Index], Predicate | None] = lambda at: None
    ) -> None:
        """`height` rows of `x` are multiplied. Where `exists` fails, codes get a scale of zero."""
        self._exists, self._height = exists, height
        self._strip, self._format, self._book, self._code = strip, strip.format, book, book.code
        self.needs_factor = not (isinstance(self._format, PlainFormat) and self._format.dtype_name == "float16")
        self._factor = Variable(halves.fitting_factor(self._code.value(Float, 0)))

    def largest(self, row: Memory) -> Float:
        """The largest magnitude that must fit into float16 in this lane's share of a step."""
        if isinstance(self._format, PlainFormat):
            return halves.largest(
                [value for at in self._strip.positions(self._code) for value in self._values(row, at)]
            )
        firsts = [self._codes(row, group[0]) for group in self._strip.scale_groups(self._code)]
        if (factors := firsts[0].factors) and factors.minimum:  # a step is one such block
            return minimums.largest(factors)
        offsets = [codes.offset for codes in firsts if codes.offset is not None]
        weighted = [halves.largest(offsets) * _OFFSET_WEIGHT] if offsets else []
        return halves.largest([codes.scale for codes in firsts] + weighted)

    def overflows(self, largest: Float) -> Predicate:
        return largest * self._factor.get() >= _LIMIT

    def fit(self, largest: Float) -> None:
        """Chooses the factor for a row that has no sums yet."""
        self._factor.set(halves.fitting_factor(_over_row(largest)))

    def make_room(self, largest: Float) -> Float:
        """Shrinks the factor if `largest` needs that, and gives what the row's sums must be multiplied by."""
        largest, old = _over_row(largest), self._factor.get()
        new = self.overflows(largest).select(halves.fitting_factor(largest), old)
        self._factor.set(new)
        return new * old.reciprocal_of_power_of_two()

    def pairs_of(self, row: Memory) -> Callable[[Index], Sequence[Int]]:
        """The function that decodes one step's values, under the present factor."""
        return functools.partial(self._pairs, row, self._factor.get())

    def _pairs(self, row: Memory, factor: Float, at: Index) -> Sequence[Int]:
        """Values `at` to `at + 3`, as two pairs of float16."""
        if not self.needs_factor:
            return [row.read(Index(), (at + i) * self._format.block_bytes, WORD_BYTES) for i in (0, 2)]
        if isinstance(self._format, PlainFormat):
            return packed_words([value * factor for value in self._values(row, at)], "float16")
        code, codes = self._code, self._codes(row, at)
        if codes.factors and codes.factors.minimum:
            assert isinstance(self._format, BlockFormat)
            # Minimums load the multiplier, which becomes the busier unit with small groups, or more than one `mma`.
            is_busy = self._format.scale_values == SCALE_GROUP or self._height > halves.MMA_ROWS
            return minimums.weights(codes.word.byte_pairs(spares_multiplier=is_busy), codes.factors, factor)
        raising = halves.constant_pair(code, halves.LARGEST_POWER)
        zero = halves.constant_pair(code, -codes.zero * halves.CODE_UNIT)
        (scale,) = packed_words([codes.scale * factor], "float16")
        offset = halves.constant_pair(code, 0)
        if codes.offset is not None:
            (offset,) = packed_words([codes.offset * (factor * halves.CODE_UNIT)], "float16")
        centred = [halves.fma_pairs(pair, raising, zero) for pair in halves.code_pairs(codes, self._book)]
        return [halves.fma_pairs(pair, scale, offset) for pair in centred]

    def restoring_factor(self, x_unit: float) -> Float:
        """What turns the row's sums into true ones, if `x` counts in that unit."""
        unit = x_unit / halves.CODE_UNIT if isinstance(self._format, BlockFormat) else x_unit
        factor = self._factor.get() if self.needs_factor else self._code.value(Float, 0) + 1.0
        return factor.reciprocal_of_power_of_two() * unit

    def _codes(self, row: Memory, at: Index) -> Codes:
        assert isinstance(self._format, BlockFormat)
        codes = self._format.codes(row, self._book, at)
        if (exists := self._exists(at)) is None:
            return codes
        assert codes.factors is None  # its blocks are whole steps
        offset = None if codes.offset is None else exists.select(codes.offset, 0)
        return codes._replace(scale=exists.select(codes.scale, 0), offset=offset)

    def _values(self, row: Memory, at: Index) -> list[Float]:
        assert isinstance(self._format, PlainFormat)
        return [self._format.value(row, at + i) for i in range(QUAD)]


def _over_row(largest: Float) -> Float:
    """The maximum over the row's four lanes."""
    for distance in 1, 2:
        largest = largest.max(largest.shuffle("bfly", distance))
    return largest
