"""The forms that `x` and `importance` may take, and how `x` reaches the device: a slab at a time."""

import math
from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np

from qdequant.device import Array, Backend
from qdequant.device.interop import from_host_dlpack, is_torch_tensor
from qdequant.device.torch_rules import untracked
from qdequant.dtypes import FLOAT32, FLOAT_NAMES, float_name, float_type
from qdequant.formats import PlainFormat
from qdequant.ops.dequantize.launch import launch_dequantize
from qdequant.ptx import VECTOR_BYTES
from qdequant.tensor import Tensor, as_packed
from qdequant.tensor.layout import layout_of
from qdequant.tensor.packed import PackedData

SLAB_VALUES = 2**25
"""The most values in a slab, which bounds the scratch memory. It is a multiple of every block size."""


def as_values(backend: Backend, x: Any) -> Array | PackedData:
    """`x` as a float array on the host or the device, or as packed data if it is of another type."""
    if isinstance(x, Tensor | gguf.ReaderTensor):
        packed = as_packed(x)
        if isinstance(format := packed.layout.format, PlainFormat) and format.dtype_name in FLOAT_NAMES:
            return _view_as_floats(backend, packed, format.dtype_name)
        return packed
    array = _as_array(backend, x, "x", "a float array or a Tensor")
    float_name(array.dtype, "x")
    return array


def shape_of(values: Array | PackedData) -> tuple[int, ...]:
    shape: tuple[int, ...] = values.layout.shape if isinstance(values, PackedData) else values.shape
    return shape


def as_importance(backend: Backend, importance: Any, shape: tuple[int, ...]) -> Array:
    """`importance` as a contiguous device array of one of the three float types, checked against the values' shape."""
    if isinstance(importance, list | tuple):
        importance = np.asarray(importance)
    array = _as_array(backend, importance, "importance", "an array")
    allowed = [shape[-1:], (shape[0], shape[2])] if len(shape) == 3 else [shape[-1:]]
    if array.shape not in allowed:
        expected = " or ".join(map(str, allowed))
        raise ValueError(f"importance must have shape {expected} for x of shape {shape}, found {array.shape}")
    if array.dtype.name in FLOAT_NAMES and array.dtype.isnative:
        return _on_device(backend, array)
    if array.dtype.kind not in "fiub":
        raise TypeError(f"importance must be real numbers, found {array.dtype}")
    if isinstance(array, np.ndarray):
        with np.errstate(over="ignore"):  # the kernel reports what became infinite
            return _on_device(backend, array.astype(FLOAT32))
    floats = backend.memory.scratch(array.shape, FLOAT32)
    floats[...] = array
    return floats


def slabs_of(backend: Backend, values: Array | PackedData) -> Iterator[Array]:
    """Contiguous, aligned device arrays that hold the values in turn, and cut rows only at whole blocks."""
    if isinstance(values, PackedData):
        return (_dequantized(backend, piece) for piece in _packed_pieces(values))
    return (_on_device(backend, piece) for piece in _pieces(values))


def _as_array(backend: Backend, value: Any, name: str, expected: str) -> Array:
    if backend.interop.is_device_data(value):
        return backend.interop.adopt(value, name)
    if is_torch_tensor(value):
        return from_host_dlpack(untracked(value, name).resolve_neg())
    if isinstance(value, np.ndarray | np.generic) or isinstance(getattr(value, "dtype", None), np.dtype):
        return np.asarray(value)
    if hasattr(value, "__dlpack__"):
        return np.from_dlpack(value)
    raise TypeError(f"{name} must be {expected}, found {type(value).__name__}")


def _view_as_floats(backend: Backend, packed: PackedData, dtype_name: str) -> Array | PackedData:
    dtype, data = float_type(dtype_name), packed.flat_bytes()
    if not isinstance(data, np.ndarray) and backend.memory.address(data) % dtype.itemsize:
        return packed  # only `dequantize` reads from any address
    return data.view(dtype).reshape(packed.layout.shape)


def _on_device(backend: Backend, array: Array) -> Array:
    if isinstance(array, np.ndarray):
        return backend.memory.upload_to_scratch(array)
    return backend.memory.contiguous(array, VECTOR_BYTES)


def _pieces(array: Array) -> Iterator[Array]:
    """Cuts an array into views of up to `SLAB_VALUES`. Reshaping a strided one would copy all of it."""
    slice_values = math.prod(array.shape[1:])
    if slice_values > SLAB_VALUES:
        for index in range(len(array)):
            yield from _pieces(array[index])
        return
    step = SLAB_VALUES // slice_values
    for start in range(0, len(array), step):
        yield array[start : start + step]


def _packed_pieces(packed: PackedData) -> Iterator[PackedData]:
    layout = packed.layout
    width, _ = layout.unit
    count, step = math.prod(layout.shape) // width, max(SLAB_VALUES // width, 1)
    rows = PackedData(packed.data, layout_of(layout.format, (count, width), layout.nbytes))
    for start in range(0, count, step):
        yield rows.slices(start, (min(step, count - start),))


def _dequantized(backend: Backend, packed: PackedData) -> Array:
    floats = backend.memory.scratch(packed.layout.shape, FLOAT32)
    launch_dequantize(backend, packed.on_device(backend), floats)
    return floats
