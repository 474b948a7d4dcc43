"""Floating-point encodings: from bit patterns to numbers, and back with a single rounding."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np

from .datatypes import TYPES, Type, Value

# The ways to round to an integer, by PTX's modifier.
ROUNDERS: dict[str, Callable[[Value], Value]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
}


class FloatEncoding(ABC):
    def __init__(self, kind: Type, exponent_bits: int, precision: int) -> None:
        self.type = kind
        self.precision = precision
        self.min_exponent = 2 - 2 ** (exponent_bits - 1)
        self.largest = (2 - 2.0 ** (1 - precision)) * 2.0 ** (1 - self.min_exponent)
        self.sign_mask = np.array(1 << (kind.bits - 1), kind.storage)
        self.magnitude_mask = np.array(~self.sign_mask)
        self.exponent_mask = np.array((2**exponent_bits - 1) << (kind.bits - 1 - exponent_bits), kind.storage)
        self.canonical_nan = self.magnitude_mask

    @abstractmethod
    def decode(self, patterns: Value) -> Value:
        """The numbers that the bit patterns stand for, as float32 or float64."""

    @abstractmethod
    def _encode_nearest(self, numbers: Value) -> Value: ...

    def encode(self, numbers: Value, rounding: str = "rn") -> Value:
        """Rounds float32 or float64 numbers to this encoding. Every NaN becomes the canonical one."""
        patterns = self._encode_nearest(numbers if rounding == "rn" else self._round(numbers, rounding))
        nan = np.isnan(numbers)
        return np.where(nan, self.canonical_nan, patterns) if np.count_nonzero(nan) else patterns

    def flush(self, patterns: Value) -> Value:
        """Turns subnormal numbers into zeros of the same sign."""
        if patterns.ndim == 0:
            return patterns if int(patterns) & int(self.exponent_mask) else patterns & self.sign_mask
        exponents = patterns & self.exponent_mask
        normal_count = np.count_nonzero(exponents)
        if normal_count == patterns.size or normal_count == np.count_nonzero(patterns & self.magnitude_mask):
            return patterns
        return np.where(exponents, patterns, patterns & self.sign_mask)

    def _round(self, numbers: Value, rounding: str) -> Value:
        numbers = numbers.astype(np.float64)
        last_place = np.maximum(np.frexp(numbers)[1] - 1, self.min_exponent) + 1 - self.precision
        rounded = np.ldexp(ROUNDERS[rounding](np.ldexp(numbers, -last_place)), last_place)
        # Only a mode that rounds away from zero can overflow to infinity.
        lowest = -self.largest if rounding in ("rz", "rp") else -np.inf
        highest = self.largest if rounding in ("rz", "rm") else np.inf
        return np.where(np.isinf(numbers), numbers, np.clip(rounded, lowest, highest))


class _Native(FloatEncoding):
    def __init__(self, kind: Type, exponent_bits: int, precision: int) -> None:
        super().__init__(kind, exponent_bits, precision)
        self._dtype = np.dtype(f"float{kind.bits}")

    def decode(self, patterns: Value) -> Value:
        return patterns.view(self._dtype)

    def _encode_nearest(self, numbers: Value) -> Value:
        return numbers.astype(self._dtype, copy=False).view(self.type.storage)


class _Half(_Native):
    @cached_property
    def _numbers(self) -> Value:
        """Every half's value. NumPy converts halves in software, and this table is faster."""
        return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)

    def decode(self, patterns: Value) -> Value:
        return self._numbers.take(patterns)


class _BFloat(FloatEncoding):
    def decode(self, patterns: Value) -> Value:
        return (patterns.astype(np.uint32) << 16).view(np.float32)

    def _encode_nearest(self, numbers: Value) -> Value:
        if numbers.dtype == np.float64:
            numbers = self._round(numbers, "rn").astype(np.float32)
        words = numbers.view(np.uint32)
        return ((words + 0x7FFF + (words >> 16 & 1)) >> 16).astype(np.uint16)


class _TensorFloat(FloatEncoding):
    def decode(self, patterns: Value) -> Value:
        return (patterns & 0xFFFFE000).view(np.float32)

    def _encode_nearest(self, numbers: Value) -> Value:
        return self._round(numbers, "rn").astype(np.float32).view(np.uint32)


F16 = _Half(TYPES["f16"], exponent_bits=5, precision=11)
BF16 = _BFloat(TYPES["bf16"], exponent_bits=8, precision=8)
TF32 = _TensorFloat(TYPES["tf32"], exponent_bits=8, precision=11)
F32 = _Native(TYPES["f32"], exponent_bits=8, precision=24)
F64 = _Native(TYPES["f64"], exponent_bits=11, precision=53)

# The encodings by type name. A packed pair has the encoding of its halves.
ENCODINGS: dict[str, FloatEncoding] = {
    "f16": F16,
    "f16x2": F16,
    "bf16": BF16,
    "bf16x2": BF16,
    "tf32": TF32,
    "f32": F32,
    "f64": F64,
}


def is_pair(kind: Type) -> bool:
    return kind.name.endswith("x2")


def on_halves(function: Callable[..., Value]) -> Callable[..., Value]:
    """Applies a function of 16-bit patterns to both halves of 32-bit words."""

    def on_words(*words: Value) -> Value:
        shape = max(word.shape for word in words)
        arrays = [np.ascontiguousarray(word) if word.shape == shape else np.full(shape, word) for word in words]
        return function(*[array.view(np.uint16) for array in arrays]).view(np.uint32).reshape(shape)

    return on_words


def saturate(numbers: Value) -> Value:
    """Clamps to [+0, 1], with NaN as zero."""
    return np.where(numbers > 0, np.minimum(numbers, 1), 0)


def rectify(numbers: Value) -> Value:
    return np.where(numbers <= 0, 0, numbers)


def add_to_odd(a: Value, b: Value) -> Value:
    """The float64 sum, with an odd last bit if it is inexact. Rounding that to fewer bits rounds the true sum."""
    total = a + b
    b_share = total - a
    error = (a - (total - b_share)) + (b - b_share)
    inexact = np.abs(error) > 0
    if not np.count_nonzero(inexact):
        return total
    rounded_outwards = inexact & (np.signbit(error) != np.signbit(total))
    return (total.view(np.uint64) - rounded_outwards | inexact).view(np.float64)
