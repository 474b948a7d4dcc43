"""RMS norms of hidden states."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qdequant.device import Array
from qdequant.device.driver import Dimensions
from qdequant.dtypes import FLOAT16, FLOAT32
from qdequant.models.checkpoint.weights import Floats, Resident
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
    weights=_FLOATS,
    out=pointer(),
    row_stride=np.uint32,  # of the residual, which must be contiguous to take a branch
    is_float16=np.uint32,
    epsilon=np.float32,
    scale=np.float32,
)
_INPUT = Struct("NormInput", values=pointer("const void"), weight=_FLOATS, is_float16=np.uint32)
_PAIR_PARAMETERS = Struct(
    "PairParameters", left=_INPUT, right=_INPUT, out=pointer(), is_float16=np.uint32, epsilon=np.float32
)
_MAX_THREADS, _THREAD_VALUES = 256, 4
BLOCK_VALUES = _MAX_THREADS * _THREAD_VALUES
"""The most values that a block of a `row_kernel` takes with one quad to each thread."""
_LARGEST_FLOAT16 = float(np.finfo(np.float16).max)


class Residual(NamedTuple):
    """The residual stream, in float32. The last branch may be left for the next norm to weigh and add."""

    values: Array
    branch: Array = None
    branch_weight: Array = None
    scale: float = 1
    """The factor on their sum."""


class Normalized:
    """The norm of the residual, which is left to the products that read it where they can take it on their way.

    So it must be read before anything is added to the residual.
    """

    def __init__(self, values: Array, weight: Array, normalize: Callable[[], Array]) -> None:
        """`weight` is None if no product may take the norm."""
        self.values, self.weight, self._normalize = values, weight, normalize
        self.rounded: RoundedRows = {}

    @classmethod
    def of(cls, rows: Array) -> "Normalized":
        """Rows that are normalized already."""
        return cls(rows, None, lambda: rows)

    def __len__(self) -> int:
        return len(self.values)

    @functools.cached_property
    def rows(self) -> Array:
        return self._normalize()


def rows_of(x: Array | Normalized) -> Array:
    return x.rows if isinstance(x, Normalized) else x


class Norms:
    """The RMS norms of the same rows with each of some `weights`, in one launch. With none, it only adds a branch."""

    def __init__(self, loader: LayerLoader, weights: Floats, epsilon: float | None = None) -> None:
        self._count, size = weights.shape
        self._weights = loader.weights.keep(weights) if self._count else Resident()
        self._epsilon, self._scratch = loader.config.epsilon if epsilon is None else epsilon, loader.memory.scratch
        self.dtype = result_dtype(weights)
        self._kernel = row_kernel(
            loader, KernelFile("norm.cu", {"NORMS": self._count}, (_PARAMETERS,)), "rms_norm", size
        )

    def all_of(self, residual: Residual) -> Array:
        """Adds the residual's branch to its values in place, and gives (weights, rows, size)."""
        self._write(residual, out := self._scratch((self._count, *residual.values.shape), self.dtype))
        return out

    def _write(self, residual: Residual, out: Array) -> None:
        values, branch, branch_weight, scale = residual
        arrays = {"residual": values, "branch": branch, "branch_weight": branch_weight, "weights": self._weights.array}
        numbers = {"row_stride": values.strides[0] // values.itemsize, "epsilon": self._epsilon, "scale": scale}
        self._kernel((len(values), 1, 1), **arrays, **numbers, out=out, is_float16=out.dtype == FLOAT16)


class RMSNorm(Norms):
    def __init__(self, loader: LayerLoader, name: str, size: int = 0, epsilon: float | None = None) -> None:
        super().__init__(loader, read_weight(loader, name, size)[None], epsilon)

    def deferred(self, residual: Residual) -> Normalized:
        weight = self._weights.array if residual.branch is None else None
        return Normalized(residual.values, weight, functools.partial(self, residual))

    def __call__(self, residual: Residual, out: Array = None) -> Array:
        """Adds the residual's branch to its values in place, and gives the norm of those."""
        out = self._scratch(residual.values.shape, self.dtype) if out is None else out
        self._write(residual, out)
        return out


class _PairOfNorms:
    """The RMS norms of two arrays, in one launch. Each is contiguous, and float16 or float32."""

    def __init__(self, loader: LayerLoader, kernel: str, left: Floats, right: Floats) -> None:
        self._weights, self._epsilon = [loader.weights.keep(weight) for weight in (left, right)], loader.config.epsilon
        self._scratch, self._size = loader.memory.scratch, loader.config.hidden_size
        self._kernel = row_kernel(loader, KernelFile("pair_of_norms.cu", {}, (_INPUT, _PAIR_PARAMETERS)), kernel)

    def _write(self, grid: Dimensions, left: Array, right: Array, out: Array) -> Array:
        inputs = {
            side: (values, weight.array, values.dtype == FLOAT16)
            for side, values, weight in zip(("left", "right"), (left, right), self._weights, strict=True)
        }
        self._kernel(grid, **inputs, out=out, is_float16=out.dtype == FLOAT16, epsilon=self._epsilon)
        return out


class JoinedNorms(_PairOfNorms):
    """The two norms side by side. If the right rows hold several `streams`, each gets the left row beside it."""

    def __init__(self, loader: LayerLoader, left_name: str, right_name: str, streams: int = 1) -> None:
        left, right = read_weight(loader, left_name), read_weights(loader, right_name, streams)
        super().__init__(loader, "joined_norms", left, right)
        self.dtype, self._streams = result_dtype(np.vstack([left, right])), streams

    def __call__(self, left: Array, right: Array) -> Array:
        out = self._scratch((len(left), self._streams * 2 * self._size), self.dtype)
        return self._write((len(left), self._streams, 2), left, right, out)


class SummedNorms(_PairOfNorms):
    def __init__(self, loader: LayerLoader, left_name: str, right_name: str) -> None:
        super().__init__(loader, "summed_norms", read_weight(loader, left_name), read_weight(loader, right_name))

    def __call__(self, left: Array, right: Array) -> Array:
        return self._write((len(left), 1, 1), left, right, self._scratch(left.shape, FLOAT32))


def read_weight(loader: LayerLoader, name: str, size: int = 0) -> Floats:
    """`size` is by default the model's hidden size."""
    return loader.weights.values(f"{loader.prefix}{name}.weight", (size or loader.config.hidden_size,))


def read_weights(loader: LayerLoader, name: str, streams: int) -> Floats:
    """One weight for each residual stream, as (streams, hidden size)."""
    return read_weight(loader, name, streams * loader.config.hidden_size).reshape(streams, -1)


def result_dtype(weight: Floats) -> str:
    """Float16 only if the weight proves that every norm fits."""
    largest = float(np.abs(weight).max(initial=0)) * math.sqrt(weight.shape[-1])
    return "float16" if largest < _LARGEST_FLOAT16 else "float32"


def row_kernel(loader: LayerLoader, file: KernelFile, name: str, size: int = 0) -> ModelKernel:
    """A kernel on row.cuh, whose blocks each hold a row."""
    size = size or loader.config.hidden_size
    threads = min(round_up(size // _THREAD_VALUES, LANES), _MAX_THREADS)
    constants = {**file.constants, "HIDDEN_SIZE": size, "THREADS": threads}
    return loader.kernels.kernel(file._replace(constants=constants), name, threads)
