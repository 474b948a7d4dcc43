"""Importance from the weights alone, for a layer that no importance matrix covers.

In trained models, the columns that meet large activations have the heaviest tails. So each weighs as its kurtosis.
"""

import math

import numpy as np

from qdequant.device import Array, Backend, Geometry
from qdequant.device.sources import instantiate, shared_module
from qdequant.ptx import LANES
from qdequant.structs import Struct, pointer

_WARPS = 16
_PARAMETERS = Struct(
    "Parameters", values=pointer("const float"), out=pointer("float"), rows=np.uint32, columns=np.uint32
)
_SOURCE = instantiate("quantizer/kurtosis.cu", {"WARPS": _WARPS}, [_PARAMETERS])


def guess_importance(backend: Backend, weights: Array) -> Array:
    """The kurtosis of each column of each matrix in a contiguous float32 stack, whose rows are whole blocks."""
    *stack, rows, columns = weights.shape
    out = backend.memory.allocate((*stack, columns), np.float32)
    geometry = Geometry((math.prod(out.shape) // LANES, 1, 1), (_WARPS * LANES, 1, 1))
    kernel = shared_module(backend.driver, _SOURCE).entry("kurtosis", _PARAMETERS)
    kernel.launch(geometry, {"values": weights, "out": out, "rows": rows, "columns": columns})
    return out
