"""Which way a `linear` goes, from its shapes and the GPU alone."""

import math
from typing import NamedTuple

from qdequant.device import AMPERE, Geometry, Properties
from qdequant.dtypes import FLOAT_BYTES, FLOAT_QTYPES
from qdequant.formats import BlockFormat
from qdequant.ops.linear.tiling import GROUP_ROWS, TILE_ROWS, Tiling, blocks_per_group, choose_tiling
from qdequant.ptx import VECTOR_BYTES
from qdequant.sizes import ceil_div, round_up
from qdequant.tensor.layout import Layout

# With more rows, dequantizing for cuBLAS is faster.
_MAX_FUSED_ROWS = 48
_MAX_FUSED_ROWS_OF_PLAIN_TYPES = 16
_SLAB_BYTES = 240_000_000
"""Keeps the scratch under 256 MB, yet takes a 14336 x 4096 weight whole even in float32."""
_SLAB_ROW_MULTIPLE = 256
"""Keeps each slab's part of the result aligned for cuBLAS's fastest kernels."""


class Problem(NamedTuple):
    layout: Layout
    """The weight's, which has three axes with experts."""
    skew: int
    """The weight's address, modulo `VECTOR_BYTES`."""
    dtype: str
    rows: int
    """The result's."""
    in_graph: bool


class FusedPlan(NamedTuple):
    """One kernel, which never writes the weights out."""

    tiling: Tiling
    geometry: Geometry
    k: int
    """The columns of `x`, filled up to whole vectors."""
    groups: int
    fewest_tiles: int
    blocks_with_one_more: int


class SlabPlan(NamedTuple):
    """cuBLAS, on some dequantized rows of the weight at a time."""

    slab_rows: int | None
    """None if cuBLAS can read the weight as it is."""
    divides: bool = False
    """Float16 alone is too narrow for weights as they come: tiny ones would lose bits, and huge ones overflow."""


def plan_linear(problem: Problem, gpu: Properties) -> FusedPlan | SlabPlan:
    layout = problem.layout
    if len(layout.shape) == 3 or problem.in_graph:
        gpu.require(AMPERE, "linear with experts or in a CUDA graph")
        return _fused(problem, gpu)
    limit = _MAX_FUSED_ROWS if layout.format.block_values > 1 else _MAX_FUSED_ROWS_OF_PLAIN_TYPES
    return _fused(problem, gpu) if problem.rows <= limit and gpu.compute_capability >= AMPERE else _slabs(problem)


def _fused(problem: Problem, gpu: Properties) -> FusedPlan:
    layout, rows = problem.layout, problem.rows
    *experts, n, columns = layout.shape
    k = round_up(columns, VECTOR_BYTES // FLOAT_BYTES[problem.dtype])
    groups, tiles = rows if experts else ceil_div(rows, GROUP_ROWS), ceil_div(n, TILE_ROWS)
    one_row = groups == rows and isinstance(layout.format, BlockFormat)
    tiling = choose_tiling(layout.format, k, math.gcd(problem.skew, layout.row_bytes, VECTOR_BYTES), one_row)
    blocks = blocks_per_group(tiling, tiles, groups, gpu)
    geometry = Geometry((groups * blocks, 1, 1), (tiling.threads, 1, 1), tiling.shared_bytes)
    return FusedPlan(tiling, geometry, k, groups, *divmod(tiles, blocks))


def _slabs(problem: Problem) -> SlabPlan:
    if problem.layout.format.name == FLOAT_QTYPES[problem.dtype] and not problem.skew:
        return SlabPlan(None)
    n, k = problem.layout.shape
    rows = max(1, _SLAB_BYTES // (k * FLOAT_BYTES[problem.dtype]))
    return SlabPlan(min(n, rows // _SLAB_ROW_MULTIPLE * _SLAB_ROW_MULTIPLE or rows), problem.dtype == "float16")
