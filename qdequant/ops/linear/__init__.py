"""`linear`: checks the arguments, and hands them to the product that the plan chooses."""

import functools
import math
from collections.abc import Callable
from typing import Any

import gguf
import numpy as np

from qdequant.arguments import check_apart, index_array, output_array
from qdequant.device import Array, Backend, get_backend
from qdequant.dtypes import float_name
from qdequant.ptx import VECTOR_BYTES
from qdequant.tensor import Tensor, as_packed, data_of
from qdequant.tensor.layout import Layout
from qdequant.tensor.packed import PackedData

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
    with backend.driver.scope(stream, x, data_of(weight), experts, out):
        packed, x = as_packed(weight), backend.interop.adopt(x, "x")
        dtype = float_name(x.dtype, "x")
        ids = None if experts is None else index_array(backend, experts, "experts")
        shape = _result_shape(x.shape, packed.layout, ids)
        if out is None:
            out = target = backend.memory.allocate(shape, x.dtype)
        else:
            target = output_array(backend, out, shape, x.dtype)
            if backend.memory.is_contiguous(x):  # any other is copied first
                check_apart(backend, target, x, "x")
            check_apart(backend, target, packed.data, "weight")
            if ids is not None:
                check_apart(backend, target, ids, "experts")
        if target.size and packed.layout.nbytes:
            _multiply(backend, dtype, x, packed.on_device(backend), ids, target)
        elif target.size:
            _fill_empty_product(backend, ids, packed.layout.shape[0], target)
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


def _multiply(backend: Backend, dtype: str, x: Array, weight: PackedData, ids: Array | None, out: Array) -> None:
    driver, skew = backend.driver, backend.memory.address(weight.data) % VECTOR_BYTES
    rows = out.size // weight.layout.shape[-2]
    product = _product(backend, driver.current_device(), weight.layout, skew, dtype, rows, driver.is_capturing())
    product(x, weight, ids, out)


@functools.lru_cache(maxsize=4096)
def _product(
    backend: Backend, device: int, layout: Layout, skew: int, dtype: str, rows: int, in_graph: bool
) -> Callable[[Array, PackedData, Any, Array], None]:
    """Remembered, since planning takes longer than launching. `device` is only a key: each GPU has its own modules."""
    # Imported on first use, so that a program that only dequantizes starts sooner.
    from qdequant.ops.linear.fused import FusedProduct
    from qdequant.ops.linear.plan import FusedPlan, Problem, plan_linear
    from qdequant.ops.linear.slabs import SlabProduct

    problem = Problem(layout, skew, dtype, rows, in_graph)
    chosen = plan_linear(problem, backend.driver.properties())
    if isinstance(chosen, FusedPlan):
        return FusedProduct(backend, problem, chosen)
    return SlabProduct(backend, problem, chosen)


def _fill_empty_product(backend: Backend, ids: Array | None, experts: int, out: Array) -> None:
    """With no columns or no experts, each sum has no terms; but an id out of range still gives NaN."""
    out[...] = 0
    if ids is not None:
        is_missing = backend.memory.scratch(ids.shape, np.bool_)
        backend.xp.greater_equal(ids.view(f"u{ids.itemsize}"), experts, out=is_missing)
        backend.xp.copyto(out, np.nan, "unsafe", is_missing[..., None])
