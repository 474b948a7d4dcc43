"""Says where the product in 8 bits pays, and lays out its kernels and their scratch."""

import dataclasses
import math

from qdequant.device import HOPPER, Properties
from qdequant.formats import BlockFormat
from qdequant.ops.linear.int8 import kernel, rounding, smoothing
from qdequant.ops.linear.int8.kernel import IntegerKernel
from qdequant.ops.linear.int8.panels import PANEL_SLOTS, STEP_VALUES
from qdequant.ops.linear.int8.round_weights import RoundWeightsKernel
from qdequant.ops.linear.int8.round_x import RoundXKernel
from qdequant.ops.linear.int8.tiling import Tiling
from qdequant.ops.linear.launches import ProductPlan, filling_bytes, launch_of, numbers_of, target_for
from qdequant.ops.linear.problem import Problem
from qdequant.ops.linear.tiles import route
from qdequant.ops.linear.tiles.choice import estimate_groups
from qdequant.ops.linear.tiles.plan import most_groups, plan_routing
from qdequant.ops.linear.tiles.workspace import Workspace
from qdequant.ptx import LANES, WORD_BYTES
from qdequant.ptx.pipeline import Ring
from qdequant.sizes import ceil_div, round_up
from qdequant.tensor.layout import Layout

SLAB_BYTES = 120_000_000
MAX_COLUMNS = 40_960
"""A block rounds a whole row, and one of `x` must fit the shared memory of any GPU."""
_FEWEST_ROWS_WITH_WGMMA, _FEWEST_ROWS_WITH_MMA = 768, 384
"""For each matrix. With fewer, rounding the weights takes longer than the integers save."""
_FEWEST_WEIGHTS = 12_000_000
"""A smaller weight saves less for each row, and needs more rows to pay for the fixed cost of three more launches."""

_WGMMA_TILES = ((128, 256), (192, 192), (128, 192), (128, 128))
_MMA_TILES = ((192, 128), (128, 128))
_NARROWEST_TILE = 128
_TILE_OVERHEAD = 20_000
"""What a tile costs besides its area, fitted to an H100's times."""
_MAX_STAGES = 6
_ROUNDING_THREADS = (128, 256)
"""The range in which a rounding block is filled with rows, unless one row needs more."""


def fewest_rows(gpu: Properties) -> int:
    return _FEWEST_ROWS_WITH_WGMMA if gpu.compute_capability == HOPPER else _FEWEST_ROWS_WITH_MMA


def suits_int8(weight: Layout, rows: int, gpu: Properties) -> bool:
    experts, k = _count_experts(weight), weight.shape[-1]
    fits = k <= MAX_COLUMNS and experts <= route.MAX_EXPERTS and _most_slots(weight) >= _NARROWEST_TILE
    # Of the fewest rows, two thirds pay for rounding the weights, and one for the launches.
    pays = 3 * rows >= experts * fewest_rows(gpu) * (2 + max(_FEWEST_WEIGHTS / math.prod(weight.shape), 1))
    return isinstance(weight.format, BlockFormat) and fits and pays


def ranked_tilings(problem: Problem, gpu: Properties) -> list[Tiling]:
    """From the quickest to the slowest, by their estimates."""
    target, tilings = target_for(gpu, uses_wgmma=gpu.compute_capability == HOPPER), []
    for height, width in _WGMMA_TILES if target.has_wgmma else _MMA_TILES:
        tiling = Tiling(target, height, width, stages=1)
        stages = min(gpu.shared_bytes_per_block // (tiling.stage_bytes + Ring.STAGE_BYTES), _MAX_STAGES)
        tilings += [dataclasses.replace(tiling, stages=stages)] * (width <= _most_slots(problem.layout))
    return sorted(tilings, key=lambda tiling: _estimate_time(problem, gpu, tiling))


def plan_int8(problem: Problem, gpu: Properties, tiling: Tiling) -> ProductPlan:
    """Its own launches round `x`, and depend on the weights only through their number of columns and of experts."""
    target, steps, is_routed = target_for(gpu), _count_steps(problem.layout), problem.routing is not None
    groups = most_groups(problem, tiling.height)
    slots = groups * tiling.height if is_routed else _most_dense_slots(problem.rows)
    words = slots * steps * STEP_VALUES // WORD_BYTES
    routes = 2 * (groups + 1) * is_routed, slots * is_routed, problem.rows * is_routed
    offsets = Workspace(words, slots, 0, *routes, factors=steps * smoothing.STEP_WORDS).offsets()
    workspace_bytes, block_rows = offsets.pop("end"), _block_rows(steps)
    numbers = numbers_of(problem, steps=steps, block_rows=block_rows, height=tiling.height * is_routed, **offsets)
    numbers["sampled_span"] = ceil_div(problem.rows, 2) if problem.has_padding else problem.rows

    threads = round_up(block_rows * steps, LANES)
    round_x = RoundXKernel(target, problem.dtype, is_routed, threads, tiling.chunk_columns)
    smooth = smoothing.SmoothingKernel(target, problem.dtype, is_routed)
    launches = (
        *([plan_routing(problem, gpu)] if is_routed else []),
        launch_of(smooth, target, steps, smoothing.THREADS, smoothing.SHARED_BYTES),
        launch_of(round_x, target, ceil_div(problem.rows, block_rows), threads, round_x.shared_bytes),
    )
    shared = numbers | {"groups": groups, "height": tiling.height}
    slabs = tuple(_plan_slab(problem, gpu, tiling, outputs, shared) for outputs in _slabs(problem, tiling))
    return ProductPlan(launches, numbers | {"n": 0, "row_bytes": 0}, workspace_bytes, slabs)


def with_norm(plan: ProductPlan, epsilon: float) -> ProductPlan | None:
    """The plan for an `x` of float32 whose RMS norm is still to be taken, if there is one."""
    smooth, round_x = plan.launches[:2]
    if not isinstance(smooth.kernel, smoothing.SmoothingKernel) or not isinstance(round_x.kernel, RoundXKernel):
        return None
    launches = (
        smooth._replace(kernel=smooth.kernel._replace(dtype="float32", has_norm=True)),
        round_x._replace(kernel=round_x.kernel._replace(dtype="float32", norm_epsilon=epsilon)),
    )
    return plan._replace(launches=launches)


def _plan_slab(
    problem: Problem, gpu: Properties, tiling: Tiling, outputs: range, numbers: dict[str, int]
) -> ProductPlan:
    layout, target, matrices, experts = (
        problem.layout,
        target_for(gpu),
        _count_matrices(problem),
        _count_experts(problem.layout),
    )
    assert isinstance(layout.format, BlockFormat)
    tiles, steps, block_rows = ceil_div(len(outputs) * matrices, tiling.width), numbers["steps"], numbers["block_rows"]
    slots, lane_outputs = tiles * tiling.width, kernel.lane_outputs(problem.finish)
    scales_at = experts * slots * steps * STEP_VALUES
    own = {
        "first_output": outputs.start,
        "slab_outputs": len(outputs),
        "slab_slots": slots,
        "slab_scales_at": scales_at,
    }

    has_whole_steps = layout.row_bytes // layout.format.block_bytes * layout.format.block_values >= steps * STEP_VALUES
    threads = round_up(block_rows * steps, LANES)
    round_weights = RoundWeightsKernel(
        target,
        layout.format,
        problem.strip.row_alignment,
        has_whole_steps,
        matrices,
        lane_outputs,
        threads,
        tiling.chunk_columns,
    )
    grid = ceil_div(len(outputs), block_rows), matrices, experts
    is_aligned = problem.is_out_aligned and layout.shape[-2] % lane_outputs == 0
    product = IntegerKernel(tiling, problem.finish, problem.routing is not None, is_aligned)
    blocks = min(numbers["groups"] * tiles, gpu.multiprocessors)
    launches = (
        launch_of(round_weights, target, grid, threads, round_weights.shared_bytes(block_rows * layout.row_bytes)),
        launch_of(product, tiling.target, blocks, tiling.threads, filling_bytes(gpu, tiling.shared_bytes, 1)),
    )
    return ProductPlan(launches, numbers | own | {"tiles": tiles}, scales_at + experts * slots * WORD_BYTES)


def _slabs(problem: Problem, tiling: Tiling) -> list[range]:
    """The weight rows of each. They are as few and as even as whole tiles allow."""
    n, tile_outputs = problem.layout.shape[-2], tiling.width // _count_matrices(problem)
    tiles = ceil_div(n, tile_outputs)
    outputs = ceil_div(tiles, ceil_div(tiles, _most_slots(problem.layout) // tiling.width)) * tile_outputs
    return [range(first, min(first + outputs, n)) for first in range(0, n, outputs)]


def _estimate_time(problem: Problem, gpu: Properties, tiling: Tiling) -> float:
    """In units of the time for one of a tile's results."""
    groups, matrices = estimate_groups(problem, tiling.height), _count_matrices(problem)
    tiles = (groups * ceil_div(len(outputs) * matrices, tiling.width) for outputs in _slabs(problem, tiling))
    waves = sum(ceil_div(count, gpu.multiprocessors) for count in tiles)
    return waves * (tiling.height * tiling.width + _TILE_OVERHEAD)


def _block_rows(steps: int) -> int:
    """So many rows for a rounding block as leave the fewest of its threads idle."""
    fewest, most = (max(threads // steps, 1) for threads in _ROUNDING_THREADS)
    assert steps <= rounding.MAX_THREADS
    return max(range(fewest, most + 1), key=lambda rows: rows / ceil_div(rows * steps, LANES))


def _most_dense_slots(rows: int) -> int:
    """Enough for groups of any height, so that products with different tiles can share `x`."""
    return round_up(rows, PANEL_SLOTS) + max(height for height, _ in _WGMMA_TILES + _MMA_TILES) - PANEL_SLOTS


def _most_slots(weight: Layout) -> int:
    """Of each expert, in one slab."""
    return SLAB_BYTES // (_count_experts(weight) * (_count_steps(weight) * STEP_VALUES + WORD_BYTES))


def _count_steps(weight: Layout) -> int:
    return ceil_div(weight.shape[-1], STEP_VALUES)


def _count_experts(weight: Layout) -> int:
    return math.prod(weight.shape[:-2])


def _count_matrices(problem: Problem) -> int:
    return 1 + problem.finish.has_gate_weights
