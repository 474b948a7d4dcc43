"""Matrix products on packed weights."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from qdequant.device import Array
from qdequant.models.checkpoint.weights import Floats, Matrix, Resident, Shape
from qdequant.models.layers.context import ForwardContext, LayerLoader
from qdequant.models.layers.lora import Shrink, StackedUpdates
from qdequant.models.layers.norm import Normalized, rows_of
from qdequant.models.layers.pointwise import PadRows
from qdequant.models.layers.precision import allows_int8
from qdequant.models.layers.products import ARRAY_TYPES, ProductSpec, Rows
from qdequant.ops.linear.call import X_COLUMN_MULTIPLE, Arrays
from qdequant.ops.linear.product import Turns


class Routing(NamedTuple):
    """Each token's experts and their weights, both (tokens, experts_per_token)."""

    experts: Array
    weights: Array
    turns: Turns | None = None
    """With an expert cache."""


class Linear:
    """`options` are fields of `ProductSpec`. With a `gate`, the result is multiplied by the activation of its own."""

    def __init__(
        self,
        loader: LayerLoader,
        parts: Mapping[str, int],
        weight: Matrix,
        bias: Resident | None,
        x_dtype: str,
        gate: Matrix | None = None,
        updates: StackedUpdates | None = None,
        **options: Any,
    ) -> None:
        """`parts` has the tensors in `weight`, in the order of their rows, and then the gate's, each with its rows.

        `updates` are those of all the products of the same rows, if there are others.
        """
        self.parts, self.names, self._observer = dict(parts), tuple(parts), loader.observer
        self.out_features, self.in_features = weight.layout.shape[-2:]
        self.matrices = [weight, gate] if gate else [weight]
        self._weight, self._bias, self._gate = weight.data, bias or Resident(), gate.data if gate else Resident()
        scales = _read_scales(loader, parts, weight.layout.shape[:-2], self.out_features)
        self._scales = Resident() if scales is None else loader.weights.keep(scales)
        spec = ProductSpec(weight.layout, x_dtype, bias is not None, gate.layout if gate else None, **options)
        spec = spec._replace(has_scales=scales is not None)
        may_follow_norm = self.in_features == loader.config.hidden_size and not (spec.adds_to_residual or spec.heads)
        if may_follow_norm and not spec.is_output_head and not self.in_features % X_COLUMN_MULTIPLE:
            spec = spec._replace(norm_epsilon=loader.config.epsilon)
        if not spec.is_output_head:
            formats = (matrix.layout.format for matrix in (weight, gate) if matrix)
            spec = spec._replace(allows_int8=all(allows_int8(loader.prompt_precision, format) for format in formats))
            matrices = (spec.experts_per_token or spec.heads or 1) * (2 if gate else 1)
            loader.kernels.weights_per_token += matrices * math.prod(weight.layout.shape[-2:])
        self._pad = PadRows(loader, X_COLUMN_MULTIPLE) if self.in_features % X_COLUMN_MULTIPLE else None
        self.takes_intermediate = spec.takes_intermediate and not self._pad
        updates = updates or StackedUpdates(loader, [[name] for name in parts] if gate else [self.names])
        self.is_adapted = any(name in updates for name in parts)
        self._spec = spec._replace(takes_intermediate=self.takes_intermediate, rank=self.is_adapted * updates.rank)
        if self.is_adapted:
            self._lora_b = updates.b_of(parts)
            self._shrink = Shrink(loader, self._spec, updates, self._lora_b)
        self._product, self._scratch = loader.kernels.product(self._spec), loader.memory.scratch
        self.is_per_head = spec.heads > 0
        self._head_ids = loader.weights.keep(np.arange(spec.heads, dtype=np.int32)) if spec.heads else Resident()

    @classmethod
    def load(
        cls, loader: LayerLoader, name: str, shape: Shape, x_dtype: str, gate: str = "", **options: Any
    ) -> "Linear":
        """Reads `name.weight`, its bias if the file has one, and `gate.weight`."""
        names = tuple(f"{loader.prefix}{own}.weight" for own in (name, gate) if own)
        weight = loader.weights.matrix(names[0], shape)
        bias = loader.vector(f"{name}.bias", *weight.layout.shape[:-1]) if loader.has(f"{name}.bias") else None
        gate_weight = loader.weights.matrix(names[1], weight.layout.shape) if gate else None
        return cls(loader, dict.fromkeys(names, weight.layout.shape[-2]), weight, bias, x_dtype, gate_weight, **options)

    def __call__(
        self,
        x: Array | Normalized,
        context: ForwardContext | None = None,
        residual: Array = None,
        routing: Routing | None = None,
        shrunk: Array = None,
        observed: Array = None,
    ) -> Array:
        """Adds the result to `residual` in place, if the layer was built to. Without a context it keeps to float16.

        `shrunk` is what `shrink` has given for the same `x` and `updates`. An observer sees `observed` in place of `x`.
        """
        spec, num_tokens, out = self._spec, len(x), residual
        assert (residual is not None) == spec.adds_to_residual
        rows = Rows(num_tokens, context.exact_rows if context and spec.follows_precision else None)
        if residual is None:
            picks = spec.heads if spec.sums_experts or not routing else spec.experts_per_token
            shape = (num_tokens, picks) if picks else (num_tokens,)
            out = self._scratch((*shape, self.out_features), ARRAY_TYPES[self._product.out_dtype(rows)])
        experts, weights, turns = routing or Routing(self._head_ids.array, None)
        if self._observer:
            self._observer(self, functools.partial(rows_of, x if observed is None else observed), experts)
        low_rank: tuple[Array, ...] = ()
        if self.is_adapted:
            low_rank = self.shrink(x, experts) if shrunk is None else shrunk, self._lora_b.array
        norm_weight, rounded = None, None
        if isinstance(x, Normalized):
            is_fused = x.weight is not None and self._product.can_normalize(rows)
            rounded = x.rounded
            x, norm_weight = (x.values, x.weight) if is_fused else (x.rows, None)
        x, weights = self._pad(x) if self._pad else x, weights if spec.sums_experts else None
        weight, gate, bias = self._weight.array, self._gate.array, self._bias.array
        arrays = Arrays(x, weight, gate, experts, weights, bias, residual, out, norm_weight, self._scales.array)
        self._product(rows, arrays._replace(low_rank=low_rank) if low_rank else arrays, rounded, turns)
        return out

    def shrink(self, x: Array | Normalized, experts: Array = None) -> Array:
        """The first half of its LoRA."""
        if self._pad:
            return self._shrink(self._pad(rows_of(x)), len(x), experts)
        return self._shrink(x, len(x), experts)


def _read_scales(loader: LayerLoader, parts: Mapping[str, int], stack: tuple[int, ...], outputs: int) -> Floats | None:
    """The factors that NVFP4 and FP8 checkpoints keep beside their matrices, as `Arrays.scales`. None without any."""
    names, count = [name.removesuffix("weight") + "scale" for name in parts], math.prod(stack)
    if not any(name in loader.weights for name in names):
        return None
    own = [loader.weights.values(name, (count,)) if name in loader.weights else np.ones(count) for name in names]
    by_row = np.repeat(np.stack(own, axis=1), list(parts.values()), axis=1)
    return np.ascontiguousarray(by_row.reshape(count, -1, outputs).swapaxes(0, 1), np.float32)
