"""Matrix products on packed weights."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from qdequant.device import Array
from qdequant.dtypes import FLOAT32
from qdequant.models.checkpoint.weights import Floats, Matrix, Resident, Shape
from qdequant.models.layers.context import ForwardContext, LayerLoader
from qdequant.models.layers.norm import Normalized
from qdequant.models.layers.pointwise import PadRows
from qdequant.models.layers.precision import allows_int8
from qdequant.models.layers.products import ProductSpec, Rows
from qdequant.ops.linear.call import X_COLUMN_MULTIPLE, Arrays

_BFLOAT16_BITS = np.dtype(np.uint16)
"""Only kernels read them, and importing the real dtype would hold up a process's first long prompt."""


class Routing(NamedTuple):
    """Each token's experts and their weights, both (tokens, experts_per_token)."""

    experts: Array
    weights: Array


class Linear:
    """`options` are fields of `ProductSpec`. With a `gate`, the result is multiplied by the activation of its own."""

    def __init__(
        self,
        loader: LayerLoader,
        names: tuple[str, ...],
        weight: Matrix,
        bias: Resident | None,
        x_dtype: str,
        gate: Matrix | None = None,
        **options: Any,
    ) -> None:
        self.names = names
        """The tensors in `weight`, in the order of their rows, and then the gate's."""
        self.out_features, self.in_features = weight.layout.shape[-2:]
        self._weight, self._bias, self._gate = weight.data, bias or Resident(), gate.data if gate else Resident()
        self._spec = ProductSpec(weight.layout, x_dtype, bias is not None, gate.layout if gate else None, **options)
        may_follow_norm = self.in_features == loader.config.hidden_size and not self._spec.adds_to_residual
        if may_follow_norm and not self._spec.is_output_head and not self.in_features % X_COLUMN_MULTIPLE:
            self._spec = self._spec._replace(norm_epsilon=loader.config.epsilon)
        if not self._spec.is_output_head:
            formats = (matrix.layout.format for matrix in (weight, gate) if matrix)
            may_round = all(allows_int8(loader.prompt_precision, format) for format in formats)
            self._spec = self._spec._replace(allows_int8=may_round)
            matrices = (self._spec.experts_per_token or 1) * (2 if gate else 1)
            loader.kernels.weights_per_token += matrices * math.prod(weight.layout.shape[-2:])
        self._pad = PadRows(loader, X_COLUMN_MULTIPLE) if self.in_features % X_COLUMN_MULTIPLE else None
        self.takes_intermediate = self._spec.takes_intermediate and not self._pad
        self._spec = self._spec._replace(takes_intermediate=self.takes_intermediate)
        self._product, self._scratch = loader.kernels.product(self._spec), loader.memory.scratch

    @classmethod
    def load(
        cls, loader: LayerLoader, name: str, shape: Shape, x_dtype: str, gate: str = "", **options: Any
    ) -> "Linear":
        """Reads `name.weight`, its bias if the file has one, and `gate.weight`."""
        names = tuple(f"{loader.prefix}{own}.weight" for own in (name, gate) if own)
        weight = loader.weights.matrix(names[0], shape)
        bias = loader.vector(f"{name}.bias", *weight.layout.shape[:-1]) if loader.has(f"{name}.bias") else None
        gate_weight = loader.weights.matrix(names[1], weight.layout.shape) if gate else None
        return cls(loader, names, weight, bias, x_dtype, gate_weight, **options)

    def __call__(
        self,
        x: Array | Normalized,
        context: ForwardContext | None = None,
        residual: Array = None,
        routing: Routing | None = None,
    ) -> Array:
        """Adds the result to `residual` in place, if the layer was built to. Without a context it keeps to float16."""
        spec, num_tokens, out = self._spec, len(x), residual
        assert (residual is not None) == spec.adds_to_residual
        rows = Rows(num_tokens, context.exact_rows if context and spec.follows_precision else None)
        if residual is None:
            picks = (spec.experts_per_token,) if routing and not spec.sums_experts else ()
            dtype = FLOAT32 if self._product.out_dtype(rows) == "float32" else _BFLOAT16_BITS
            out = self._scratch((num_tokens, *picks, self.out_features), dtype)
        (experts, weights), norm_weight, rounded = routing or (None, None), None, None
        if isinstance(x, Normalized):
            is_fused = x.weight is not None and self._product.can_normalize(rows)
            rounded = x.rounded
            x, norm_weight = (x.values, x.weight) if is_fused else (x.rows, None)
        x, weights = self._pad(x) if self._pad else x, weights if spec.sums_experts else None
        weight, gate, bias = self._weight.array, self._gate.array, self._bias.array
        self._product(rows, Arrays(x, weight, gate, experts, weights, bias, residual, out, norm_weight), rounded)
        return out


class MergedLinear:
    """Several matrices that take the same rows. Those of one type are stacked at load, and so cost one launch."""

    def __init__(self, loader: LayerLoader, x_dtype: str, out_features: Mapping[str, int], fused: str = "") -> None:
        """`out_features` gives each matrix's rows. A file may have them stacked already, under the name `fused`."""
        self._names, self._stacks = list(out_features), list[tuple[Linear, dict[str, slice]]]()
        hidden_size, weights = loader.config.hidden_size, loader.weights
        if fused and loader.has(f"{fused}.weight"):
            name, total = f"{loader.prefix}{fused}.weight", sum(out_features.values())
            bias = _stacked_bias(loader, {fused: total} if loader.has(f"{fused}.bias") else out_features)
            linear = Linear(loader, (name,), weights.matrix(name, (total, hidden_size)), bias, x_dtype)
            self._stacks.append((linear, _columns_of(out_features)))
            return
        names = {name: f"{loader.prefix}{name}.weight" for name in out_features}
        parts = {name: weights.take(names[name], (rows, hidden_size)) for name, rows in out_features.items()}
        by_type: dict[object, dict[str, int]] = {}
        for name, rows in out_features.items():
            by_type.setdefault(parts[name].layout.format, {})[name] = rows
        # The smallest goes first, where its start overlaps with the small kernels ahead.
        for stack in sorted(by_type.values(), key=lambda stack: sum(stack.values())):
            matrix, bias = weights.stacked([parts[name] for name in stack]), _stacked_bias(loader, stack)
            linear = Linear(loader, tuple(names[name] for name in stack), matrix, bias, x_dtype)
            self._stacks.append((linear, _columns_of(stack)))

    def __call__(self, x: Array | Normalized, context: ForwardContext | None = None) -> list[Array]:
        """Each matrix's result, which is some columns of its stack's."""
        results: dict[str, Array] = {}
        for linear, columns in self._stacks:
            stacked = linear(x, context)
            results |= {name: stacked[:, own] for name, own in columns.items()}
        return [results[name] for name in self._names]


def _columns_of(out_features: Mapping[str, int]) -> dict[str, slice]:
    bounds = itertools.pairwise([0, *itertools.accumulate(out_features.values())])
    return {name: slice(*own) for name, own in zip(out_features, bounds, strict=True)}


def _stacked_bias(loader: LayerLoader, out_features: Mapping[str, int]) -> Resident | None:
    def bias_of(name: str, rows: int) -> Floats:
        if loader.has(f"{name}.bias"):
            return loader.weights.values(f"{loader.prefix}{name}.bias", (rows,))
        return np.zeros(rows, np.float32)

    if not any(loader.has(f"{name}.bias") for name in out_features):
        return None
    return loader.weights.keep(np.concatenate(list(itertools.starmap(bias_of, out_features.items()))))
