"""PTX's fundamental types, and how their values are held."""

import re
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from .errors import EmulatorError

# A 1-D array with an element per thread, or a 0-D array or NumPy scalar that all threads share.
# NumPy's annotations cannot follow dtypes that are chosen at run time.
Value: TypeAlias = Any

# Repeated, this is a NaN in every float format and a wild address.
POISON = 0x7FF7_7FF7_7FF7_7FF7


@dataclass(frozen=True, eq=False)
class Type:
    """A PTX type. Registers hold unsigned bit patterns, in `storage`. `dtype` differs only for signed integers."""

    name: str
    bits: int
    dtype: np.dtype[Any]
    storage: np.dtype[Any]
    poison: Value

    @property
    def size(self) -> int:
        return self.bits // 8

    @property
    def signed(self) -> bool:
        return self.dtype.kind == "i"

    @property
    def is_float(self) -> bool:
        return self.name in FLOATS

    @property
    def unsigned(self) -> "Type":
        return TYPES[f"u{self.bits}"]


def _sized_type(name: str, bits: int) -> Type:
    storage = np.dtype(f"uint{bits}")
    dtype = np.dtype(f"int{bits}") if name.startswith("s") else storage
    return Type(name, bits, dtype, storage, np.array(POISON % 2**bits, storage))


_FLOAT_BITS = {"f16": 16, "bf16": 16, "f16x2": 32, "bf16x2": 32, "tf32": 32, "f32": 32, "f64": 64}

FLOATS = tuple(_FLOAT_BITS)
ARITHMETIC_FLOATS = tuple(name for name in FLOATS if name != "tf32")
INTEGERS = ("u16", "u32", "u64", "s16", "s32", "s64")
BITS = ("b16", "b32", "b64")
BYTES = ("b8", "u8", "s8")

TYPES = {
    **{name: _sized_type(name, int(name[1:])) for name in INTEGERS + BITS + BYTES},
    **{name: _sized_type(name, bits) for name, bits in _FLOAT_BITS.items()},
    "pred": Type("pred", 1, np.dtype(bool), np.dtype(bool), np.array(True)),
}
PRED, U32, S32, U64 = (TYPES[name] for name in ("pred", "u32", "s32", "u64"))

_INTEGER_LITERAL = re.compile(r"-?(0[xX][0-9a-fA-F]+|0[bB][01]+|(?P<octal>0[0-7]+)|0|[1-9]\d*)U?")
_HEX_FLOAT_LITERAL = re.compile(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}")
_DECIMAL_FLOAT_LITERAL = re.compile(r"-?\d+\.\d*([eE][-+]?\d+)?")


def parse_integer(text: str) -> int:
    match = _INTEGER_LITERAL.fullmatch(text)
    if not match:
        raise EmulatorError(f"expected an integer, found {text!r}")
    return int(text.removesuffix("U"), 8 if match["octal"] else 0)


def parse_literal(text: str, kind: Type) -> int:
    """The bit pattern of a literal that is used as `kind`."""
    if _HEX_FLOAT_LITERAL.fullmatch(text):
        pattern = bytes.fromhex(text[2:])
        if len(pattern) == kind.size:
            return int.from_bytes(pattern)
        number = float(np.frombuffer(pattern, f">f{len(pattern)}")[0])
    elif _DECIMAL_FLOAT_LITERAL.fullmatch(text):
        number = float(text)
    elif kind.is_float:
        raise EmulatorError(f"expected a floating-point literal, found {text!r}")
    else:
        return parse_integer(text) & ((1 << kind.bits) - 1)
    if kind.name not in ("f32", "f64"):
        raise EmulatorError(f"{text} is no literal of type .{kind.name}")
    return int(np.array(number, f"f{kind.size}").view(kind.storage))
