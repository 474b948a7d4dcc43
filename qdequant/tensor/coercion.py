"""From the arrays and buffers that callers pass to packed data."""

import enum
import functools
from typing import Any

import gguf
import numpy as np

from qdequant.device import Array, get_backend
from qdequant.device.interop import is_on_gpu, is_torch_tensor
from qdequant.device.torch_rules import untracked
from qdequant.errors import FormatError, warn_caller
from qdequant.formats import Format, PlainFormat, find_format
from qdequant.tensor.layout import as_shape, layout_of, layout_of_array
from qdequant.tensor.packed import BYTE, PackedData

_BYTE_DTYPES = ("uint8", "int8", "void", "bytes")
_VALUE_DTYPES = ("float16", "float32", "float64")


class _Items(enum.Enum):
    """What an array's dtype says about its items."""

    FIT = enum.auto()
    LOOK_UNPACKED = enum.auto()
    OF_ANOTHER_TYPE = enum.auto()


def needs_scope(data: Any) -> bool:
    """Whether `from_data` would give a GPU's stream work, and so must run in the driver's scope."""
    return not (_is_contiguous_cupy(data) or isinstance(data, np.ndarray)) and is_on_gpu(data)


def from_data(data: Any, qtype: object, shape: Any) -> PackedData:
    format = find_format(qtype)
    array = _contiguous_array(data)
    if array.dtype is not BYTE:
        dtype = data.dtype if is_torch_tensor(data) else array.dtype
        if (items := _judge_items(format, dtype, array.itemsize, shape is not None)) is not _Items.FIT:
            _object_to(items, format, dtype)
    if shape is None:
        return PackedData(array, layout_of_array(format, array.shape, array.itemsize))
    return PackedData(array, layout_of(format, as_shape(shape), array.nbytes))


def from_reader(tensor: gguf.ReaderTensor) -> PackedData:
    # The packed bytes have no byte order of their own, but the reader's view of the dimensions does.
    if tensor.shape.dtype.byteorder == ">":
        raise FormatError(f"tensor {tensor.name!r} comes from a big-endian file; only little-endian GGUF is supported")
    format = find_format(tensor.tensor_type)
    shape = tuple(reversed(tensor.shape.tolist()))
    data = _contiguous_array(tensor.data)
    if gguf.GGML_QUANT_SIZES[tensor.tensor_type][1] > format.block_bytes:  # gguf 0.19 maps too much of a Q8_1 tensor
        data = data.reshape(-1)[: format.bytes_of(tensor.n_elements)]
    return PackedData(data, layout_of(format, shape, data.nbytes))


@functools.lru_cache(maxsize=1024)
def _judge_items(format: Format, dtype: Any, itemsize: int, has_shape: bool) -> _Items:
    """Whether an array's items are meant as bytes. A shape that fits them says so, unless it also fits their values."""
    name = getattr(dtype, "name", None) or str(dtype).removeprefix("torch.")
    if not isinstance(format, PlainFormat):  # frameworks keep blocks in arrays of any dtype
        return _Items.LOOK_UNPACKED if name in _VALUE_DTYPES and not has_shape else _Items.FIT
    own, is_same_size = format.dtype_name, itemsize == format.block_bytes
    are_raw_words = name.startswith("uint") and (is_same_size or "float" in own)
    if name == own or name.startswith(_BYTE_DTYPES) or are_raw_words or (name, own) == ("int16", "bfloat16"):
        return _Items.FIT
    return _Items.FIT if has_shape and not is_same_size else _Items.OF_ANOTHER_TYPE


def _object_to(items: _Items, format: Format, dtype: object) -> None:
    advice = "If its bytes are the packed data, pass its view as uint8"
    if items is _Items.OF_ANOTHER_TYPE:
        assert isinstance(format, PlainFormat)
        raise TypeError(f"{format.name} data must be {format.dtype_name} or bytes, found {dtype}. {advice}")
    warn_caller(f"an array of {dtype} is read as packed {format.name} blocks, not as values. {advice}")


def _is_contiguous_cupy(data: Any) -> bool:
    return type(data).__module__ == "cupy" and data._c_contiguous


def _contiguous_array(data: Any) -> Array:
    if _is_contiguous_cupy(data):  # the common case, spared the look-ups below
        return data
    if isinstance(data, bytes | bytearray):
        return np.frombuffer(data, np.uint8)
    if not isinstance(data, np.ndarray):
        data = _exportable(untracked(data, "the packed data")) if is_torch_tensor(data) else data
        if is_on_gpu(data):
            backend = get_backend()
            return backend.memory.contiguous(backend.interop.adopt(data, "the packed data"))
        data = _host_array(data)
    if data.dtype.byteorder == ">":
        raise FormatError(f"packed data must be little-endian, found big-endian {data.dtype}")
    if data.dtype.hasobject or data.dtype.kind == "U":
        raise TypeError(f"packed data must be bytes or numbers, found dtype {data.dtype}")
    return np.asarray(data, order="C")


def _exportable(tensor: Any) -> Any:
    """The same bits, in a torch tensor that DLPack can carry to NumPy or CuPy: neither takes float8."""
    import torch

    if not tensor.is_floating_point():
        return tensor if tensor.is_cuda else tensor.resolve_neg()
    if tensor.is_cuda and tensor.itemsize > 1:
        return tensor
    return tensor.resolve_neg().view(getattr(torch, f"int{8 * tensor.itemsize}"))


def _host_array(data: Any) -> Array:
    if hasattr(data, "__dlpack__"):
        # DLPack has no way to hand NumPy the dtypes of ml_dtypes, which JAX uses.
        return np.asarray(data) if isinstance(getattr(data, "dtype", None), np.dtype) else np.from_dlpack(data)
    try:
        return np.asarray(memoryview(data))
    except TypeError:
        raise TypeError(f"packed data must be an array or bytes, found {type(data).__name__}") from None
