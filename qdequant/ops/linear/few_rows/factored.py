"""The product of a step with several rows, for the formats that have `Factors`.

A step is one block, so `d` and `dmin` can wait for the sums, and the tensor cores get whole numbers:

    sum = d * (scale * (code - zero)) . x  -  dmin * minimums . (the sums of x under each minimum)

That takes one operation for a pair of weights, and their range is known, so no row needs a factor to fit float16.
"""

import itertools
from collections.abc import Sequence

from qdequant.formats import BlockFormat, Codes, Factors
from qdequant.ops.floats import packed_words
from qdequant.ops.linear import halves
from qdequant.ops.linear.few_rows.several_rows import Group, SeveralRows
from qdequant.ops.linear.strip import lane_quarter, lane_row
from qdequant.ptx import Float, Index, Int, Memory, bit_fields

_LOWEST_SCALE = -128
_SCALE_UNIT = 128
"""The most by which `halves.integer_pair` can multiply any such scale."""
_WEIGHT_UNIT = _SCALE_UNIT * halves.SMALLEST
_BFLOAT16_BITS, _BFLOAT16_PIECES = 0xFFFF0000, 3
_FIRST_OPERAND_WORDS = 4


class FactoredProduct(SeveralRows):
    def take_up(self, step: Int) -> None:
        super().take_up(step)
        # For formats with a minimum; ptxas drops these sums from the others.
        self._x_sums = [self._sums_under_scales(group) for group in self._groups]

    def multiply(self, rows: Sequence[Memory]) -> list[Float]:
        positions, results = self._strip.positions(self._code), []
        factors = [_factors_of(self._codes(row, positions[0])) for row in rows]
        offsets = self._minimum_dots(rows) if factors[0].minimum else []
        dots = self._dots(halves.fragment(*(self._weights(self._codes(row, at)) for row in rows)) for at in positions)
        for group, x_row, weight_row in itertools.product(range(len(dots)), range(2), range(2)):
            (d, _, minimum), divisors = factors[weight_row], self._groups[group].divisors
            place = 2 * weight_row + x_row
            total = dots[group][place] * (d * (1 / _WEIGHT_UNIT))
            total = offsets[group][place].fma(-minimum.dmin, total) if minimum else total
            results.append(total * divisors[x_row] if divisors else total)
        return results

    def _codes(self, row: Memory, at: Index) -> Codes:
        assert isinstance(self._strip.format, BlockFormat)
        return self._strip.format.codes(row, self._book, at)

    def _weights(self, codes: Codes) -> list[Int]:
        """Two pairs of `scale * (code - zero)`, in `_WEIGHT_UNIT`. Shifting one scale is cheaper than all its codes."""
        pairs, shift = bit_fields.unshifted_byte_pairs(codes.word) or (halves.code_pairs(codes, self._book), 0)
        scale = halves.integer_pair(_factors_of(codes).scale, _SCALE_UNIT >> shift, _LOWEST_SCALE)
        zero = halves.constant_pair(self._code, -(codes.zero << shift) * halves.SMALLEST)
        addend = halves.multiply_pairs(scale, zero) if codes.zero else zero
        return [halves.fma_pairs(pair, scale, addend) for pair in pairs]

    def _sums_under_scales(self, group: Group) -> list[list[Int]]:
        """The sums of this lane's `x` under each two of its scales, in pieces.

        Here `x` is the first operand. The second has ones where they send lane t's values under two scales to columns
        2t and 2t + 1, which come back to that lane.
        """
        code, sums = self._code, []
        scales = len(self._strip.scale_groups(code))
        for two_scales in _cut(group.words, 2 * len(group.words) // scales):
            operands = []
            for i, words in enumerate(_cut(two_scales, len(two_scales) // 2)):
                ones = lane_row(code).equals(lane_quarter(code) * 2 + i).select(halves.constant_pair(code, 1), 0)
                operands += [(four, [ones, ones]) for four in _cut(words, _FIRST_OPERAND_WORDS)]
            parts = halves.sum_of_products(operands)
            sums.append(_in_pieces([parts[0] + parts[2], parts[1] + parts[3]]))
        return sums

    def _minimum_dots(self, rows: Sequence[Memory]) -> list[list[Float]]:
        """Each group's product with the minimums, in the order of an `mma`'s results."""
        fragments = list(zip(*map(self._minimum_pairs, rows), strict=True))
        return [
            halves.sum_of_products(
                ((fragment, [piece]) for fragment, pieces in zip(fragments, sums, strict=True) for piece in pieces),
                "bf16",
            )
            for sums in self._x_sums
        ]

    def _minimum_pairs(self, row: Memory) -> list[Int]:
        minimums = (_factors_of(self._codes(row, run[0])).minimum for run in self._strip.scale_groups(self._code))
        return packed_words([minimum.number.to_float() for minimum in minimums if minimum], "bfloat16")


def _factors_of(codes: Codes) -> Factors:
    assert codes.factors
    return codes.factors


def _in_pieces(pair: list[Float]) -> list[Int]:
    """Pairs of bfloat16 that add up to `pair` exactly. With fewer bits, a spike's share would not cancel the codes'."""
    pieces = []
    for _ in range(_BFLOAT16_PIECES):
        tops = [(value.as_int() & _BFLOAT16_BITS).as_float() for value in pair]
        pieces += packed_words(tops, "bfloat16")
        pair = [value - top for value, top in zip(pair, tops, strict=True)]
    return pieces


def _cut(words: list[Int], size: int) -> list[list[Int]]:
    return [words[first : first + size] for first in range(0, len(words), size)]
