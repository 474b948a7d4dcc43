"""RMS norm of the residual."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qdequant.device import Array
from qdequant.models.layers.context import LayerLoader
from qdequant.models.layers.kernels import KernelFile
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

    def __len__(self) -> int:
        return len(self.values)

    @functools.cached_property
    def rows(self) -> Array:
        return self._normalize()


class RMSNorm:
    def __init__(self, loader: LayerLoader, name: str) -> None:
        size, self._epsilon = loader.config.hidden_size, loader.config.epsilon
        weight = loader.weights.values(f"{loader.prefix}{name}.weight", (size,))
        self._weight, self._scratch = loader.weights.keep(weight), loader.memory.scratch
        self.dtype = "float16" if float(np.abs(weight).max()) * math.sqrt(size) < _LARGEST_FLOAT16 else "float32"
        """The result's: float16 only if the weights prove that it fits."""
        threads = min(round_up(size // _THREAD_VALUES, LANES), _MAX_THREADS)
        file = KernelFile("norm.cu", {"HIDDEN_SIZE": size, "THREADS": threads}, (_PARAMETERS,))
        self._kernel = loader.kernels.kernel(file, "rms_norm", threads)

    def deferred(self, residual: Residual) -> Normalized:
        weight = self._weight.array if residual.branch is None else None
        return Normalized(residual.values, weight, functools.partial(self, residual))

    def __call__(self, residual: Residual, out: Array = None) -> Array:
        """Adds the residual's branch to its values in place, and gives the norm of those."""
        values, branch, branch_weight = residual
        out = self._scratch(values.shape, self.dtype) if out is None else out
        arrays = {"residual": values, "branch": branch, "branch_weight": branch_weight, "weight": self._weight.array}
        self._kernel((len(values), 1, 1), **arrays, out=out, is_float16=self.dtype == "float16", epsilon=self._epsilon)
        return out
