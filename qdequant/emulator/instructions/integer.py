"""Integer arithmetic."""

import numpy as np

from ..datatypes import INTEGERS, S32, TYPES, Type, Value
from ..instruction import Function, Instruction, decodes
from ..threads import Step


def _double_width(kind: Type) -> Type:
    return TYPES[f"{kind.name[0]}{2 * kind.bits}"]


@decodes("add", "sub", floats=False)
def add(instruction: Instruction) -> Step:
    operation = np.add if instruction.opcode == "add" else np.subtract
    kind = instruction.type(*INTEGERS)
    if kind is S32 and instruction.take("sat"):

        def saturating(a: Value, b: Value) -> Value:
            return np.clip(operation(a, b, dtype=np.int64), -(2**31), 2**31 - 1).astype(np.int32)

        return instruction.compute(saturating, kind, kind, kind)
    return instruction.compute(operation, kind.unsigned, kind.unsigned, kind.unsigned)


def _high_product_64(a: Value, b: Value) -> Value:
    a_bits, b_bits = a.view(np.uint64), b.view(np.uint64)
    a_low, a_high, b_low, b_high = a_bits & 0xFFFFFFFF, a_bits >> 32, b_bits & 0xFFFFFFFF, b_bits >> 32
    first_cross = a_high * b_low + (a_low * b_low >> 32)
    second_cross = a_low * b_high + (first_cross & 0xFFFFFFFF)
    high = a_high * b_high + (first_cross >> 32) + (second_cross >> 32)
    # Read as unsigned, a negative factor is 2**64 too large.
    return (high - (a < 0) * b_bits - (b < 0) * a_bits).view(a.dtype)


def _product(instruction: Instruction) -> tuple[Function, Type, Type]:
    """The multiplication, its result's type and its factors' type."""
    part = instruction.require("lo", "hi", "wide")
    kind = instruction.type("u16", "u32", "s16", "s32") if part == "wide" else instruction.type(*INTEGERS)
    if part == "lo":
        return np.multiply, kind.unsigned, kind.unsigned
    if kind.bits == 64:
        return _high_product_64, kind, kind
    wide = _double_width(kind)
    if part == "wide":
        return lambda a, b: a.astype(wide.dtype) * b, wide, kind
    return lambda a, b: (a.astype(wide.dtype) * b >> kind.bits).astype(kind.dtype), kind, kind


@decodes("mul", floats=False)
def multiply(instruction: Instruction) -> Step:
    product, result, factor = _product(instruction)
    return instruction.compute(product, result, factor, factor)


@decodes("mad", floats=False)
def multiply_add(instruction: Instruction) -> Step:
    product, result, factor = _product(instruction)
    return instruction.compute(lambda a, b, c: product(a, b) + c, result, factor, factor, result)


@decodes("dp2a")
def dot_of_pairs(instruction: Instruction) -> Step:
    """`dp2a`, which NVRTC makes of offsets that it knows to be small."""
    first_bit = 0 if instruction.require("lo", "hi") == "lo" else 16
    kind, _ = instruction.type("u32"), instruction.type("u32")

    def dot(halves: Value, bytes: Value, addend: Value) -> Value:
        return (
            (halves & 0xFFFF) * (bytes >> first_bit & 0xFF) + (halves >> 16) * (bytes >> first_bit + 8 & 0xFF) + addend
        )

    return instruction.compute(dot, kind, kind, kind, kind)


@decodes("dp4a")
def dot_of_bytes(instruction: Instruction) -> Step:
    kind, _ = instruction.type("u32"), instruction.type("u32")

    def dot(a: Value, b: Value, addend: Value) -> Value:
        return sum(((a >> bit & 0xFF) * (b >> bit & 0xFF) for bit in range(0, 32, 8)), addend)

    return instruction.compute(dot, kind, kind, kind, kind)


@decodes("div", "rem", floats=False)
def divide(instruction: Instruction) -> Step:
    kind = instruction.type(*INTEGERS)
    wants_remainder = instruction.opcode == "rem"
    unspecified = kind.poison.view(kind.dtype)

    def truncating(a: Value, b: Value) -> Value:
        # NumPy's floor division is vectorized, unlike its remainder, and is the same where nothing is negative.
        quotient = a // b
        if kind.signed:
            quotient = quotient + ((quotient * b != a) & (a ^ b < 0))
        result = a - quotient * b if wants_remainder else quotient
        return result if np.count_nonzero(b) == b.size else np.where(b, result, unspecified)

    return instruction.compute(truncating, kind, kind, kind)


@decodes("min", "max", floats=False)
def extremum(instruction: Instruction) -> Step:
    kind = instruction.type(*INTEGERS)
    return instruction.compute(np.minimum if instruction.opcode == "min" else np.maximum, kind, kind, kind)


@decodes("abs", "neg", floats=False)
def change_sign(instruction: Instruction) -> Step:
    kind = instruction.type("s16", "s32", "s64")
    return instruction.compute(np.abs if instruction.opcode == "abs" else np.negative, kind, kind)
