"""From a lane's sums to the result: the bias, the gate, the residual, and one rounding."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from qdequant.dtypes import FLOAT_BYTES
from qdequant.ops.floats import load_float, packed_words
from qdequant.ops.linear.problem import Finish
from qdequant.ptx import WORD_BYTES, Float, Int, Long, Predicate

PAIR_BYTES = 2 * WORD_BYTES
"""The size of a pair of sums: an upper row's and a lower row's."""

# Abramowitz and Stegun's 7.1.26, which gives erfc to within 1.5e-7.
_ERFC_STRETCH = 0.3275911
_ERFC_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_GELU_CUBIC = 0.044715


class Sums(NamedTuple):
    """The sums of a lane's two weight rows, for one row of the result."""

    row: Int
    exists: Predicate
    upper: Float
    lower: Float


class Epilogue:
    """Writes the one or two columns from `column` on. With `stores_pairs`, two are aligned and exist together."""

    def __init__(self, finish: Finish, expert: Int, column: Int, stores_pairs: bool, is_folded: bool = False) -> None:
        """With `is_folded`, an upper and a lower sum are the halves of one column's."""
        self._finish, self._column, self._stores_pairs, self._is_folded = finish, column, stores_pairs, is_folded
        self._code = code = column.code
        columns = 1 if finish.has_gate_weights or is_folded else 2
        self._in_range = [column + i < code.number("n") for i in range(columns)]
        if finish.bias:
            self._biases = self._load("bias", finish.bias, expert, self._in_range)

    def write(self, batch: Sequence[Sums]) -> None:
        """Finishes and stores the sums. All loads come first: `add` may be `out`, so none could overtake a store."""
        for sums, values in [(sums, self.results(sums)) for sums in batch]:
            self.store(sums, values)

    def store(self, sums: Sums, values: Sequence[Float]) -> None:
        dtype, size = self._finish.out, FLOAT_BYTES[self._finish.out]
        address, exist = self._address("out", dtype, sums.row), self._exist(sums)
        if self._stores_pairs and len(values) == 2:
            self._code.store("global", address, packed_words(values, dtype), 2 * size, exist[0])
            return
        for i, value in enumerate(values):
            self._code.store("global", address + i * size, packed_words([value], dtype), size, exist[i])

    def results(self, sums: Sums) -> list[Float]:
        finish, exist = self._finish, self._exist(sums)
        values = [sums.upper + sums.lower] if self._is_folded else [sums.upper, sums.lower][: len(exist)]
        if finish.bias:
            values = [value + bias for value, bias in zip(values, self._biases, strict=True)]
        if finish.activation:
            gates = [sums.lower] if finish.has_gate_weights else self._load("gate", "float32", sums.row, exist)
            values = [value * _ACTIVATIONS[finish.activation](gate) for value, gate in zip(values, gates, strict=True)]
        if finish.add:
            residuals = self._load("add", finish.add, sums.row, exist)
            values = [value + residual for value, residual in zip(values, residuals, strict=True)]
        return values

    def _exist(self, sums: Sums) -> list[Predicate]:
        return [sums.exists & in_range for in_range in self._in_range]

    def _address(self, array: str, dtype: str, row: Int) -> Long:
        size = FLOAT_BYTES[dtype]
        return self._code.pointer(array) + self._column.times(size) + row.times(self._code.number("n")) * size

    def _load(self, array: str, dtype: str, row: Int, exist: Sequence[Predicate]) -> list[Float]:
        address = self._address(array, dtype, row)
        return [load_float(address + i * FLOAT_BYTES[dtype], dtype, exists) for i, exists in enumerate(exist)]


def _exp(value: Float) -> Float:
    return value.code.compute(Float, "ex2.approx.ftz.f32", (value * math.log2(math.e)).name)


def _reciprocal(value: Float) -> Float:
    return value.code.compute(Float, "rcp.approx.ftz.f32", value.name)


def _sigmoid(value: Float) -> Float:
    return _reciprocal(_exp(-value) + 1.0)


def _silu(value: Float) -> Float:
    return value * _sigmoid(value)


def _gelu_tanh(value: Float) -> Float:
    """GELU's tanh form, where (1 + tanh u) / 2 is the sigmoid of 2u."""
    return value * _sigmoid((value * value * _GELU_CUBIC + 1.0) * value * (2 * math.sqrt(2 / math.pi)))


def _gelu(value: Float) -> Float:
    t = _reciprocal(abs(value) * (_ERFC_STRETCH / math.sqrt(2)) + 1.0)
    series = t * _ERFC_COEFFICIENTS[0]
    for coefficient in _ERFC_COEFFICIENTS[1:]:
        series = (series + coefficient) * t
    tail = series * _exp(value * value * -0.5) * 0.5
    return value * (value >= 0.0).select(-tail + 1.0, tail)


_ACTIVATIONS = {"silu": _silu, "gelu": _gelu, "gelu_tanh": _gelu_tanh}
