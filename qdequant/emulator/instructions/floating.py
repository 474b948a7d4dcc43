"""Floating-point arithmetic. Approximate instructions give the correctly rounded result, but for `div.approx`."""

import math
from fractions import Fraction
from functools import partial

import numpy as np

from ..datatypes import ARITHMETIC_FLOATS, Type, Value
from ..floats import BF16, ENCODINGS, F16, F32, F64, FloatEncoding, add_to_odd, is_pair, on_halves, rectify, saturate
from ..instruction import Function, Instruction, decodes
from ..threads import Step

_SMALLEST_NORMAL_F32 = 2.0**F32.min_exponent
_APPROXIMATIONS: dict[str, Function] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
    "rsqrt": lambda a: 1 / np.sqrt(a),
}


def _on_patterns(instruction: Instruction, kind: Type, function: Function, arity: int) -> Step:
    """Adds `.ftz` and packed pairs to a function of bit patterns."""
    flush = ENCODINGS[kind.name].flush

    def flushing(*patterns: Value) -> Value:
        return flush(function(*map(flush, patterns)))

    chosen = flushing if instruction.take("ftz") else function
    return instruction.compute(on_halves(chosen) if is_pair(kind) else chosen, kind, *[kind] * arity)


def _on_numbers(instruction: Instruction, kind: Type, function: Function, arity: int, rounding: str = "rn") -> Step:
    """Decodes the operands and rounds the result, which the function must give exactly enough for that."""
    encoding = ENCODINGS[kind.name]
    clamp = {"sat": saturate, "relu": rectify, None: None}[instruction.take("sat", "relu")]

    def evaluate(*patterns: Value) -> Value:
        numbers = function(*map(encoding.decode, patterns))
        return encoding.encode(clamp(numbers) if clamp else numbers, rounding)

    return _on_patterns(instruction, kind, evaluate, arity)


def _roundings(kind: Type) -> tuple[str, ...]:
    return ("rn", "rz", "rm", "rp") if kind.name == "f32" else ("rn",)


def _in_float64(function: Function) -> Function:
    return lambda *numbers: function(*[number.astype(np.float64) for number in numbers])


def _sticky_sum(a: Value, b: Value, rounding: str) -> Value:
    # Rounding down is the one mode in which x - x is -0.
    return -add_to_odd(-a, -b) if rounding == "rm" else add_to_odd(a, b)


@decodes("add", "sub", "mul", floats=True)
def arithmetic(instruction: Instruction) -> Step:
    kind = instruction.type(*ARITHMETIC_FLOATS)
    rounding = instruction.take(*_roundings(kind)) or "rn"
    function: Function
    if rounding == "rn" and ENCODINGS[kind.name] is not BF16:
        # float32 has more than twice a half's digits, so rounding twice does no harm.
        function = {"add": np.add, "sub": np.subtract, "mul": np.multiply}[instruction.opcode]
    elif instruction.opcode == "mul":
        function = _in_float64(np.multiply)
    else:
        sign = -1 if instruction.opcode == "sub" else 1
        function = _in_float64(lambda a, b: _sticky_sum(a, sign * b, rounding))
    return _on_numbers(instruction, kind, function, 2, rounding)


def _fused_f16(a: Value, b: Value, c: Value) -> Value:
    """Halves span so few binades that this sum is exact wherever it is near a tie."""
    return (a * b).astype(np.float64) + c


def _fused_f32_nearest(a: Value, b: Value, c: Value) -> Value:
    product = a.astype(np.float64) * b
    total = product + c
    # Rounding twice goes wrong only from a tie, whose bit lies at a known place unless the result is subnormal.
    ties = total.view(np.uint64) & 0x1FFFFFFF == 0x10000000
    if np.count_nonzero(ties) or np.count_nonzero((np.abs(total) < _SMALLEST_NORMAL_F32) & (total != 0)):
        return add_to_odd(product, c.astype(np.float64))
    return total


def _fused_f64(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact) if exact else a * b + c
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _fused(encoding: FloatEncoding, rounding: str) -> Function:
    if encoding is F64:
        return np.vectorize(_fused_f64, otypes=[np.float64])
    if encoding is F16:
        return _fused_f16
    if encoding is F32 and rounding == "rn":
        return _fused_f32_nearest
    return _in_float64(lambda a, b, c: _sticky_sum(a * b, c, rounding))


@decodes("fma", "mad", floats=True)
def fused_multiply_add(instruction: Instruction) -> Step:
    kind = instruction.type(*ARITHMETIC_FLOATS)
    rounding = instruction.require(*_roundings(kind))
    return _on_numbers(instruction, kind, _fused(ENCODINGS[kind.name], rounding), 3, rounding)


def _divide_approximately(a: Value, b: Value) -> Value:
    return a * F32.decode(F32.flush(F32.encode(1 / b)))


@decodes("div", floats=True)
def divide(instruction: Instruction) -> Step:
    kind = instruction.type("f32", "f64")
    mode = instruction.require("approx", "full", *_roundings(kind))
    if mode == "approx":
        return _on_numbers(instruction, kind, _divide_approximately, 2)
    return _on_numbers(instruction, kind, _in_float64(np.divide), 2, "rn" if mode == "full" else mode)


@decodes("rcp", "sqrt")
def reciprocal_or_root(instruction: Instruction) -> Step:
    kind = instruction.type("f32", "f64")
    mode = instruction.require("approx", *_roundings(kind))
    function = np.reciprocal if instruction.opcode == "rcp" else np.sqrt
    return _on_numbers(instruction, kind, _in_float64(function), 1, "rn" if mode == "approx" else mode)


@decodes(*_APPROXIMATIONS)
def approximate(instruction: Instruction) -> Step:
    instruction.require("approx")
    kind = instruction.type(*ARITHMETIC_FLOATS)
    return _on_numbers(instruction, kind, _in_float64(_APPROXIMATIONS[instruction.opcode]), 1)


@decodes("min", "max", floats=True)
def extremum(instruction: Instruction) -> Step:
    kind = instruction.type(*ARITHMETIC_FLOATS)
    encoding = ENCODINGS[kind.name]
    propagates_nan = instruction.take("NaN")
    pick: Function
    merge_signs: Function
    if instruction.opcode == "min":
        pick, merge_signs = np.minimum if propagates_nan else np.fmin, np.bitwise_or
    else:
        pick, merge_signs = np.maximum if propagates_nan else np.fmax, np.bitwise_and

    def choose(a: Value, b: Value) -> Value:
        # Multiplying quiets signalling NaNs, which the C library's fmin and fmax would not ignore.
        x, y = encoding.decode(a) * 1, encoding.decode(b) * 1
        # -0 counts as less than +0.
        return np.where(x == y, merge_signs(a, b), encoding.encode(pick(x, y)))

    return _on_patterns(instruction, kind, choose, 2)


@decodes("abs", "neg", floats=True)
def change_sign(instruction: Instruction) -> Step:
    kind = instruction.type(*ARITHMETIC_FLOATS)
    encoding = ENCODINGS[kind.name]
    if instruction.opcode == "abs":
        return _on_patterns(instruction, kind, partial(np.bitwise_and, encoding.magnitude_mask), 1)
    return _on_patterns(instruction, kind, partial(np.bitwise_xor, encoding.sign_mask), 1)


@decodes("copysign")
def copy_sign(instruction: Instruction) -> Step:
    kind = instruction.type("f32", "f64")
    encoding = ENCODINGS[kind.name]
    return instruction.compute(lambda a, b: a & encoding.sign_mask | b & encoding.magnitude_mask, kind, kind, kind)
