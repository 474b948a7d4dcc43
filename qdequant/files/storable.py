"""The type and shape under which a caller's tensor or array goes into a file."""

import math
from typing import Any

import gguf
import numpy as np

from qdequant.device.host_bytes import Bytes
from qdequant.device.interop import is_torch_tensor
from qdequant.formats import FORMATS, Format, PlainFormat, reference
from qdequant.tensor import Tensor, as_packed

_PLAIN_FORMATS = {format.dtype_name: format for format in FORMATS if isinstance(format, PlainFormat)}
_FLAT_ROW = 256
"""The row length under which ComfyUI lists a tensor whose own rows are not whole blocks."""


def describe(name: str, value: Any) -> tuple[Format, tuple[int, ...]]:
    """A tensor's or an array's type and shape, found without a copy. Raises for what GGUF cannot hold."""
    if isinstance(value := _unwrapped(value), Tensor | gguf.ReaderTensor):
        layout = as_packed(value).layout
        if layout.padded:
            raise ValueError(
                f"tensor {name!r} must have rows of whole {layout.format.name} blocks of "
                f"{layout.format.block_values} values, or be flat, found padded rows in the shape {layout.shape}"
            )
        return layout.format, layout.shape
    if not (hasattr(value, "dtype") and hasattr(value, "shape")):
        raise TypeError(f"tensor {name!r} must be a Tensor or an array, found {type(value).__name__}")
    dtype = getattr(value.dtype, "name", None) or str(value.dtype).removeprefix("torch.")
    if dtype not in _PLAIN_FORMATS:
        advice = "; give packed bytes as Tensor(data, qtype)" if dtype == "uint8" else ""
        raise TypeError(f"tensor {name!r} must be one of {', '.join(_PLAIN_FORMATS)}, found {dtype}{advice}")
    return _PLAIN_FORMATS[dtype], tuple(value.shape)


def is_array(value: Any) -> bool:
    """Whether a value has only a dtype, and no ggml type."""
    return not isinstance(_unwrapped(value), Tensor | gguf.ReaderTensor)


def as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value := _unwrapped(value), Tensor):
        return value
    format, shape = describe(name, value)
    if isinstance(value, gguf.ReaderTensor):
        value = as_packed(value).flat_bytes()
    elif isinstance(value, np.ndarray | np.generic):
        value = np.asarray(value, value.dtype if value.dtype.isnative else value.dtype.newbyteorder("<"))
    return Tensor(value, format.qtype, shape)


def _unwrapped(value: Any) -> Any:
    """A `qdequant.torch.Packed` is stored packed, and a parameter as its values."""
    if not is_torch_tensor(value):
        return value
    return Tensor(value.packed_bytes, value.qtype, value.shape) if hasattr(value, "packed_bytes") else value.detach()


def converted(name: str, data: Bytes, source: Format, target: Format) -> Bytes:
    """Whole blocks of `source` as the bytes of `target`, which is F32 or F16."""
    values = data.view(np.float64) if source.name == "F64" else reference.dequantize(data, source)
    try:
        with np.errstate(over="raise"):
            return values.astype(f"<f{target.block_bytes}").view(np.uint8)
    except FloatingPointError:
        found = np.abs(values[np.isfinite(values)]).max()
        raise ValueError(f"tensor {name!r} must fit {target.name}, the type that it runs in, found {found:g}") from None


def listed_shape(format: Format, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that a header lists for a tensor: its own, unless its rows are not whole blocks."""
    if math.prod(shape[-1:]) % format.block_values == 0:
        return shape
    values = math.prod(shape)
    row = format.block_values if values % _FLAT_ROW else _FLAT_ROW
    return values // row, row
