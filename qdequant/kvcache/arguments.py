"""Checks on the caller's numbers and arrays."""

import functools
from typing import Any

import numpy as np

from qdequant.device import Array, Backend
from qdequant.dtypes import FLOAT_NAMES, float_name
from qdequant.ptx import VECTOR_BYTES


def integer(
    value: Any, name: str, low: int | None = None, high: int | None = None, error: type[Exception] = ValueError
) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise TypeError(f"{name} must be an integer, found {value!r}")
    found = int(value)
    if (low is not None and found < low) or (high is not None and found > high):
        expected = f"at least {low}" if high is None else f"from {low} to {high}"
        raise error(f"{name} must be {expected}, found {found}")
    return found


def flag(value: object, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, found {value!r}")
    return bool(value)


def real(value: Any, name: str, low: float, high: float) -> np.float32:
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating):
        raise TypeError(f"{name} must be a number, found {value!r}")
    exact = value.item() if isinstance(value, np.generic) else value  # float16 would round the bounds to 0 and Inf
    if not low <= exact <= high:
        raise ValueError(f"{name} must be from {low:g} to {high:g}, found {value}")
    return np.float32(value)


def float_array(backend: Backend, value: object, name: str) -> Array:
    array = backend.as_array(value, name)
    float_name(array.dtype, name)
    return array


@functools.cache
def type_code(dtype: np.dtype[Any]) -> np.int32:
    """The kernels' `FloatType`."""
    return np.int32(FLOAT_NAMES.index(float_name(dtype)))


def row_arguments(backend: Backend, rows: Array) -> tuple[Any, ...]:
    """The fields of the kernels' `Rows`. A slice of a fused projection is read in place."""
    row_stride, head_stride, value_stride = rows.strides
    if value_stride != rows.itemsize or (backend.address(rows) | row_stride | head_stride) % VECTOR_BYTES:
        rows = backend.contiguous(rows, VECTOR_BYTES)
        row_stride, head_stride, _ = rows.strides
    return rows, type_code(rows.dtype), row_stride // rows.itemsize, head_stride // rows.itemsize
