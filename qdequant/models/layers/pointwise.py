"""What is done to each value alone, and `linear` cannot do on its way out."""

import numpy as np

from qdequant.device import Array
from qdequant.dtypes import FLOAT16
from qdequant.models.layers.context import LayerLoader
from qdequant.models.layers.kernels import KernelFile
from qdequant.sizes import ceil_div, round_up
from qdequant.structs import Struct, pointer

# An array of shape (rows, heads, width), with strides in values.
STRIDED = Struct(
    "Strided",
    data=pointer("const void"),
    row_stride=np.uint32,
    head_stride=np.uint32,
    column_stride=np.uint32,
    is_float16=np.uint32,
)
_PARAMETERS = Struct(
    "PointwiseParameters",
    values=STRIDED,
    gates=STRIDED,
    out=pointer(),
    width=np.uint32,
    head_width=np.uint32,
    constant=np.float32,
)
_THREADS, _THREAD_VALUES = 256, 4
_FILE = KernelFile("pointwise.cu", {"THREADS": _THREADS, "THREAD_VALUES": _THREAD_VALUES}, (STRIDED, _PARAMETERS))


def strided(array: Array) -> tuple[Array, int, int, int, bool]:
    """The fields of `STRIDED`. A lone column stands for all."""
    strides, size = array.strides, array.itemsize
    return array, strides[0] // size, strides[-2] // size, array.shape[-1] > 1, array.dtype == FLOAT16


class _Pointwise:
    def __init__(self, loader: LayerLoader, kernel: str, constant: float = 0) -> None:
        self._kernel, self._constant = loader.kernels.kernel(_FILE, kernel, _THREADS), constant
        self._scratch = loader.memory.scratch

    def _apply(self, values: Array, gates: Array, out: Array) -> Array:
        width = out.size // len(out)
        grid = len(out), ceil_div(width, _THREADS * _THREAD_VALUES), 1
        arrays = {"values": strided(values), "gates": strided(gates), "out": out}
        self._kernel(grid, **arrays, width=width, head_width=values.shape[-1], constant=self._constant)
        return out


class Gate(_Pointwise):
    """Multiplies values by the activation of their gates."""

    def __init__(self, loader: LayerLoader, activation: str) -> None:
        super().__init__(loader, f"{activation}_gate")

    def __call__(self, values: Array, gates: Array) -> Array:
        """Both arrays have two or three axes, and a row may have one gate for all its values."""
        return self._apply(values, gates, self._scratch(values.shape, values.dtype))


class Scale(_Pointwise):
    def __init__(self, loader: LayerLoader, factor: float) -> None:
        super().__init__(loader, "scale", factor)

    def __call__(self, values: Array) -> None:
        self._apply(values, values, values)


class ScaledSilu(_Pointwise):
    def __init__(self, loader: LayerLoader, factor: float) -> None:
        super().__init__(loader, "scaled_silu", factor)

    def __call__(self, values: Array) -> Array:
        return self._apply(values, values, self._scratch(values.shape, values.dtype))


class SoftCap(_Pointwise):
    def __init__(self, loader: LayerLoader, cap: float) -> None:
        super().__init__(loader, "soft_cap", cap)

    def __call__(self, values: Array) -> None:
        self._apply(values, values, values)


class PadRows(_Pointwise):
    """Fills the rows of a contiguous array up with zeros, to a multiple of so many values."""

    def __init__(self, loader: LayerLoader, multiple: int) -> None:
        super().__init__(loader, "pad_rows")
        self._multiple = multiple

    def __call__(self, values: Array) -> Array:
        rows = values.reshape(-1, values.shape[-1])
        return self._apply(rows, rows, self._scratch((len(rows), round_up(rows.shape[1], self._multiple)), rows.dtype))
