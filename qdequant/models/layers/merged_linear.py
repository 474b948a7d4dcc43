"""Several products of the same rows, in as few launches as their types allow."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from qdequant.device import Array
from qdequant.models.checkpoint.weights import Floats, Resident
from qdequant.models.layers.context import ForwardContext, LayerLoader
from qdequant.models.layers.linear import Linear
from qdequant.models.layers.lora import StackedUpdates
from qdequant.models.layers.norm import Normalized


class MergedLinear:
    """Several matrices that take the same rows. Those of one type are stacked at load, and so cost one launch."""

    def __init__(
        self,
        loader: LayerLoader,
        x_dtype: str,
        out_features: Mapping[str, int],
        fused: str = "",
        in_features: int = 0,
        **options: Any,
    ) -> None:
        """`out_features` gives each matrix's rows. A file may have them stacked already, under the name `fused`."""
        self._names, self._stacks = list(out_features), list[tuple[Linear, dict[str, slice]]]()
        in_features, weights = in_features or loader.config.hidden_size, loader.weights
        if fused and loader.has(f"{fused}.weight"):
            name, total = f"{loader.prefix}{fused}.weight", sum(out_features.values())
            bias = _stacked_bias(loader, {fused: total} if loader.has(f"{fused}.bias") else out_features)
            linear = Linear(loader, {name: total}, weights.matrix(name, (total, in_features)), bias, x_dtype, **options)
            self._stacks.append((linear, _columns_of(out_features)))
            return
        names = {name: f"{loader.prefix}{name}.weight" for name in out_features}
        parts = {name: weights.take(names[name], (rows, in_features)) for name, rows in out_features.items()}
        by_type: dict[object, dict[str, int]] = {}
        for name, rows in out_features.items():
            by_type.setdefault(parts[name].layout.format, {})[name] = rows
        updates = StackedUpdates(loader, [list(names.values())])
        # The smallest goes first, where its start overlaps with the small kernels ahead.
        for stack in sorted(by_type.values(), key=lambda stack: sum(stack.values())):
            matrix, bias = weights.stacked([parts[name] for name in stack]), _stacked_bias(loader, stack)
            own = {names[name]: rows for name, rows in stack.items()}
            linear = Linear(loader, own, matrix, bias, x_dtype, updates=updates, **options)
            self._stacks.append((linear, _columns_of(stack)))

    def __call__(self, x: Array | Normalized, context: ForwardContext | None = None) -> list[Array]:
        """Each matrix's result, which is some columns of its stack's."""
        results: dict[str, Array] = {}
        # The one that shrinks also prefetches its own B, so it is the largest.
        shrunk = next((linear.shrink(x) for linear, _ in reversed(self._stacks) if linear.is_adapted), None)
        for linear, columns in self._stacks:
            stacked = linear(x, context, shrunk=shrunk)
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
