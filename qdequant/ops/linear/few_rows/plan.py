"""Lays out the few-row product's kernels."""

from qdequant.device import Properties
from qdequant.ops.linear.epilogue import PAIR_BYTES
from qdequant.ops.linear.few_rows.choice import RowChoice
from qdequant.ops.linear.few_rows.estimate import USEFUL_QUEUE_BYTES
from qdequant.ops.linear.few_rows.kernel import RowKernel
from qdequant.ops.linear.few_rows.tiling import RowTiling
from qdequant.ops.linear.launches import ProductPlan, filling_bytes, launch_of, numbers_of, target_for
from qdequant.ops.linear.merge import plan_merge
from qdequant.ops.linear.problem import Problem
from qdequant.ops.linear.strip import HALF_ROWS
from qdequant.sizes import ceil_div


def plan_few_rows(problem: Problem, gpu: Properties, choice: RowChoice) -> ProductPlan:
    (n, k), (_, tiling, blocks, run_steps), routing = problem.layout.shape[-2:], choice, problem.routing
    strips, steps = ceil_div(n, tiling.strip.outputs), tiling.strip.steps_in(k)
    grid = blocks, ceil_div(problem.rows, tiling.height), ceil_div(steps, run_steps)
    fewest, longer = divmod(strips, blocks)
    stages = ceil_div(strips, blocks) * ceil_div(run_steps, tiling.warps)
    prefetched = _prefetched_stages(tiling) if stages > tiling.stages else 1
    numbers = numbers_of(problem, steps=steps, fewest_strips=fewest, longer_blocks=longer, prefetched=prefetched)

    target, finish = target_for(gpu), problem.finish if run_steps == steps else None
    kernel = RowKernel(
        target, tiling, problem.dtype, finish, bool(routing), routing and routing.expert_weights, problem.is_pooled
    )
    shared_bytes = filling_bytes(gpu, tiling.shared_bytes(ceil_div(strips, blocks)), tiling.resident_blocks)
    launch = launch_of(kernel, target, grid, tiling.threads, shared_bytes)
    if finish:
        return ProductPlan((launch,), numbers)
    row_pairs = strips * HALF_ROWS  # to the merging kernel, all is one tile
    numbers.update(run_steps=run_steps, tiles=1, tile_pairs=row_pairs, height=problem.rows)
    return ProductPlan(
        (launch, plan_merge(problem, gpu, row_pairs)), numbers, grid[2] * problem.rows * row_pairs * PAIR_BYTES
    )


def _prefetched_stages(tiling: RowTiling) -> int:
    """Several rows take longer to arrive, which leaves time for the whole of a short ring. More measures slower."""
    is_short = tiling.resident_blocks * tiling.stages * tiling.strip.stage_bytes <= USEFUL_QUEUE_BYTES
    return tiling.stages if tiling.height > 1 and is_short else tiling.stages - 1
