"""Checks that the shapes of `linear`'s arguments fit each other."""

import functools
import math
from typing import Any

import gguf
import numpy as np

from qdequant.arguments import contiguous_floats
from qdequant.device import MAX_GRID_HEIGHT, Array, Backend
from qdequant.tensor import Tensor, data_of
from qdequant.tensor.layout import Layout

Shape = tuple[int, ...]

_MAX_SIZE = 2**31 - 2**16
"""The limit on rows, columns and a row's bytes: the kernels and cuBLAS count them in 32 bits."""
_MAX_EXPERTS_PER_TOKEN = MAX_GRID_HEIGHT
"""The most picks of one token, which go in one grid."""
_WEIGHT_TYPES = Tensor, gguf.ReaderTensor


def data_of_weight(weight: Any, name: str) -> Any:
    if not isinstance(weight, _WEIGHT_TYPES):
        raise TypeError(f"{name} must be a Tensor or a gguf.ReaderTensor, found {type(weight).__name__}")
    return data_of(weight)


@functools.lru_cache(maxsize=4096)
def rows_shape(x_shape: Shape, layout: Layout, ids_shape: Shape | None) -> Shape:
    """All but the last axis of the result, before `expert_weights` sums over the picks."""
    shape = layout.shape
    if len(shape) != (2 if ids_shape is None else 3) or x_shape[-1:] != shape[-1:]:
        wanted = "(n, k), or (E, n, k) with experts=" if ids_shape is None else "(E, n, k) with experts="
        raise ValueError(f"x must be (..., k) and weight {wanted}; found x {x_shape} and weight {shape}")
    leading = x_shape[:-1] if ids_shape is None else _broadcast(x_shape, ids_shape)
    if max(math.prod(leading), *shape, layout.row_bytes) > _MAX_SIZE:
        raise ValueError(
            f"linear takes at most {_MAX_SIZE} rows or bytes in a row, found x {x_shape} and weight {shape}"
        )
    return leading


def _broadcast(x_shape: Shape, ids_shape: Shape) -> Shape:
    try:
        return np.broadcast_shapes(x_shape[:-1], ids_shape)
    except ValueError:
        raise ValueError(
            f"experts must broadcast against all but the last axis of x, found experts {ids_shape} and x {x_shape}"
        ) from None


def expert_weights_for(backend: Backend, expert_weights: object, ids: Array | None, rows: Shape) -> Array:
    if ids is None or not ids.ndim:
        found = "no experts" if ids is None else "experts of shape ()"
        raise ValueError(f"expert_weights needs experts with an axis of picks, found {found}")
    if (experts_per_token := rows[-1]) > _MAX_EXPERTS_PER_TOKEN:
        raise ValueError(f"expert_weights sums at most {_MAX_EXPERTS_PER_TOKEN} picks, found {experts_per_token}")
    return contiguous_floats(backend, expert_weights, "expert_weights", ids.shape, "the experts' shape {}")
