"""`linear`: checks the arguments, and picks between the fused kernel and cuBLAS."""

import math
from typing import Any

import gguf
import numpy as np

from qdequant.device import AMPERE, Array, Backend, get_backend
from qdequant.dtypes import float_name
from qdequant.layout import Layout
from qdequant.ops.arguments import check_apart, device_indices
from qdequant.ops.linear import fused, slabs
from qdequant.tensor import Packed, Tensor, as_packed, data_of

# With more rows, dequantizing for cuBLAS is faster.
_MAX_FUSED_ROWS = 48
_MAX_FUSED_ROWS_OF_PLAIN_TYPES = 16
_MAX_SIZE = 2**31 - 2**16
"""Of rows, columns and a row's bytes: the kernel and cuBLAS count them in 32 bits."""


def linear(x: Any, weight: Any, *, experts: Any = None, out: Any = None, stream: object = None) -> Array:
    """`x @ weight.T`, with the weights still packed, accumulated in float32.

    Args:
        x: (..., k) on the device, in float32, float16 or bfloat16.
        weight: A `Tensor` or `gguf.ReaderTensor` of shape (n, k), or (E, n, k) with `experts`. One on the host is
            uploaded on each call.
        experts: Device integers that broadcast against `x.shape[:-1]` and pick each row's matrix. An id outside
            0 to E - 1 gives NaN.
        out: A C-contiguous device array to fill and return.
        stream: A CuPy or torch stream, or a handle. By default CuPy's current one.

    Returns:
        (..., n) in the dtype of `x`.
    """
    backend = get_backend()
    if not isinstance(weight, Tensor | gguf.ReaderTensor):
        raise TypeError(f"weight must be a Tensor or a gguf.ReaderTensor, found {type(weight).__name__}")
    with backend.scope(stream, x, data_of(weight), experts, out):
        packed, x = as_packed(weight), backend.as_array(x, "x")
        float_name(x.dtype, "x")
        ids = None if experts is None else device_indices(backend, experts, "experts")
        shape = _result_shape(x.shape, packed.layout, ids)
        if out is None:
            out = target = backend.scratch(shape, x.dtype)
        else:
            target = backend.as_output(out, shape, x.dtype)
            check_apart(backend, target, x=x if x.flags.c_contiguous else None, weight=packed.data, experts=ids)
        if target.size:
            _multiply(backend, x, packed.on_device(backend), ids, target)
    return out


def _result_shape(x_shape: tuple[int, ...], layout: Layout, ids: Array | None) -> tuple[int, ...]:
    shape = layout.shape
    if len(shape) != (2 if ids is None else 3) or x_shape[-1:] != shape[-1:]:
        wanted = "(n, k), or (E, n, k) with experts=" if ids is None else "(E, n, k) with experts="
        raise ValueError(f"x must be (..., k) and weight {wanted}; found x {x_shape} and weight {shape}")
    if shape[-1] % layout.format.block_values and not layout.padded and layout.nbytes:
        raise ValueError(
            f"a row must be whole {layout.format.name} blocks of {layout.format.block_values} values, "
            f"found weight {shape}"
        )
    leading = x_shape[:-1] if ids is None else _broadcast(x_shape, ids.shape)
    if max(math.prod(leading), *shape, layout.row_bytes) > _MAX_SIZE:
        raise ValueError(
            f"linear takes at most {_MAX_SIZE} rows or bytes in a row, found x {x_shape} and weight {shape}"
        )
    return (*leading, shape[-2])


def _broadcast(x_shape: tuple[int, ...], ids_shape: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(x_shape[:-1], ids_shape)
    except ValueError:
        raise ValueError(
            f"experts must broadcast against all but the last axis of x, found experts {ids_shape} and x {x_shape}"
        ) from None


def _multiply(backend: Backend, x: Array, weight: Packed, ids: Array | None, out: Array) -> None:
    if not weight.layout.nbytes:  # no columns, or no experts
        out[...] = 0
        if ids is not None:
            out += backend.xp.where((ids >= 0) & (ids < weight.layout.shape[0]), 0, np.nan).astype(out.dtype)[..., None]
        return
    gpu = backend.properties()
    limit = _MAX_FUSED_ROWS if weight.layout.format.block_values > 1 else _MAX_FUSED_ROWS_OF_PLAIN_TYPES
    has_few_rows = out.size <= limit * out.shape[-1]
    if ids is not None or backend.is_capturing():
        gpu.require_ampere("linear with experts or in a CUDA graph")
        fused.multiply(backend, x, weight, ids, out)
    elif has_few_rows and gpu.compute_capability >= AMPERE:
        fused.multiply(backend, x, weight, None, out)
    else:
        slabs.multiply(backend, x, weight, out)
