"""Checks and conversions of the arrays that both operations take."""

import numpy as np

from qdequant.device import Array, Backend


def check_apart(backend: Backend, out: Array, **inputs: Array | None) -> None:
    """Threads would read what others have already overwritten. All the arrays are contiguous."""
    start = backend.address(out)
    for name, array in inputs.items():
        if isinstance(array, backend.xp.ndarray) and -array.nbytes < backend.address(array) - start < out.nbytes:
            raise ValueError(f"out must not overlap {name}")


def device_indices(backend: Backend, value: object, name: str) -> Array:
    """Device integers of any type as the contiguous int32 or int64 that kernels read."""
    indices = backend.as_array(value, name)
    if indices.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, found {indices.dtype}")
    if indices.dtype in (np.int32, np.int64):
        return backend.contiguous(indices)
    widened = backend.scratch(indices.shape, np.int64)
    if indices.dtype == np.uint64:  # a huge index must stay out of range, not wrap to a negative one
        backend.xp.minimum(indices, np.uint64(np.iinfo(np.int64).max), out=widened.view(np.uint64))
    else:
        widened[...] = indices
    return widened
