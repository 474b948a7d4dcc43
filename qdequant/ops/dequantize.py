"""`dequantize`: checks the arguments, picks the rows and launches a kernel."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from qdequant.device import Array, Backend, Kernel, get_backend
from qdequant.dtypes import FLOAT32, FLOAT_NAMES, float_name, float_type
from qdequant.layout import Layout
from qdequant.ops import dequantize_kernel as kernels
from qdequant.ops.arguments import check_apart
from qdequant.ops.rows import pick_rows
from qdequant.ptx import LANES, VECTOR_BYTES
from qdequant.sizes import ceil_div
from qdequant.tensor import Packed, as_packed, data_of

_MAX_GRID_Y = 65535


def dequantize(
    tensor: Any,
    qtype: object = None,
    *,
    dtype: object = None,
    shape: Any = None,
    rows: Any = None,
    out: Any = None,
    stream: object = None,
) -> Array:
    """The values of a ggml-quantized tensor on the GPU, with the same bits as the CPU reference.

    Args:
        tensor: A `Tensor`, a `gguf.ReaderTensor`, or packed bytes on the host or the device.
        qtype: The type of packed bytes: a `gguf.GGMLQuantizationType`, its id or its name.
        dtype: float32, float16 or bfloat16. By default that of `out`, or else float32.
        shape: The values' shape, where the tensor or the bytes do not give it.
        rows: A slice or integer array that picks along the first axis. A device index out of range gives NaN.
        out: A C-contiguous device array to fill and return.
        stream: A CuPy or torch stream, or a handle. By default CuPy's current one.
    """
    backend = get_backend()
    with backend.scope(stream, data_of(tensor), rows, out):
        packed = as_packed(tensor, qtype, shape)
        out_type = None if dtype is None else float_type(dtype)
        indices = None
        if rows is not None:
            packed, indices = pick_rows(backend, packed, rows)
        out_shape = packed.layout.shape if indices is None else indices.shape + packed.layout.shape[1:]
        if out is None:
            out = target = backend.scratch(out_shape, FLOAT32 if out_type is None else out_type)
        else:
            target = backend.as_output(out, out_shape, out_type)
            check_apart(backend, target, tensor=packed.data, rows=indices)
        if packed.layout.nbytes:
            launch(backend, packed.on_device(backend), target, indices)
        else:  # any index into nothing is out of range
            float_name(target.dtype, "out")
            target[...] = np.nan
    return out


def launch(
    backend: Backend, packed: Packed, out: Array, indices: Array | None = None, divisor: Array | None = None
) -> None:
    """Fills `out` from device data. `indices` is contiguous int32 or int64; `divisor` is a float32 power of two."""
    source, layout = packed
    misalignment = backend.address(source) % VECTOR_BYTES, backend.address(out) % VECTOR_BYTES
    picks = None if indices is None else (indices.size, indices.itemsize)
    index_argument = () if indices is None else (indices,)
    divisor_argument = () if divisor is None else (divisor,)
    for step in _plan(backend, backend.current_device(), layout, out.dtype, misalignment, picks, divisor is not None):
        if step.first_value:
            source, out = packed.flat_bytes()[step.first_byte :], out.reshape(-1)[step.first_value :]
        step.kernel(step.grid, step.block, (source, out, *index_argument, *step.numbers, *divisor_argument))


class _Step(NamedTuple):
    kernel: Kernel
    grid: tuple[int, ...]
    block: tuple[int, ...]
    numbers: tuple[object, ...]
    first_byte: int = 0
    first_value: int = 0


class _Extent(NamedTuple):
    """The kernels' view of the work, in the order of their parameters."""

    index_bytes: int
    slices: int
    rows: int
    columns: int
    row_bytes: int
    rows_per_slice: int

    def common(self) -> tuple[int, ...]:
        """The vector kernels lack the last: their rows are whole slices."""
        return self[:-1]


@functools.lru_cache(maxsize=4096)
def _plan(
    backend: Backend,
    device: int,
    layout: Layout,
    dtype: np.dtype[Any],
    misalignment: tuple[int, int],
    picks: tuple[int, int] | None,
    divides: bool,
) -> tuple[_Step, ...]:
    """The launches for one kind of call, remembered since planning takes longer than launching.

    `device` is only a key: each GPU has its own modules. `picks` is the indices' count and item size.
    """
    format, out_type = layout.format, float_name(dtype, "out")
    run = kernels.vector_run(out_type)
    extent = _extent(layout, picks)
    if not extent.rows * extent.columns:
        return ()
    module = backend.load_ptx(kernels.write_dividing_module(format) if divides else kernels.PTX[format.name])

    def step(name: str, tile: int, extent: _Extent, numbers: tuple[int, ...]) -> _Step:
        grid, block = _geometry(extent.rows, ceil_div(extent.columns, tile))
        null_indices = () if picks else (0,)
        return _Step(module.kernel(name), grid, block, backend.prepare(*null_indices, *numbers))

    def vector(extent: _Extent) -> _Step:
        return step(kernels.vector_kernel(out_type), kernels.VECTOR_TILE, extent, extent.common())

    def general(extent: _Extent) -> _Step:
        return step(
            kernels.GENERAL_KERNEL,
            LANES * kernels.general_run(format),
            extent,
            (*extent, FLOAT_NAMES.index(out_type)),
        )

    source_skew, out_skew = misalignment
    if out_skew or source_skew % kernels.source_alignment(format, run) or extent.rows_per_slice > 1:
        return (general(extent),)
    if extent.columns % run == 0:
        return (vector(extent),)
    unit = max(run, format.block_values)
    body = extent.columns // unit * unit
    if extent.rows > 1 or picks or not body:
        return (general(extent),)
    tail = general(extent._replace(columns=extent.columns - body))
    body_bytes = format.bytes_of(body)
    return vector(extent._replace(columns=body)), tail._replace(first_byte=body_bytes, first_value=body)


def _extent(layout: Layout, picks: tuple[int, int] | None) -> _Extent:
    """Rows are as long as they can be: the whole tensor, one slice of it, or one padded row."""
    shape = layout.shape
    if picks is None:
        rows = math.prod(shape[:-1]) if layout.padded else 1
        return _Extent(0, rows, rows, math.prod(shape) // rows, layout.nbytes // rows, 1)
    count, index_bytes = picks
    rows_per_slice = math.prod(shape[1:-1]) if layout.padded else 1
    columns = math.prod(shape[1:]) // rows_per_slice
    row_bytes = layout.slice_bytes // rows_per_slice
    return _Extent(index_bytes, shape[0], count * rows_per_slice, columns, row_bytes, rows_per_slice)


def _geometry(rows: int, tiles: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The grid and block. Short rows share a block."""
    width = min(tiles, kernels.WARPS)
    height = min(rows, kernels.WARPS // width)
    block_rows = ceil_div(rows, height)
    layers = ceil_div(block_rows, _MAX_GRID_Y)
    return (ceil_div(tiles, width), ceil_div(block_rows, layers), layers), (LANES, width, height)
