"""Which kernels a `dequantize` takes, and how they are launched. Needs no GPU."""

import math
from typing import NamedTuple

from qdequant.device import MAX_GRID_HEIGHT, Geometry
from qdequant.ops.dequantize import kernel
from qdequant.ptx import LANES
from qdequant.sizes import ceil_div
from qdequant.tensor.layout import Layout


class KernelSizes(NamedTuple):
    """The sizes that a kernel takes as parameters."""

    index_bytes: int
    slices: int
    rows: int
    columns: int
    row_bytes: int
    rows_per_slice: int


class DequantizeLaunch(NamedTuple):
    kernel: str
    geometry: Geometry
    sizes: KernelSizes
    first_byte: int = 0
    first_value: int = 0


def plan_dequantize(
    layout: Layout, out_type: str, misalignment: tuple[int, int], picks: tuple[int, int] | None
) -> tuple[DequantizeLaunch, ...]:
    """The launches. `misalignment` is the source's and the output's, and `picks` the indices' count and item size."""
    format, run, sizes = layout.format, kernel.vector_run(out_type), _sizes(layout, picks)
    if not sizes.rows * sizes.columns:
        return ()

    def vector(sizes: KernelSizes) -> DequantizeLaunch:
        return DequantizeLaunch(kernel.vector_kernel(out_type), _geometry(sizes, kernel.VECTOR_TILE), sizes)

    def general(sizes: KernelSizes) -> DequantizeLaunch:
        return DequantizeLaunch(kernel.GENERAL_KERNEL, _geometry(sizes, LANES * kernel.general_run(format)), sizes)

    source_skew, out_skew = misalignment
    if out_skew or source_skew % kernel.source_alignment(format, run) or sizes.rows_per_slice > 1:
        return (general(sizes),)
    if sizes.columns % run == 0:
        return (vector(sizes),)
    unit = max(run, format.block_values)
    body = sizes.columns // unit * unit
    if sizes.rows > 1 or picks or not body:
        return (general(sizes),)
    tail = general(sizes._replace(columns=sizes.columns - body))
    return vector(sizes._replace(columns=body)), tail._replace(first_byte=format.bytes_of(body), first_value=body)


def _sizes(layout: Layout, picks: tuple[int, int] | None) -> KernelSizes:
    """Cuts the work into rows that are as long as they can be: the whole tensor, one slice of it, or one padded row."""
    shape = layout.shape
    if picks is None:
        rows = math.prod(shape[:-1]) if layout.padded else 1
        return KernelSizes(0, rows, rows, math.prod(shape) // rows, layout.nbytes // rows, 1)
    count, index_bytes = picks
    rows_per_slice = math.prod(shape[1:-1]) if layout.padded else 1
    columns = math.prod(shape[1:]) // rows_per_slice
    row_bytes = layout.slice_bytes // rows_per_slice
    return KernelSizes(index_bytes, shape[0], count * rows_per_slice, columns, row_bytes, rows_per_slice)


def _geometry(sizes: KernelSizes, tile: int) -> Geometry:
    """A warp for each tile of each row. Short rows share a block."""
    tiles = ceil_div(sizes.columns, tile)
    width = min(tiles, kernel.WARPS)
    height = min(sizes.rows, kernel.WARPS // width)
    block_rows = ceil_div(sizes.rows, height)
    layers = ceil_div(block_rows, MAX_GRID_HEIGHT)
    return Geometry((ceil_div(tiles, width), ceil_div(block_rows, layers), layers), (LANES, width, height))
