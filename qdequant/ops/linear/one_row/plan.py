"""Chooses the one-row product's tiling and grid."""

import dataclasses

from qdequant.device import Properties
from qdequant.ops.linear.launches import Plan, launch_of, numbers_of, target_for
from qdequant.ops.linear.one_row.kernel import RowKernel
from qdequant.ops.linear.one_row.tiling import RowTiling
from qdequant.ops.linear.problem import Problem
from qdequant.sizes import ceil_div


def plan_one_row(problem: Problem, gpu: Properties) -> Plan:
    steps = ceil_div(problem.layout.shape[-1], problem.strip.step_values)
    return plan_with(problem, gpu, min(steps, 3), 2, 1, 1)


def plan_with(
    problem: Problem, gpu: Properties, warps: int, stages: int, resident: int, prefetched: int, per: int = 0
) -> Plan:
    (n, k), routing = problem.layout.shape[-2:], problem.routing
    strip = dataclasses.replace(problem.strip, stage_steps=warps)
    tiling, strips = RowTiling(strip, stages, resident), ceil_div(n, strip.outputs)
    slots = gpu.multiprocessors * (per or resident)
    blocks = max(1, min(strips, slots // problem.rows))
    target = target_for(gpu)
    kernel = RowKernel(target, tiling, problem.dtype, problem.finish, bool(routing), routing and routing.pick_weights)
    fewest, longer = divmod(strips, blocks)
    numbers = numbers_of(
        problem, steps=ceil_div(k, strip.step_values), fewest_strips=fewest, longer_blocks=longer, prefetched=prefetched
    )
    shared = max(tiling.shared_bytes(ceil_div(strips, blocks)), gpu.shared_bytes_per_multiprocessor // (resident + 1))
    return Plan((launch_of(kernel, target, blocks, tiling.threads, shared, problem.rows),), numbers)
