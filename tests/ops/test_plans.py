"""Plans for GPUs and sizes that the tests do not have."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from qdequant.ops.linear.tiling import TILE_ROWS

from qdequant.device import Properties
from qdequant.formats import find_format
from qdequant.ops.dequantize.kernel import VECTOR_TILE
from qdequant.ops.dequantize.plan import plan_dequantize
from qdequant.ops.linear.plan import FusedPlan, Problem, SlabPlan, plan_linear
from qdequant.tensor.layout import layout_of

H100 = Properties("H100", 90, 132, 227 * 1024, 228 * 1024)
MAX_GRID = (2**31 - 1, 65535, 65535)


def layout(name, *shape):
    format = find_format(name)
    return layout_of(format, shape, format.bytes_of(math.prod(shape)))


@given(st.integers(1, 10**8), st.integers(1, 300))
def test_a_dequantize_covers_all_picked_rows_within_the_grids_limits(picks, blocks):
    (step,) = plan_dequantize(layout("Q4_0", 5, 32 * blocks), "float16", (0, 0), (picks, 4))
    (x, y, z), (_, width, height) = step.geometry.grid, step.geometry.block
    assert all(size <= limit for size, limit in zip(step.geometry.grid, MAX_GRID, strict=True))
    assert x * width * VECTOR_TILE >= 32 * blocks
    assert y * z * height >= picks


@given(st.integers(1, 200_000), st.integers(1, 48))
def test_the_fused_product_gives_each_tile_to_one_block(n, rows):
    plan = plan_linear(Problem(layout("Q4_K", n, 4096), 0, "float16", rows, in_graph=False), H100)
    blocks = plan.geometry.grid[0] // plan.groups
    assert blocks * plan.fewest_tiles + plan.blocks_with_one_more == math.ceil(n / TILE_ROWS)
    assert 1 <= plan.fewest_tiles + bool(plan.blocks_with_one_more) <= plan.tiling.max_tiles


@pytest.mark.parametrize(("in_graph", "kind"), [(False, SlabPlan), (True, FusedPlan)])
def test_a_graph_keeps_many_rows_away_from_cublas(in_graph, kind):
    assert isinstance(plan_linear(Problem(layout("Q4_K", 64, 256), 0, "float16", 512, in_graph), H100), kind)


def test_slabs_stay_under_256_megabytes():
    plan = plan_linear(Problem(layout("Q6_K", 152_064, 8192), 0, "float32", 512, in_graph=False), H100)
    assert 128e6 < plan.slab_rows * 8192 * 4 < 256e6
