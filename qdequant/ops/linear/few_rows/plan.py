"""Lays out the few-row product's kernel."""

from qdequant.device import Properties
from qdequant.ops.linear.few_rows.choice import Choice
from qdequant.ops.linear.few_rows.kernel import RowKernel
from qdequant.ops.linear.launches import Plan, filling_bytes, launch_of, numbers_of, target_for
from qdequant.ops.linear.problem import Problem
from qdequant.sizes import ceil_div

_PREFETCH_BYTES = 6 << 20
"""About what memory delivers while the kernel ahead ends. More would delay that kernel's end."""


def plan_few_rows(problem: Problem, gpu: Properties, choice: Choice) -> Plan:
    (n, k), (_, tiling, blocks), routing, target = problem.layout.shape[-2:], choice, problem.routing, target_for(gpu)
    strips, groups = ceil_div(n, tiling.strip.outputs), ceil_div(problem.rows, tiling.height)
    fewest, longer = divmod(strips, blocks)
    first_stage_bytes = min(blocks, gpu.multiprocessors * tiling.resident_blocks) * tiling.strip.stage_bytes
    numbers = numbers_of(problem, steps=ceil_div(k, tiling.strip.step_values), groups=groups)
    prefetched = min(ceil_div(_PREFETCH_BYTES, first_stage_bytes), tiling.stages - 1)
    numbers.update(fewest_strips=fewest, longer_blocks=longer, prefetched=prefetched)
    kernel = RowKernel(target, tiling, problem.dtype, problem.finish, bool(routing), routing and routing.pick_weights)
    shared_bytes = filling_bytes(gpu, tiling.shared_bytes(ceil_div(strips, blocks)), tiling.resident_blocks)
    return Plan((launch_of(kernel, target, blocks, tiling.threads, shared_bytes, groups),), numbers)
