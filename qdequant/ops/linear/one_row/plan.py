"""Chooses the one-row product's tiling and grid."""

from qdequant.device import Properties
from qdequant.ops.linear.launches import Plan, launch_of, numbers_of, target_for
from qdequant.ops.linear.one_row.kernel import RowKernel
from qdequant.ops.linear.one_row.tiling import MAX_STRIPS, RowTiling
from qdequant.ops.linear.problem import Problem
from qdequant.sizes import ceil_div

_PREFETCH_BYTES = 8 << 20


def plan_one_row(problem: Problem, gpu: Properties) -> Plan:
    candidates = (RowTiling(problem.strip, warps, stages, 2) for warps in (8, 4, 2) for stages in (3, 2))
    tiling = next(tiling for tiling in candidates if gpu.blocks_that_fit(tiling.shared_bytes) >= 2)
    return plan_with(problem, gpu, tiling, 1, _PREFETCH_BYTES)


def plan_with(problem: Problem, gpu: Properties, tiling: RowTiling, per_multiprocessor: int, prefetch: int) -> Plan:
    (n, k), strip, routing = problem.layout.shape[-2:], tiling.strip, problem.routing
    strips = ceil_div(n, strip.outputs)
    slots = gpu.multiprocessors * per_multiprocessor
    waves = ceil_div(ceil_div(strips, MAX_STRIPS) * problem.rows, slots)
    blocks_per_row = min(strips, slots * waves // problem.rows)
    blocks, target = blocks_per_row * problem.rows, target_for(gpu)
    kernel = RowKernel(target, tiling, problem.dtype, problem.finish, bool(routing), routing and routing.pick_weights)
    numbers = numbers_of(
        problem,
        steps=ceil_div(k, strip.step_values),
        tiles=strips,
        blocks_per_row=blocks_per_row,
        prefetch_bytes=prefetch // min(blocks, slots),
    )
    return Plan((launch_of(kernel, target, blocks, tiling.threads, tiling.shared_bytes),), numbers)
