"""Checks on the caller's numbers and arrays."""

from typing import Any

import numpy as np

from qdequant.device import Array, Backend
from qdequant.dtypes import float_name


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


def overlaps(backend: Backend, array: Array, out: Array) -> bool:
    """Whether the contiguous `out` has a byte between the first and the last of `array`, which may be strided."""
    first = last = backend.address(array) - backend.address(out)
    for size, stride in zip(array.shape, array.strides, strict=True):
        if stride < 0:
            first += (size - 1) * stride
        else:
            last += (size - 1) * stride
    return bool(array.size and out.size and first < out.nbytes and last + array.itemsize > 0)
