"""RMS norms of hidden states."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qdequant.device import Array
from qdequant.dtypes import FLOAT16
from qdequant.models.checkpoint.weights import Floats
from qdequant.models.layers.context import LayerLoader
from qdequant.models.layers.kernels import KernelFile, ModelKernel
from qdequant.ops.linear.product import RoundedRows
from qdequant.ptx import LANES
from qdequant.sizes import round_up
from qdequant.structs import Struct, pointer

_FLOATS = pointer("const float")
_PARAMETERS = Struct(
    "NormParameters",
    residual=pointer("float"),
    branch=_FLOATS,  # null for none
    branch_weight=_FLOATS,
    weight=_FLOATS,
    out=pointer(),
    is_float16=np.uint32,
    epsilon=np.float32,
)
_INPUT = Struct("NormInput", values=pointer("const void"), weight=_FLOATS, is_float16=np.uint32)
_JOINED_PARAMETERS = Struct(
    "JoinedNormsParameters", left=_INPUT, right=_INPUT, out=pointer(), is_float16=np.uint32, epsilon=np.float32
)
_MAX_THREADS, _THREAD_VALUES = 256, 4
_LARGEST_FLOAT16 = float(np.finfo(np.float16).max)


class Residual(NamedTuple):
    """The residual stream, in float32. The last branch may be left for the next norm to normalize and add."""

    values: Array
    branch: Array = None
    branch_weight: Array = None


class Normalized:
    """The norm of the residual, which is left to the products that read it where they can take it on their way.

    So it must be read before anything is added to the residual.
    """

    def __init__(self, values: Array, weight: Array, normalize: Callable[[], Array]) -> None:
        """`weight` is None if no product may take the norm."""
        self.values, self.weight, self._normalize = values, weight, normalize
        self.rounded: RoundedRows = {}

    def __len__(self) -> int:
        return len(self.values)

    @functools.cached_property
    def rows(self) -> Array:
        return self._normalize()


class RMSNorm:
    def __init__(self, loader: LayerLoader, name: str) -> None:
        weight, self._epsilon = _read_weight(loader, name), loader.config.epsilon
        self._weight, self._scratch = loader.weights.keep(weight), loader.memory.scratch
        self.dtype = _result_dtype(weight)
        self._kernel = _row_kernel(loader, "norm.cu", "rms_norm", _PARAMETERS)

    def deferred(self, residual: Residual) -> Normalized:
        weight = self._weight.array if residual.branch is None else None
        return Normalized(residual.values, weight, functools.partial(self, residual))

    def __call__(self, residual: Residual, out: Array = None) -> Array:
        """Adds the residual's branch to its values in place, and gives the norm of those."""
        values, branch, branch_weight = residual
        out = self._scratch(values.shape, self.dtype) if out is None else out
        arrays = {"residual": values, "branch": branch, "branch_weight": branch_weight, "weight": self._weight.array}
        self._kernel((len(values), 1, 1), **arrays, out=out, is_float16=out.dtype == FLOAT16, epsilon=self._epsilon)
        return out


class JoinedNorms:
    """The RMS norms of two arrays, concatenated row by row, in one launch."""

    def __init__(self, loader: LayerLoader, left_name: str, right_name: str) -> None:
        weights, self._epsilon = [_read_weight(loader, name) for name in (left_name, right_name)], loader.config.epsilon
        self._weights, self._scratch = [loader.weights.keep(weight) for weight in weights], loader.memory.scratch
        self.dtype = _result_dtype(np.stack(weights))
        self._kernel = _row_kernel(loader, "joined_norms.cu", "joined_norms", _INPUT, _JOINED_PARAMETERS)

    def __call__(self, left: Array, right: Array) -> Array:
        """Each array is contiguous, and float16 or float32."""
        rows, size = left.shape
        out = self._scratch((rows, 2 * size), self.dtype)
        inputs = {
            side: (values, weight.array, values.dtype == FLOAT16)
            for side, values, weight in zip(("left", "right"), (left, right), self._weights, strict=True)
        }
        self._kernel((rows, 2, 1), **inputs, out=out, is_float16=out.dtype == FLOAT16, epsilon=self._epsilon)
        return out


def _read_weight(loader: LayerLoader, name: str) -> Floats:
    return loader.weights.values(f"{loader.prefix}{name}.weight", (loader.config.hidden_size,))


def _result_dtype(weight: Floats) -> str:
    """Float16 only if the weight proves that every norm fits."""
    return "float16" if float(np.abs(weight).max()) * math.sqrt(weight.shape[-1]) < _LARGEST_FLOAT16 else "float32"


def _row_kernel(loader: LayerLoader, file: str, name: str, *structs: Struct) -> ModelKernel:
    size = loader.config.hidden_size
    threads = min(round_up(size // _THREAD_VALUES, LANES), _MAX_THREADS)
    return loader.kernels.kernel(KernelFile(file, {"HIDDEN_SIZE": size, "THREADS": threads}, structs), name, threads)
