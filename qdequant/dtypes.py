"""The three floating-point types that kernels read and write."""

import functools
from typing import Any

import numpy as np

FLOAT32 = np.dtype(np.float32)
FLOAT16 = np.dtype(np.float16)
FLOAT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
FLOAT_NAMES = tuple(FLOAT_BYTES)
"""Kernels number the types in this order."""
FLOAT_QTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


@functools.cache
def bfloat16() -> np.dtype[Any]:
    """A function, since importing `ml_dtypes` can take most of a second."""
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


@functools.cache
def float_name(dtype: np.dtype[Any], name: str = "dtype") -> str:
    """The dtype's entry in `FLOAT_NAMES`. `name` is for the error message."""
    if dtype.name not in FLOAT_NAMES or not dtype.isnative:
        raise TypeError(f"{name} must be float32, float16 or bfloat16, found {dtype}")
    return dtype.name


def float_type(spec: Any) -> np.dtype[Any]:
    """The one of the three that a NumPy dtype, a torch dtype or a name stands for."""
    if type(spec).__module__ == "torch":
        spec = str(spec).removeprefix("torch.")
    if isinstance(spec, str) and spec == "bfloat16":
        return bfloat16()
    try:
        dtype: np.dtype[Any] = np.dtype(spec)
        float_name(dtype)
    except (TypeError, ValueError):  # the caller's own words are clearer: to NumPy, "f16" is float128
        raise TypeError(f"dtype must be float32, float16 or bfloat16, found {spec!r}") from None
    return dtype
