"""Conversions between types."""

import numpy as np

from ..datatypes import FLOATS, INTEGERS, Type, Value
from ..errors import EmulatorError
from ..floats import ENCODINGS, F32, F64, ROUNDERS, add_to_odd, is_pair, rectify, saturate
from ..instruction import Function, Instruction, assign, decodes
from ..threads import Step

_CONVERTIBLE = ("u8", "s8", *INTEGERS, *FLOATS)
_TO_INTEGRAL = {"rni": ROUNDERS["rn"], "rzi": ROUNDERS["rz"], "rmi": ROUNDERS["rm"], "rpi": ROUNDERS["rp"]}


@decodes("cvt")
def convert(instruction: Instruction) -> Step:
    result, source = instruction.type(*_CONVERTIBLE), instruction.type(*_CONVERTIBLE)
    if is_pair(source):
        raise EmulatorError(f"cannot convert from .{source.name}")
    flush = "f32" in (result.name, source.name) and instruction.take("ftz") is not None
    read = _reader(source, flush)
    if result.is_float:
        write = _to_float(instruction, result, source, flush)
    elif source.is_float:
        write = _float_to_integer(instruction, result, source)
    else:
        write = _integer_to_integer(instruction, result, source)

    if is_pair(result):

        def pack(high: Value, low: Value) -> Value:
            return write(read(high)).astype(np.uint32) << 16 | write(read(low))

        return instruction.compute(pack, result, source, source)
    operands = instruction.operands(2)
    operand = instruction.source(operands[1], source, wider=True)
    destination = instruction.destination(operands[0], result, wider=True)
    storage = instruction.storage(destination)
    return assign(destination, lambda pattern: write(read(pattern)).astype(storage, copy=False), operand)


def _reader(source: Type, flush: bool) -> Function:
    """The function from a register, which may be wider than the type, to numbers."""
    if not source.is_float:
        return lambda pattern: pattern.astype(source.dtype, copy=False)
    encoding = ENCODINGS[source.name]
    if flush and encoding is F32:
        return lambda pattern: encoding.decode(encoding.flush(pattern.astype(source.storage, copy=False)))
    return lambda pattern: encoding.decode(pattern.astype(source.storage, copy=False))


def _integer_to_integer(instruction: Instruction, result: Type, source: Type) -> Function:
    if not instruction.take("sat"):
        return lambda integers: integers.astype(result.dtype, copy=False)
    lowest = max(np.iinfo(result.dtype).min, np.iinfo(source.dtype).min)
    highest = min(np.iinfo(result.dtype).max, np.iinfo(source.dtype).max)
    return lambda integers: np.minimum(np.maximum(integers, lowest), highest).astype(result.dtype)


def _float_to_integer(instruction: Instruction, result: Type, source: Type) -> Function:
    to_integral = _TO_INTEGRAL[instruction.require(*_TO_INTEGRAL)]
    instruction.take("sat")  # These conversions always saturate.
    limits = np.iinfo(result.dtype)
    highest = result.dtype.type(limits.max)
    from_nan = np.array(1 << (result.bits - 1) if 64 in (result.bits, source.bits) else 0, result.storage)

    def to_integer(numbers: Value) -> Value:
        integral = np.maximum(to_integral(numbers), limits.min)
        integers = np.where(integral >= float(limits.max + 1), highest, integral.astype(result.dtype))
        return np.where(np.isnan(numbers), from_nan.view(result.dtype), integers)

    return to_integer


def _long_to_sticky_float(integers: Value) -> Value:
    return add_to_odd((integers >> 32).astype(np.float64) * 2.0**32, (integers & 0xFFFFFFFF).astype(np.float64))


def _to_float(instruction: Instruction, result: Type, source: Type, flush: bool) -> Function:
    encoding = ENCODINGS[result.name]
    stages: list[Function] = []
    rounding = "rn"
    if not source.is_float:
        rounding = instruction.require("rn") if encoding is F64 else instruction.require("rn", "rz", "rm", "rp")
        if source.bits == 64 and encoding is not F64:
            stages.append(_long_to_sticky_float)
        else:
            stages.append(lambda integers: integers.astype(np.float64))
    elif result is source:
        if mode := instruction.take(*_TO_INTEGRAL):
            stages.append(_TO_INTEGRAL[mode])
    elif encoding.type.bits <= source.bits:
        rounding = instruction.require("rn", "rz", "rna" if result.name == "tf32" else "rm", "rp")
    if instruction.take("sat"):
        stages.append(saturate)
    if instruction.take("relu"):
        stages.append(rectify)
    if instruction.take("satfinite"):
        stages.append(lambda numbers: np.clip(numbers, -encoding.largest, encoding.largest))

    def to_float(numbers: Value) -> Value:
        for stage in stages:
            numbers = stage(numbers)
        patterns = encoding.encode(numbers, rounding)
        return encoding.flush(patterns) if flush and encoding is F32 else patterns

    return to_float
