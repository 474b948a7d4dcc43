"""Rotates a step of a row, which one thread holds as pairs of float16.

Value i is negated by the Rudin-Shapiro sequence, and then all meet a Hadamard matrix. That spreads a spike evenly, and
thanks to the signs a mean too. The same rotation of both operands leaves their product as it was, times `STEP_VALUES`.
"""

import functools
from collections.abc import Sequence

from qdequant.formats import QUAD
from qdequant.ptx import Float, Half, Int, vector

_PLUS_AND_MINUS_ONE = 0xBC003C00
"""As a pair of float16."""


def rotated(pairs: Sequence[Int], pairing: Sequence[int]) -> list[Int]:
    """Each four values are two pairs in the order of `pairing`, and so are the results."""
    words = []
    for number, pair in enumerate(pairs):
        low, high = (number // 2 * QUAD + pairing[number % 2 * 2 + half] for half in range(2))
        words.append(_sum_and_difference(pair, _is_negated(low), _is_negated(high)))
    for distance in (1 << bit for bit in range(len(words).bit_length() - 1)):
        words = [
            _on_pairs("sub.rn" if i & distance else "add.rn", words[i & ~distance], words[i | distance])
            for i in range(len(words))
        ]
    return words


def largest_magnitude(pairs: Sequence[Int]) -> Float:
    """NaN if any is."""
    both = functools.reduce(functools.partial(_on_pairs, "max.NaN"), (_on_pairs("abs", pair) for pair in pairs))
    return _on_pairs("max.NaN", both, both >> 16).f16_to_float()


def _is_negated(index: int) -> bool:
    return (index & index >> 1).bit_count() % 2 == 1


def _sum_and_difference(pair: Int, negates_low: bool, negates_high: bool) -> Int:
    """One instruction, since ptxas folds the negations and the choice of halves into its operands."""
    code, halves = pair.code, [pair.code.register(Half) for _ in range(2)]
    code.emit(f"mov.b32 {vector(halves)}, {pair}")
    low, high = (code.compute(Int, "mov.b32", vector([half, half])) for half in halves)
    low, high = _on_pairs("neg", low) if negates_low else low, _on_pairs("neg", high) if negates_high else high
    return _on_pairs("fma.rn", high, code.value(Int, hex(_PLUS_AND_MINUS_ONE)), low)


def _on_pairs(operation: str, *pairs: Int) -> Int:
    return pairs[0].code.compute(Int, f"{operation}.f16x2", ", ".join(map(str, pairs)))
