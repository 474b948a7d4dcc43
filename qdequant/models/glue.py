"""Launches the kernels that stand between a layer's products."""

from typing import NamedTuple

import numpy as np

from qdequant.device import Array, Backend
from qdequant.dtypes import FLOAT16, FLOAT32
from qdequant.models.kernels import ModelKernel, Source
from qdequant.models.settings import Settings
from qdequant.ptx import LANES
from qdequant.sizes import ceil_div, round_up
from qdequant.structs import Struct, pointer

_FLOATS = pointer("const float")

# An array of shape (rows, heads, width), with strides in values.
_STRIDED = Struct(
    "Strided",
    data=pointer("const void"),
    row_stride=np.uint32,
    head_stride=np.uint32,
    column_stride=np.uint32,
    is_float16=np.uint32,
)
_NORM = Struct(
    "NormParameters",
    stream=pointer("float"),
    branch=_FLOATS,  # null for none, like the rows
    branch_weight=_FLOATS,
    weight=_FLOATS,
    rows=pointer("const int"),
    out=pointer(),
    is_float16=np.uint32,
    epsilon=np.float32,
)
_HEADS = Struct(
    "HeadParameters",
    q=_STRIDED,
    k=_STRIDED,
    v=_STRIDED,
    q_norm=_FLOATS,  # null for none
    k_norm=_FLOATS,
    frequencies=pointer("const unsigned int"),
    positions=pointer("const int"),
    out=pointer("unsigned short"),
    heads=np.uint32,
    kv_heads=np.uint32,
    magnitude=np.float32,
    epsilon=np.float32,
)
_ROUTE = Struct("RouteParameters", logits=_FLOATS, ids=pointer("int"), weights=pointer("float"), row_stride=np.uint32)
_POINTWISE = Struct(
    "PointwiseParameters",
    values=_STRIDED,
    gates=_STRIDED,
    out=pointer(),
    width=np.uint32,
    head_width=np.uint32,
    constant=np.float32,
)

_NORM_THREADS, _QUAD = 256, 4
_HEAD_WARPS = 4
_POINTWISE_THREADS, _THREAD_VALUES = 256, 4
GATES = ("sigmoid", "silu", "clamped")
_POINTWISE_KERNELS = (*(f"{name}_gate" for name in GATES), "scale", "soft_cap")


class Branch(NamedTuple):
    """A result that is yet to be normalized and added to the stream."""

    values: Array
    norm: Array


class Rotation(NamedTuple):
    frequencies: Array
    magnitude: float
    positions: Array


class Glue:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self._scratch, self._settings = backend.memory.scratch, settings
        threads = min(round_up(settings.width // _QUAD, LANES), _NORM_THREADS)
        source = Source(backend, "norm.cu", {"WIDTH": settings.width, "THREADS": threads}, _NORM)
        self._norm = ModelKernel(source, "rms_norm", _NORM, threads)

        constants = {"HEAD_DIM": settings.head_dim, "TURNED": settings.rope.channels, "THREADS": _HEAD_WARPS * LANES}
        constants["BY_HALVES"] = settings.architecture.rope_by_halves
        source = Source(backend, "heads.cu", constants, _STRIDED, _HEADS)
        self._heads = ModelKernel(source, "prepare_heads", _HEADS, _HEAD_WARPS * LANES)

        source = Source(backend, "route.cu", {"EXPERTS": settings.experts, "PICKS": settings.picks}, _ROUTE)
        self._route = ModelKernel(source, "route", _ROUTE, LANES)

        constants = {"THREADS": _POINTWISE_THREADS, "THREAD_VALUES": _THREAD_VALUES}
        source = Source(backend, "pointwise.cu", constants, _STRIDED, _POINTWISE)
        self._pointwise = {
            name: ModelKernel(source, name, _POINTWISE, _POINTWISE_THREADS) for name in _POINTWISE_KERNELS
        }

    def normalize(self, stream: Array, branch: Branch | None, weight: Array, narrow: bool, rows: Array = None) -> Array:
        """The RMS norm of the stream with its branch, in float16 if `narrow`. Without `rows`, it keeps that sum."""
        count = len(stream if rows is None else rows)
        out = self._scratch((count, stream.shape[1]), FLOAT16 if narrow else FLOAT32)
        values, norm = branch or (None, None)
        arrays = {"stream": stream, "branch": values, "branch_weight": norm, "weight": weight, "rows": rows}
        self._norm((count, 1, 1), **arrays, out=out, is_float16=narrow, epsilon=self._settings.epsilon)
        return out

    def prepare_heads(self, q: Array, k: Array, v: Array, norms: tuple[Array, Array], rotation: Rotation) -> Array:
        """The heads of q, then k and then v, in one float16 array."""
        (rows, heads, head_dim), kv_heads = q.shape, k.shape[1]
        out = self._scratch((rows, heads + 2 * kv_heads, head_dim), FLOAT16)
        arrays = {"q": _strided(q), "k": _strided(k), "v": _strided(v), "q_norm": norms[0], "k_norm": norms[1]}
        numbers = {"heads": heads, "kv_heads": kv_heads, "epsilon": self._settings.epsilon}
        self._heads((rows, ceil_div(out.shape[1], _HEAD_WARPS), 1), **arrays, **rotation._asdict(), out=out, **numbers)
        return out

    def route(self, logits: Array) -> tuple[Array, Array]:
        """Each row's experts, and their weights."""
        ids, weights = (self._scratch((len(logits), self._settings.picks), dtype) for dtype in (np.int32, FLOAT32))
        row_stride = logits.strides[0] // logits.itemsize
        self._route((len(logits), 1, 1), logits=logits, ids=ids, weights=weights, row_stride=row_stride)
        return ids, weights

    def gate(self, activation: str, values: Array, gates: Array) -> Array:
        """Both have two or three axes, and a row may have one gate for all its values."""
        out = self._scratch(values.shape, values.dtype)
        self._apply(f"{activation}_gate", values, gates, out, 0)
        return out

    def scale(self, values: Array, factor: float) -> None:
        self._apply("scale", values, values, values, factor)

    def soft_cap(self, values: Array, cap: float) -> None:
        self._apply("soft_cap", values, values, values, cap)

    def _apply(self, kernel: str, values: Array, gates: Array, out: Array, constant: float) -> None:
        width = values.size // len(values)
        grid = len(values), ceil_div(width, _POINTWISE_THREADS * _THREAD_VALUES), 1
        arrays = {"values": _strided(values), "gates": _strided(gates), "out": out}
        self._pointwise[kernel](grid, **arrays, width=width, head_width=values.shape[-1], constant=constant)


def _strided(array: Array) -> tuple[Array, int, int, int, bool]:
    """The fields of `_STRIDED`. A lone column stands for all."""
    strides, size = array.strides, array.itemsize
    return array, strides[0] // size, strides[-2] // size, array.shape[-1] > 1, array.dtype == FLOAT16
