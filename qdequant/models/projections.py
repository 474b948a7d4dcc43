"""A model's matrix products. Their shapes are checked at load, so they skip `linear`'s checks."""

import itertools
from collections.abc import Mapping

import numpy as np

from qdequant.device import Array, Backend
from qdequant.dtypes import FLOAT32
from qdequant.models.weights import Floats, Matrix, Resident, Shape, Weights
from qdequant.ops.linear import multiply
from qdequant.ops.linear.call import Arrays


class Projection:
    """`linear` with a result in float32, whatever `x` is."""

    def __init__(self, backend: Backend, weight: Matrix, bias: Resident, gate: Matrix | None = None) -> None:
        self._backend, self._weight, self._bias, self._gate = backend, weight, bias, gate
        self.outputs, self.inputs = weight.layout.shape[-2:]

    @classmethod
    def read(cls, backend: Backend, weights: Weights, name: str, shape: Shape, gate: str = "") -> "Projection":
        weight = weights.matrix(f"{name}.weight", shape)
        bias = weights.optional_vector(f"{name}.bias", weight.layout.shape[:-1])
        return cls(backend, weight, bias, weights.matrix(f"{gate}.weight", weight.layout.shape) if gate else None)

    def __call__(
        self,
        x: Array,
        *,
        activation: str = "",
        experts: Array = None,
        expert_weights: Array = None,
        add_to: Array = None,
        out: Array = None,
    ) -> Array:
        rows = x.shape[:-1] if experts is None else experts.shape
        if out is None:
            shape = *(rows if expert_weights is None else rows[:-1]), self.outputs
            out = self._backend.memory.scratch(shape, FLOAT32) if add_to is None else add_to
        arrays = Arrays(x, None, None, experts, expert_weights, self._bias.array, add_to, out)
        gate = self._gate.packed if self._gate else None
        multiply(self._backend, arrays, self._weight.packed, gate, activation, rows)
        return out


class Projections:
    """Several matrices that take the same rows. Those of one type are stacked at load, and so cost one launch."""

    def __init__(self, backend: Backend, weights: Weights, outputs: Mapping[str, int], width: int, fused: str) -> None:
        """`outputs` gives each matrix's rows. A file may have them stacked already, under the name `fused`."""
        self._names, self._stacks = list(outputs), list[tuple[Projection, dict[str, slice]]]()
        if fused and f"{fused}.weight" in weights:
            matrix = weights.matrix(f"{fused}.weight", (sum(outputs.values()), width))
            has_own_bias = f"{fused}.bias" in weights
            bias = _stacked_bias(weights, {fused: matrix.layout.shape[0]} if has_own_bias else outputs)
            self._stacks.append((Projection(backend, matrix, bias), _columns_of(outputs)))
            return
        parts = {name: weights.take(f"{name}.weight", (rows, width)) for name, rows in outputs.items()}
        stacks: dict[object, dict[str, int]] = {}
        for name, rows in outputs.items():
            stacks.setdefault(parts[name].layout.format, {})[name] = rows
        for stack in stacks.values():
            matrix = weights.stacked([parts[name] for name in stack])
            self._stacks.append((Projection(backend, matrix, _stacked_bias(weights, stack)), _columns_of(stack)))

    def __call__(self, x: Array) -> list[Array]:
        """Each is some columns of its stack's result."""
        results: dict[str, Array] = {}
        for projection, columns in self._stacks:
            stacked = projection(x)
            results |= {name: stacked[:, own] for name, own in columns.items()}
        return [results[name] for name in self._names]


def _columns_of(outputs: Mapping[str, int]) -> dict[str, slice]:
    bounds = itertools.pairwise([0, *itertools.accumulate(outputs.values())])
    return {name: slice(*own) for name, own in zip(outputs, bounds, strict=True)}


def _stacked_bias(weights: Weights, outputs: Mapping[str, int]) -> Resident:
    def bias_of(name: str, rows: int) -> Floats:
        return weights.values(f"{name}.bias", (rows,)) if f"{name}.bias" in weights else np.zeros(rows, np.float32)

    if not any(f"{name}.bias" in weights for name in outputs):
        return Resident()
    return weights.keep(np.concatenate(list(itertools.starmap(bias_of, outputs.items()))))
