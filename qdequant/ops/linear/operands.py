"""Brings `x` and the weights into the form that the kernels read."""

import math

import numpy as np

from qdequant.device import Array, Backend
from qdequant.formats import find_format
from qdequant.ops.dequantize.launch import launch_dequantize
from qdequant.ops.linear import experts
from qdequant.ops.linear.call import X_COLUMN_MULTIPLE
from qdequant.ptx import VECTOR_BYTES
from qdequant.sizes import round_up
from qdequant.tensor.layout import layout_of
from qdequant.tensor.packed import PackedData

_F32 = find_format("F32")


def ready_x(backend: Backend, x: Array) -> Array:
    if not (columns := x.shape[-1]) % X_COLUMN_MULTIPLE:
        return backend.memory.contiguous(x, VECTOR_BYTES)
    padded = backend.memory.scratch((*x.shape[:-1], round_up(columns, X_COLUMN_MULTIPLE)), x.dtype)
    padded[..., :columns], padded[..., columns:] = x, 0
    return padded


def ready_weight(backend: Backend, weight: PackedData, ids: Array | None, expert_weights: Array | None) -> PackedData:
    """The weight on the device, with rows of whole blocks."""
    layout = weight.layout
    if layout.is_flat:
        values = backend.memory.scratch(layout.shape, np.float32)
        launch_dequantize(backend, weight.on_device(backend), values)
        return _as_weight(values)
    # A graph's replays may pick other experts, so it needs them all.
    if ids is None or isinstance(weight.data, backend.xp.ndarray) or backend.driver.is_capturing():
        return weight.on_device(backend)
    return experts.upload_experts(
        backend, weight, experts.picked_experts(backend, ids, expert_weights, layout.shape[0])
    )


def fill_empty_product(backend: Backend, ids: Array | None, experts: int, out: Array) -> None:
    """Fills `out` with zeros, since its sums have no terms; but an id out of range still gives NaN."""
    out[...] = 0
    if ids is not None:
        is_missing = backend.memory.scratch(ids.shape, np.bool_)
        backend.xp.greater_equal(ids.view(f"u{ids.itemsize}"), experts, out=is_missing)
        backend.xp.copyto(out, np.nan, "unsafe", is_missing[..., None])


def zeros(backend: Backend, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
    array = backend.memory.scratch(shape, dtype)
    array.view(np.uint8).fill(0)
    return array


def zero_weight(backend: Backend, rows: tuple[int, ...]) -> PackedData:
    return _as_weight(zeros(backend, (*rows, X_COLUMN_MULTIPLE), np.dtype(np.float32)))


def _as_weight(values: Array) -> PackedData:
    return PackedData(values, layout_of(_F32, values.shape, _F32.bytes_of(math.prod(values.shape))))
