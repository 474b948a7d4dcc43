"""From a lane's sums to the result: the scales, a LoRA, the bias, the gate, the residual, and one rounding."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from qdequant.dtypes import FLOAT_BYTES
from qdequant.ops.floats import load_float, packed_words, unpack
from qdequant.ops.linear.low_rank import Expansion, Sharing
from qdequant.ops.linear.problem import Finish
from qdequant.ptx import VECTOR_BYTES, WORD_BYTES, Float, Int, Long, Predicate

PAIR_BYTES = 2 * WORD_BYTES
"""The size of a pair of sums: an upper row's and a lower row's."""

# Abramowitz and Stegun's 7.1.26, which gives erfc to within 1.5e-7.
_ERFC_STRETCH = 0.3275911
_ERFC_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_GELU_CUBIC = 0.044715


class Sums(NamedTuple):
    """A lane's sums for some neighbouring columns of one row of the result. A gate's sum follows its weight's."""

    row: Int
    exists: Predicate
    values: Sequence[Float]
    terms: Sequence[Sequence[Float]] = ()
    """What a LoRA adds to the weight's sums, and to the gate's."""


class Epilogue:
    def __init__(
        self,
        finish: Finish,
        expert: Int,
        column: Int,
        columns: int,
        is_aligned: bool = False,
        sharing: Sharing = Sharing.NOTHING,
    ) -> None:
        """Writes so many columns from `column` on. With `is_aligned`, they exist together and take one access."""
        self._finish, self._column, self._is_aligned, self._code = finish, column, is_aligned, column.code
        self._in_range = [column + (0 if is_aligned else i) < self._code.number("n") for i in range(columns)]
        if finish.bias:
            self._biases = _load_each(self._address("bias", finish.bias, expert), finish.bias, self._in_range)
        matrices = (
            [expert, expert + self._code.number("experts")] if finish.has_scales and finish.activation else [expert]
        )
        self._scales = [
            _load_each(self._address("scales", "float32", matrix), "float32", self._in_range)
            for matrix in matrices
            if finish.has_scales
        ]
        self._expansion = Expansion(finish, expert, column, columns, sharing) if finish.rank else None

    def write(self, batch: Sequence[Sums]) -> None:
        """Finishes and stores the sums. All loads come first: `add` may be `out`, so none could overtake a store."""
        for sums, values in [(sums, self.results(sums)) for sums in self.expanded(batch)]:
            self.store(sums, values)

    def expanded(self, batch: Sequence[Sums]) -> Sequence[Sums]:
        """The sums with their `terms`, which depend only on their rows."""
        if not self._expansion:
            return batch
        terms = self._expansion.terms([sums.exists.select(sums.row, 0) for sums in batch])
        return [sums._replace(terms=own) for sums, own in zip(batch, terms, strict=True)]

    def results(self, sums: Sums) -> list[Float]:
        """The first half of `write`, which loads. The sums must be `expanded`."""
        finish = self._finish
        values = self._adapted(sums.values[:: 2 if finish.has_gate_weights else 1], sums, matrix=0)
        if finish.bias:
            values = [value + bias for value, bias in zip(values, self._biases, strict=True)]
        if finish.activation:
            gates = sums.values[1::2] if finish.has_gate_weights else self._load("gate", "float32", sums)
            gates = self._adapted(gates, sums, matrix=1)
            values = [value * _ACTIVATIONS[finish.activation](gate) for value, gate in zip(values, gates, strict=True)]
        if finish.add:
            residuals = self._load("add", finish.add, sums)
            values = [value + residual for value, residual in zip(values, residuals, strict=True)]
        return values

    def store(self, sums: Sums, values: Sequence[Float]) -> None:
        """The second half of `write`, for the `results` of those sums."""
        dtype, size = self._finish.out, FLOAT_BYTES[self._finish.out]
        address, exist = self._address("out", dtype, sums.row), self._exist(sums)
        if self._is_aligned:
            self._code.store("global", address, packed_words(values, dtype), len(values) * size, exist[0])
            return
        for i, value in enumerate(values):
            self._code.store("global", address + i * size, packed_words([value], dtype), size, exist[i])

    def _adapted(self, values: Sequence[Float], sums: Sums, matrix: int) -> list[Float]:
        """A matrix's scales are not its LoRA's."""
        if self._scales:
            values = [value * scale for value, scale in zip(values, self._scales[matrix], strict=True)]
        if self._expansion:
            values = [value + term for value, term in zip(values, sums.terms[matrix], strict=True)]
        return list(values)

    def _exist(self, sums: Sums) -> list[Predicate]:
        return [sums.exists & in_range for in_range in self._in_range]

    def _address(self, array: str, dtype: str, row: Int) -> Long:
        size = FLOAT_BYTES[dtype]
        return self._code.pointer(array) + row.times(self._code.number("n")) * size + self._column.times(size)

    def _load(self, array: str, dtype: str, sums: Sums) -> list[Float]:
        address, exist = self._address(array, dtype, sums.row), self._exist(sums)
        if not self._is_aligned:
            return _load_each(address, dtype, exist)
        nbytes = len(exist) * FLOAT_BYTES[dtype]
        size = min(nbytes, VECTOR_BYTES)
        loaded = (self._code.load_or_zero("global", address, at, size, exist[0]) for at in range(0, nbytes, size))
        words = [word for own in loaded for word in own]
        return unpack(words, dtype)[: len(exist)]


def _load_each(address: Long, dtype: str, exist: Sequence[Predicate]) -> list[Float]:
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
