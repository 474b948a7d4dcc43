"""Parallel residual streams, or hyper-connections, which take the place of a model's norms.

A branch reads a gated mean of the streams' norms, and its result joins each stream by a weight of that stream's own.
In a `Residual`, a row of `values` has all streams in turn, and `branch_weight` has the logits of those weights.
"""

from typing import Any

import numpy as np

from qdequant.device import Array
from qdequant.dtypes import FLOAT16, FLOAT32
from qdequant.models.layers.context import ForwardContext, LayerLoader
from qdequant.models.layers.decoder import Branch
from qdequant.models.layers.kernels import KernelFile
from qdequant.models.layers.linear import Linear
from qdequant.models.layers.merged_linear import MergedLinear
from qdequant.models.layers.norm import BLOCK_VALUES, Normalized, Residual, read_weights, result_dtype, row_kernel
from qdequant.models.layers.pointwise import ScaledSilu
from qdequant.sizes import ceil_div
from qdequant.structs import Struct, pointer

_FLOATS = pointer("const float")
_PARAMETERS = Struct(
    "StreamParameters",
    streams=_FLOATS,
    branch=pointer("float"),
    injection=_FLOATS,
    joined=pointer("float"),
    weights=_FLOATS,
    normalized=pointer(),
    gates=pointer("const void"),  # in float16
    mixed=pointer(),  # of the type of `normalized`
    injection_stride=np.uint32,
    is_float16=np.uint32,
    epsilon=np.float32,
)
_NO_PARAMETERS = {name: None if _PARAMETERS.dtype[name].metadata else 0 for name in _PARAMETERS.names}
_MAX_STREAMS, _SCRATCH_BYTES_PER_VALUE = 16, 16


class Streams:
    """Their kernels. As a block, it starts each stream from the embedding."""

    def __init__(self, loader: LayerLoader) -> None:
        config, self._scratch = loader.config, loader.memory.scratch
        self.count = config.keys.at_most("hyper_connection.count", _MAX_STREAMS, least=2)
        self.width, self._size, self._epsilon = self.count * config.hidden_size, config.hidden_size, config.epsilon
        file = KernelFile("streams.cu", {"STREAMS": self.count}, (_PARAMETERS,))
        self._start, self._join, self._mix = (
            row_kernel(loader, file, f"{name}_streams") for name in ("start", "join", "mix")
        )
        loader.states.need_scratch(self.width * _SCRATCH_BYTES_PER_VALUE)

    def __call__(self, residual: Residual, context: ForwardContext) -> Residual:
        streams = self._scratch((rows := len(residual.values), self.width), FLOAT32)
        self._start((rows, self.count, 1), **_NO_PARAMETERS | {"branch": residual.values, "joined": streams})
        return Residual(streams)

    def join(self, residual: Residual, out: Array, weights: Array = None, dtype: str = "float32") -> Array:
        """Adds the branch to the streams, into `out` unless that is None. With `weights`, it gives the sums' norms."""
        streams, branch, injection, _ = residual
        normalized = None if weights is None else self._scratch(streams.shape, dtype)
        given = {"streams": streams, "branch": branch, "injection": injection, "joined": out, "weights": weights}
        given |= {"normalized": normalized, "is_float16": dtype == "float16", "epsilon": self._epsilon}
        given["injection_stride"] = 0 if branch is None else injection.strides[0] // injection.itemsize
        self._join((len(streams), self.count, 1), **_NO_PARAMETERS | given)
        return normalized

    def mix(self, normalized: Array, gates: Array, branch: Array) -> Array:
        """The gated mean. It also fills `branch` with zeros, unless that is None."""
        mixed = self._scratch((len(gates), self._size), normalized.dtype)
        given = {"normalized": normalized, "gates": gates, "mixed": mixed, "branch": branch}
        self._mix(
            (len(gates), ceil_div(self._size, BLOCK_VALUES), 1),
            **_NO_PARAMETERS | given | {"is_float16": normalized.dtype == FLOAT16},
        )
        return mixed


class Mixer:
    """Makes a branch's input. The gates come from the norms, through products of low rank with those `options`."""

    def __init__(self, loader: LayerLoader, streams: Streams, name: str, injects: bool = True, **options: Any) -> None:
        loader, rank = loader.without_int8(), loader.config.keys.count("hyper_connection.low_rank")
        weights = read_weights(loader, f"{name}_norm", streams.count)
        self.dtype, self.streams, self._weights = result_dtype(weights), streams, loader.weights.keep(weights)
        outputs = {f"{name}_down": rank} | ({f"{name}_inject": streams.count} if injects else {})
        self._down = MergedLinear(loader, self.dtype, outputs, f"{name}_down_inject", streams.width, **options)
        self._activation = ScaledSilu(loader, 1 / streams.count)
        self._up = Linear.load(loader, f"{name}_up", (streams.width, rank), "float32", out_dtype="float16", **options)

    def __call__(self, residual: Residual, branch: Array = None) -> tuple[Array, ...]:
        """Joins the last branch in place. Gives the next one's input, and with `injects` its weights' logits."""
        joined = None if residual.branch is None else residual.values
        normalized = self.streams.join(residual, joined, self._weights.array, self.dtype)
        low_rank, *injection = self._down(normalized)
        return self.streams.mix(normalized, self._up(self._activation(low_rank)), branch), *injection


class StreamBlock:
    def __init__(self, loader: LayerLoader, mixer: Mixer, branch: Branch) -> None:
        self._mixer, self.branch = mixer, branch
        self._scratch, self._size = loader.memory.scratch, loader.config.hidden_size

    def __call__(self, residual: Residual, context: ForwardContext) -> Residual:
        x, injection = self._mixer(residual, zeros := self._scratch((len(residual.values), self._size), FLOAT32))
        return Residual(residual.values, self.branch(Normalized.of(x), context, zeros), injection)

    def branch_input(self, residual: Residual) -> Normalized:
        return Normalized.of(self._mixer(residual)[0])


class StreamOutput:
    """The hidden states are the streams themselves, and are mixed only for the rows whose logits are wanted."""

    def __init__(self, loader: LayerLoader, streams: Streams, name: str) -> None:
        self._mixer = Mixer(loader, streams, name, injects=False, is_output_head=True)
        self.size, self.dtype, self.head_dtype = streams.width, "float32", self._mixer.dtype

    def write_hidden(self, residual: Residual, out: Array) -> None:
        self._mixer.streams.join(residual, out)

    def head_input(self, hidden: Array) -> Array:
        return self._mixer(Residual(hidden))[0]
