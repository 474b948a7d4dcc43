"""Pairs of float16 in a word, which is what the tensor cores multiply."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from qdequant.formats import CodeBook, Codes
from qdequant.ptx import EXPONENT_BITS, EXPONENT_UNIT, Code, Float, Int
from qdequant.ptx.bit_fields import BOTH_HALVES

MMA_ROWS = 8
"""The rows of `x` that one `mma` takes."""
TOP_EXPONENT = 14
"""Numbers are scaled so that the largest has this exponent, which leaves room to round up."""
SMALLEST = 2.0**-24
"""A code with a zero byte above it is already a float16: so many times this subnormal."""
LARGEST_POWER = 2.0**15
CODE_UNIT = SMALLEST * LARGEST_POWER
"""The unit in which decoded weights count their codes, so that even one of 255 is less than its scale."""

_BASE, _BASE_BITS = 1024, 0x6400
"""This float16's mantissa counts ones."""
_LARGEST_STEP = 32
"""The greatest power of two by which that mantissa's numbers can be multiplied."""


def constant_pair(code: Code, value: float) -> Int:
    return code.value(Int, hex(int(np.float16(value).view(np.uint16)) * BOTH_HALVES))


def integer_pair(number: Int, unit: int, lowest: int = 0) -> Int:
    """`number * unit` in both halves. `unit` is a power of two.

    `number - lowest` is under 1024, and times `unit` under 2^15.
    """
    step = min(unit, _LARGEST_STEP)
    spread = unit // step
    above_base = number * (spread * BOTH_HALVES) + (_BASE_BITS - lowest * spread) * BOTH_HALVES
    base = _BASE - lowest * spread
    return fma_pairs(above_base, constant_pair(number.code, step), constant_pair(number.code, -base * step))


def code_pairs(codes: Codes, book: CodeBook) -> Sequence[Int]:
    """Two pairs of signed codes, in units of `SMALLEST`, with their zero still in them."""
    if codes.signs is None:
        return codes.word.byte_pairs()
    signs, (a, b, c, d) = book.top_bits(codes.signs), codes.word.paired_bytes
    return [codes.word.permute(signs, 0x4040 + 0x11 * low + 0x1100 * high) for low, high in ((a, b), (c, d))]


def pair_selectors(pairing: Sequence[int]) -> list[int]:
    """The selectors with which `permute` makes the first and the second pair from the two words of four float16."""
    return [0x1010 + 0x22 * low + 0x2200 * high for low, high in (pairing[:2], pairing[2:])]


def fma_pairs(a: Int, b: Int, addend: Int) -> Int:
    return a.code.compute(Int, "fma.rn.f16x2", f"{a}, {b}, {addend}")


def multiply_pairs(a: Int, b: Int) -> Int:
    return a.code.compute(Int, "mul.rn.f16x2", f"{a}, {b}")


def fitting_factor(largest: Float) -> Float:
    """The power of two that gives `largest` the `TOP_EXPONENT`, or else the greatest whose reciprocal is normal."""
    power = (largest.as_int() & EXPONENT_BITS).max((TOP_EXPONENT + 1) * EXPONENT_UNIT)
    return (power - TOP_EXPONENT * EXPONENT_UNIT).as_float().reciprocal_of_power_of_two()


def largest(values: Sequence[Float]) -> Float:
    """The greatest magnitude."""
    return functools.reduce(Float.max, map(abs, values))


def largest_in_warp(values: Sequence[Float]) -> Float:
    """The greatest magnitude over all lanes. A magnitude's bits order as an integer's."""
    own = largest(values)
    return own.code.compute(Float, "redux.sync.max.u32", f"{own}, 0xffffffff")


def fragment(upper: Sequence[Int], lower: Sequence[Int]) -> list[Int]:
    """A lane's share of a strip's 16 columns, from two pairs of each of its rows."""
    return [upper[0], lower[0], upper[1], lower[1]]


def mma(
    result: Sequence[Float], weights: Sequence[Int], x: Sequence[Int], addend: Sequence[Float], kind: str = "f16"
) -> None:
    """A strip's 16 rows times 8 rows of `x`, over 8 columns for each word of `x`."""
    operands = ", ".join(f"{{{', '.join(map(str, own))}}}" for own in (result, weights, x, addend))
    x[0].code.emit(f"mma.sync.aligned.m16n8k{8 * len(x)}.row.col.f32.{kind}.{kind}.f32 {operands}")


def sum_of_products(operands: Iterable[tuple[Sequence[Int], Sequence[Int]]], kind: str = "f16") -> list[Float]:
    """A chain of `mma`, one for each pair of a first and a second operand."""
    sums: list[Float] = []
    for first, second in operands:
        code = second[0].code
        earlier, sums = sums or [code.value(Float, 0)] * 4, [code.register(Float) for _ in range(4)]
        mma(sums, first, second, earlier, kind)
    return sums
