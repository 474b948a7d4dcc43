"""Chooses the few-row product's tiling and grid."""

import dataclasses

from qdequant.device import Properties
from qdequant.ops.linear.few_rows.kernel import RowKernel
from qdequant.ops.linear.few_rows.tiling import RowTiling
from qdequant.ops.linear.launches import Plan, filling_bytes, launch_of, numbers_of, target_for
from qdequant.ops.linear.problem import Problem
from qdequant.ops.linear.strip import Strip
from qdequant.sizes import ceil_div

_WARPS = (16, 12, 8, 4, 2, 1)
"""Multiples of four load a multiprocessor's schedulers evenly."""
_RESIDENT_WARPS = {(1, True): 20, (1, False): 16, (8, True): 20, (8, False): 16, (16, True): 12, (16, False): 12}
"""What its registers hold, for each height with one pass and with more."""
_ENOUGH_WARPS = 12
_STAGES = (3, 2)
_FEWEST_STRIPS = 4
"""Whose sums a block must have room for."""
_START_STAGES = 2
"""A block's start and end take about as long as so many stages."""
_WAVES_TRIED = 8
_PREFETCH_BYTES = 6 << 20
"""About what memory delivers while the kernel ahead ends. More would delay what is needed first."""


def plan_few_rows(problem: Problem, gpu: Properties, height: int) -> Plan:
    steps = ceil_div(problem.layout.shape[-1], problem.strip.step_values)
    tiling = _choose_tiling(problem.strip, height, steps, gpu)
    return plan_with(problem, gpu, tiling, tiling.resident_blocks, 0)


def plan_with(problem: Problem, gpu: Properties, tiling: RowTiling, per: int, prefetched: int) -> Plan:
    (n, k), routing, target, strip = problem.layout.shape[-2:], problem.routing, target_for(gpu), tiling.strip
    steps, strips, slots = ceil_div(k, strip.step_values), ceil_div(n, strip.outputs), gpu.multiprocessors * per
    room = (gpu.shared_bytes_for(tiling.resident_blocks) - tiling.sums_offset) // tiling.strip_sums_bytes
    groups = ceil_div(problem.rows, tiling.height)
    blocks = _blocks_per_group(strips, room, groups, slots, ceil_div(steps, tiling.warps))
    fewest, longer = divmod(strips, blocks)
    prefetched = prefetched or max(1, round(_PREFETCH_BYTES / (min(blocks, slots) * strip.stage_bytes)))
    numbers = numbers_of(problem, steps=steps, groups=groups, prefetched=prefetched)
    numbers.update(fewest_strips=fewest, longer_blocks=longer)
    kernel = RowKernel(target, tiling, problem.dtype, problem.finish, bool(routing), routing and routing.pick_weights)
    shared_bytes = filling_bytes(gpu, tiling.shared_bytes(ceil_div(strips, blocks)), tiling.resident_blocks)
    return Plan((launch_of(kernel, target, groups * blocks, tiling.threads, shared_bytes),), numbers)


def _choose_tiling(strip: Strip, height: int, steps: int, gpu: Properties) -> RowTiling:
    """The one that keeps enough warps busy, with the most stages and the fewest passes."""
    candidates = [
        RowTiling(dataclasses.replace(strip, stage_steps=warps), height, stages, resident, warps == steps)
        for warps in {min(steps, warps) for warps in _WARPS}
        for stages in _STAGES
        for resident in range(1, _RESIDENT_WARPS[height, warps == steps] // (warps + 1) + 1)
    ]

    def merit(tiling: RowTiling) -> tuple[float, int, int, int]:
        share_at_work = steps / (ceil_div(steps, tiling.warps) * tiling.warps)
        busy = min(tiling.warps * tiling.resident_blocks, _ENOUGH_WARPS) * share_at_work
        return busy / (1 + 1 / tiling.warps), tiling.stages, tiling.warps, tiling.resident_blocks

    fitting = (t for t in candidates if t.shared_bytes(_FEWEST_STRIPS) <= gpu.shared_bytes_for(t.resident_blocks))
    return max(fitting, key=merit)


def _blocks_per_group(strips: int, most_strips: int, groups: int, slots: int, passes: int) -> int:
    """As many as fill the GPU a whole number of times, in the way that ends soonest."""

    def duration(blocks: int) -> int:
        return ceil_div(blocks * groups, slots) * (ceil_div(strips, blocks) * passes + _START_STAGES)

    first = ceil_div(ceil_div(strips, most_strips) * groups, slots)
    return min((min(strips, slots * waves // groups) for waves in range(first, first + _WAVES_TRIED)), key=duration)
