"""Which kernels a `dequantize` takes, and how they are launched. Needs no GPU."""

import math
from typing import NamedTuple

from qdequant.device import MAX_GRID_HEIGHT, Geometry
from qdequant.ops.dequantize import kernel
from qdequant.ptx import LANES
from qdequant.sizes import ceil_div
from qdequant.tensor.layout import Layout


class Extent(NamedTuple):
    """The kernels' view of the work."""

    index_bytes: int
    slices: int
    rows: int
    columns: int
    row_bytes: int
    rows_per_slice: int


class Step(NamedTuple):
    kernel: str
    geometry: Geometry
    extent: Extent
    first_byte: int = 0
    first_value: int = 0


def plan_dequantize(
    layout: Layout, out_type: str, misalignment: tuple[int, int], picks: tuple[int, int] | None
) -> tuple[Step, ...]:
    """`misalignment` is the source's and the output's, and `picks` is the indices' count and item size."""
    format, run, extent = layout.format, kernel.vector_run(out_type), _extent(layout, picks)
    if not extent.rows * extent.columns:
        return ()

    def vector(extent: Extent) -> Step:
        return Step(kernel.vector_kernel(out_type), _geometry(extent, kernel.VECTOR_TILE), extent)

    def general(extent: Extent) -> Step:
        return Step(kernel.GENERAL_KERNEL, _geometry(extent, LANES * kernel.general_run(format)), extent)

    source_skew, out_skew = misalignment
    if out_skew or source_skew % kernel.source_alignment(format, run) or extent.rows_per_slice > 1:
        return (general(extent),)
    if extent.columns % run == 0:
        return (vector(extent),)
    unit = max(run, format.block_values)
    body = extent.columns // unit * unit
    if extent.rows > 1 or picks or not body:
        return (general(extent),)
    tail = general(extent._replace(columns=extent.columns - body))
    return vector(extent._replace(columns=body)), tail._replace(first_byte=format.bytes_of(body), first_value=body)


def _extent(layout: Layout, picks: tuple[int, int] | None) -> Extent:
    """Rows are as long as they can be: the whole tensor, one slice of it, or one padded row."""
    shape = layout.shape
    if picks is None:
        rows = math.prod(shape[:-1]) if layout.padded else 1
        return Extent(0, rows, rows, math.prod(shape) // rows, layout.nbytes // rows, 1)
    count, index_bytes = picks
    rows_per_slice = math.prod(shape[1:-1]) if layout.padded else 1
    columns = math.prod(shape[1:]) // rows_per_slice
    row_bytes = layout.slice_bytes // rows_per_slice
    return Extent(index_bytes, shape[0], count * rows_per_slice, columns, row_bytes, rows_per_slice)


def _geometry(extent: Extent, tile: int) -> Geometry:
    """Short rows share a block."""
    tiles = ceil_div(extent.columns, tile)
    width = min(tiles, kernel.WARPS)
    height = min(extent.rows, kernel.WARPS // width)
    block_rows = ceil_div(extent.rows, height)
    layers = ceil_div(block_rows, MAX_GRID_HEIGHT)
    return Geometry((ceil_div(tiles, width), ceil_div(block_rows, layers), layers), (LANES, width, height))
