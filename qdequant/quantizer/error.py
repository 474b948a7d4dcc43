"""How far a quantized tensor lies from its source, measured on the device."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qdequant.device import Array, Backend, Geometry
from qdequant.device.sources import instantiate, shared_module
from qdequant.ops.dequantize import dequantize
from qdequant.ptx import LANES
from qdequant.sizes import ceil_div
from qdequant.structs import Struct, pointer
from qdequant.tensor import Tensor

_THREADS, _MOST_BLOCKS = 256, 1024
_PARAMETERS = Struct(
    "Parameters",
    originals=pointer("const float"),
    results=pointer("const float"),
    weights=pointer("const float"),  # null for ones
    sums=pointer("float"),
    count=np.uint64,
    matrix_values=np.uint64,
    columns=np.uint64,
)
_SOURCE = instantiate("quantizer/error.cu", {"THREADS": _THREADS}, [_PARAMETERS])


@dataclass(frozen=True)
class SquaredError:
    """The sums of the squared errors and of the squared original values."""

    errors: float = 0.0
    originals: float = 0.0

    def __add__(self, other: "SquaredError") -> "SquaredError":
        return SquaredError(self.errors + other.errors, self.originals + other.originals)

    @property
    def relative_error(self) -> float:
        return math.sqrt(self.errors / self.originals) if self.originals else 0.0


def compare_later(
    backend: Backend, originals: Array, result: Tensor, weights: Array = None
) -> Callable[[], SquaredError]:
    """Queues the comparison of `result` with contiguous float32 `originals`. Returns a function that waits for it.

    `weights` has a float32 for each column of each matrix.
    """
    count = originals.size
    blocks = min(ceil_div(count, 4 * _THREADS), _MOST_BLOCKS)
    sums = backend.memory.allocate((blocks * _THREADS // LANES, 2), np.float32)
    parameters = {"originals": originals, "results": dequantize(result), "sums": sums, "count": count}
    parameters |= {"weights": weights, "matrix_values": math.prod(originals.shape[-2:]), "columns": originals.shape[-1]}
    kernel = shared_module(backend.driver, _SOURCE).entry("sum_squares", _PARAMETERS)
    kernel.launch(Geometry((blocks, 1, 1), (_THREADS, 1, 1)), parameters)
    on_host = backend.memory.download_later(sums)
    return lambda: SquaredError(*on_host().sum(axis=0, dtype=np.float64).tolist())
