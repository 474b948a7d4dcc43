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


def real(value: Any, name: str, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating):
        raise TypeError(f"{name} must be a number, found {value!r}")
    exact = value.item() if isinstance(value, np.generic) else value  # float16 would round the bounds to 0 and Inf
    if not low <= exact <= high:
        raise ValueError(f"{name} must be from {low:g} to {high:g}, found {value}")
    return float(exact)


def float_array(backend: Backend, value: object, name: str) -> Array:
    array = backend.interop.adopt(value, name)
    float_name(array.dtype, name)
    return array


def shaped_floats(
    backend: Backend, value: object, name: str, shape: tuple[int, ...], wanted: str = "shape {}"
) -> Array:
    """`wanted` words the shape for the error."""
    array = float_array(backend, value, name)
    if array.shape != shape:
        raise ValueError(f"{name} must have {wanted.format(shape)}, found {array.shape}")
    return array


def contiguous_floats(
    backend: Backend, value: object, name: str, shape: tuple[int, ...], wanted: str = "shape {}"
) -> Array:
    array = shaped_floats(backend, value, name, shape, wanted)
    return backend.memory.contiguous(array, array.itemsize)


def index_array(backend: Backend, value: object, name: str) -> Array:
    """Device integers of any type as the contiguous int32 or int64 that kernels read."""
    indices = backend.interop.adopt(value, name)
    if indices.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, found {indices.dtype}")
    if indices.dtype in (np.int32, np.int64):
        return backend.memory.contiguous(indices)
    widened = backend.memory.scratch(indices.shape, np.int64)
    if indices.dtype == np.uint64:  # a huge index must stay out of range, not wrap to a negative one
        backend.xp.minimum(indices, np.uint64(np.iinfo(np.int64).max), out=widened.view(np.uint64))
    else:
        widened[...] = indices
    return widened


def output_array(backend: Backend, out: object, shape: tuple[int, ...], dtype: np.dtype[Any] | None) -> Array:
    """The caller's `out=` as an array that a kernel may fill. A `dtype` of None accepts any."""
    array = backend.interop.adopt(out, "out", writable=True)
    if array.shape != shape:
        raise ValueError(f"out must have shape {shape}, found {array.shape}")
    if dtype is not None and array.dtype != dtype:
        raise TypeError(f"out must have dtype {dtype}, found {array.dtype}")
    if not backend.memory.is_contiguous(array):
        raise ValueError(f"out must be C-contiguous, found strides {array.strides} for shape {shape}")
    if (address := backend.memory.address(array)) % array.itemsize:
        raise ValueError(f"out must be aligned to {array.itemsize} bytes, found address {address:#x}")
    return array


def check_apart(backend: Backend, out: Array, array: Array, name: str) -> None:
    """Threads would read what others have already overwritten. Both arrays are contiguous."""
    address = backend.memory.address
    if isinstance(array, backend.xp.ndarray) and -array.nbytes < address(array) - address(out) < out.nbytes:
        raise ValueError(f"out must not overlap {name}")


def overlaps(backend: Backend, array: Array, out: Array) -> bool:
    """Whether the contiguous `out` has a byte between the first and the last of `array`, which may be strided."""
    first = last = backend.memory.address(array) - backend.memory.address(out)
    for size, stride in zip(array.shape, array.strides, strict=True):
        if stride < 0:
            first += (size - 1) * stride
        else:
            last += (size - 1) * stride
    return bool(array.size and out.size and first < out.nbytes and last + array.itemsize > 0)


def check_choice(value: object, name: str, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, found {value!r:.80}")
