"""The three floating-point types that kernels read and write."""

from typing import Any

import ml_dtypes
import numpy as np

FLOAT32 = np.dtype(np.float32)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT_TYPES: tuple[np.dtype[Any], ...] = (FLOAT32, FLOAT16, BFLOAT16)


def float_type(spec: object, name: str = "dtype") -> np.dtype[Any]:
    """The member of `FLOAT_TYPES` that a NumPy dtype, a torch dtype or a name stands for."""
    numpy_spec: Any = str(spec).removeprefix("torch.") if type(spec).__module__ == "torch" else spec
    try:
        dtype: np.dtype[Any] = np.dtype(numpy_spec)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be float32, float16 or bfloat16, found {spec!r}") from None
    if dtype not in FLOAT_TYPES:
        raise TypeError(f"{name} must be float32, float16 or bfloat16, found {dtype}")
    return dtype
