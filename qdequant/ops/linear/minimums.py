"""K-quants with a minimum as float16 for the tiled product, with each weight rounded only once.

A weight is `d * scale * code - dmin * minimum`. Either product is a few times larger than most weights, and to round it
would move a whole group of them one way: an `x` with a mean adds such errors up. So most of the minimum is taken off in
units of `d`, where float16 is exact:

    weight = d * (scale * code - ratio * minimum) + (d * ratio - dmin) * minimum

`ratio` is `dmin / d`, cut to 5 bits so that its product with a 6-bit minimum fits. The last term is under 1/16 of the
offset, so its own rounding hardly counts.
"""

from collections.abc import Sequence

from qdequant.formats import Factors
from qdequant.ops.floats import packed_words
from qdequant.ops.linear import halves
from qdequant.ptx import Float, Int

_SCALE_LIMIT = 64.0
"""`d` is multiplied by this and the ratio divided, so that they count as the scales and the codes of other types do."""
_RATIO_BITS = 0xFFF80000
"""A float32's sign, exponent and 5 significant bits."""
_TO_BOTH_HALVES = 0x4040
"""The selector that copies a low byte to both halves."""
_SCALE_UNIT = int(halves.LARGEST_POWER / _SCALE_LIMIT)


def largest(factors: Factors) -> Float:
    """What must fit into float16 once it is multiplied by the row's factor."""
    assert factors.minimum
    return halves.largest([factors.d * _SCALE_LIMIT, factors.minimum.dmin])


def weights(code_pairs: Sequence[Int], factors: Factors, row_factor: Float) -> list[Int]:
    """The codes' weights times `row_factor`, in `halves.CODE_UNIT`."""
    assert factors.minimum
    d, (dmin, number) = factors.d * _SCALE_LIMIT, factors.minimum
    ratio = _ratio(dmin, d)  # without the row's factor, which takes shuffles that it need not wait for
    remainder = d.fma(-ratio, dmin)
    d_pair, ratio_pair, remainder_pair = (
        packed_words([value], "float16")[0] for value in (d * row_factor, ratio, remainder * row_factor)
    )
    scale, minimum = halves.integer_pair(factors.scale, _SCALE_UNIT), _negated_minimum_pair(number)
    zero, offset = halves.multiply_pairs(minimum, ratio_pair), halves.multiply_pairs(minimum, remainder_pair)
    return [halves.fma_pairs(halves.fma_pairs(pair, scale, zero), d_pair, offset) for pair in code_pairs]


def _ratio(dmin: Float, d: Float) -> Float:
    """`dmin / d`, clamped to [0, 1] even if `d` is 0. Any ratio gives the right weights; past those little cancels."""
    reciprocal = d.code.compute(Float, "rcp.approx.ftz.f32", d.name)
    ratio = d.code.compute(Int, "mul.rn.sat.f32", f"{dmin}, {reciprocal}")
    return (ratio & _RATIO_BITS).as_float()


def _negated_minimum_pair(minimum: Int) -> Int:
    """`-minimum * halves.CODE_UNIT` in both halves."""
    return halves.multiply_pairs(
        minimum.permute(0, _TO_BOTH_HALVES), halves.constant_pair(minimum.code, -halves.LARGEST_POWER)
    )
