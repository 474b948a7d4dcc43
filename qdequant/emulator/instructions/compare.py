"""Comparison and selection."""

import numpy as np

from ..datatypes import ARITHMETIC_FLOATS, BITS, INTEGERS, PRED, Type, Value
from ..floats import ENCODINGS, is_pair
from ..instruction import Function, Instruction, Reader, assign, decodes
from ..threads import Registers, Step, Threads

_EQUALITIES: dict[str, Function] = {"eq": np.equal, "ne": np.not_equal}
_SIGNED: dict[str, Function] = _EQUALITIES | {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNSIGNED = _SIGNED | {"lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}
_FLOAT: dict[str, Function] = _SIGNED | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_COMBINERS: dict[str, Function] = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}
_COMPARABLE = BITS + INTEGERS + ARITHMETIC_FLOATS


def _comparison(instruction: Instruction, kind: Type) -> Function:
    """The instruction's comparison, as a function of two bit patterns. For a packed pair, it tests one half."""
    if kind.is_float:
        test, encoding = _FLOAT[instruction.require(*_FLOAT)], ENCODINGS[kind.name]
        if instruction.take("ftz"):
            return lambda a, b: test(encoding.decode(encoding.flush(a)), encoding.decode(encoding.flush(b)))
        return lambda a, b: test(encoding.decode(a), encoding.decode(b))
    tests = {"b": _EQUALITIES, "s": _SIGNED, "u": _UNSIGNED}[kind.name[0]]
    name = instruction.require(*tests)
    test = tests[name]
    if kind.signed and name not in _EQUALITIES:
        return lambda a, b: test(a.view(kind.dtype), b.view(kind.dtype))
    return test


def _outcomes(instruction: Instruction, kind: Type) -> tuple[str, Reader]:
    """The destination, and a reader of two outcomes: one per half of a pair, or else the test and its opposite."""
    test = _comparison(instruction, kind)
    combiner = instruction.take(*_COMBINERS)
    operands = instruction.operands(4 if combiner else 3)
    left, right = instruction.source(operands[1], kind), instruction.source(operands[2], kind)

    def compare(registers: Registers) -> list[Value]:
        a, b = registers[left], registers[right]
        if is_pair(kind):
            return [test((a >> shift).astype(np.uint16), (b >> shift).astype(np.uint16)) for shift in (0, 16)]
        outcome = test(a, b)
        return [outcome, ~outcome]

    if combiner is None:
        return operands[0], compare
    combine, other = _COMBINERS[combiner], instruction.predicate(operands[3])
    return operands[0], lambda registers: [combine(outcome, other(registers)) for outcome in compare(registers)]


@decodes("setp")
def set_predicate(instruction: Instruction) -> Step:
    kind = instruction.type(*_COMPARABLE)
    destination, left, right, *combined = instruction.operands(3, optional=1)
    if not combined and "|" not in destination and not is_pair(kind):
        sources = instruction.source(left, kind), instruction.source(right, kind)
        return assign(instruction.destination(destination, PRED), _comparison(instruction, kind), *sources)
    destination, outcomes = _outcomes(instruction, kind)
    slots = [instruction.destination(name, PRED) for name in destination.split("|")]

    def run(registers: Registers, threads: Threads) -> None:
        for slot, outcome in zip(slots, outcomes(registers), strict=False):
            registers[slot] = outcome

    return run


@decodes("set")
def set_value(instruction: Instruction) -> Step:
    result, kind = instruction.type(*_COMPARABLE), instruction.type(*_COMPARABLE)
    destination, outcomes = _outcomes(instruction, kind)
    slot = instruction.destination(destination, result)
    if result.is_float:
        true = ENCODINGS[result.name].encode(np.float32(1)).astype(result.storage)
    else:
        true = result.storage.type(0xFFFF if is_pair(kind) else 2**result.bits - 1)

    def run(registers: Registers, threads: Threads) -> None:
        first, second = outcomes(registers)
        registers[slot] = first * true | second * true << 16 if is_pair(kind) else first * true

    return run


@decodes("selp")
def select(instruction: Instruction) -> Step:
    kind = instruction.type(*BITS, *INTEGERS, "f32", "f64")
    kind = kind.unsigned if kind.signed else kind

    def choose(a: Value, b: Value, condition: Value) -> Value:
        if condition.ndim == 0:
            return a if condition else b
        # Several times faster than np.where on a condition that the CPU cannot predict.
        return (a ^ b) * condition ^ b

    return instruction.compute(choose, kind, kind, kind, PRED)
