"""Chooses the few-row product's tiling and grid: those that a simple model of its time finds the quickest."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from qdequant.device import HOPPER, Properties
from qdequant.formats import BlockFormat
from qdequant.ops.linear.few_rows.tiling import RowTiling
from qdequant.ops.linear.problem import Problem
from qdequant.ops.linear.strip import Strip
from qdequant.sizes import ceil_div

_WARPS = (16, 12, 8, 4, 2, 1)
"""Multiples of four load a multiprocessor's schedulers evenly."""
_STAGES = (3, 2)
_WAVES_TRIED = 4
_RUNS = (1, 2, 3, 4, 6, 8)
_MAX_SPLIT_STRIPS = 8
"""For each multiprocessor. More are even enough as they are."""

# In nanoseconds, as measured on an H100 with Q4_K.
_STRIP_TIMES = {1: 85, 8: 110, 16: 125}
"""For a multiprocessor, of one step of a strip, at each height."""
_START_TIME, _OVERLAPPED_START_TIME = 1900, 1300
_MERGE_TIME = 1100
_BYTES_PER_NANOSECOND, _SHARE_NEVER_HIDDEN = 3000, 0.05
_PASS_TIME, _X_ROW_TIME = 150, 5
_ENOUGH_WARPS, _COST_OF_A_MISSING_WARP, _LATENCY_IN_WARPS = 12, 0.015, 7
_COST_OF_TWO_STAGES, _COST_OF_SHORT_COPIES = 0.08, 0.4


class Choice(NamedTuple):
    nanoseconds: float
    tiling: RowTiling
    blocks: int
    """For each group and run."""
    run_steps: int


def ranked_choices(problem: Problem, gpu: Properties) -> list[Choice]:
    """The quickest first."""
    return sorted(_choices(problem, gpu), key=lambda choice: choice.nanoseconds)


def _choices(problem: Problem, gpu: Properties) -> Iterator[Choice]:
    """Picks of experts, and plain types, go a row at a time."""
    strip, (n, k) = problem.strip, problem.layout.shape[-2:]
    is_single = problem.rows == 1 or problem.routing or not isinstance(strip.format, BlockFormat)
    heights = (1,) if is_single else (8,) if problem.rows <= 8 else (8, 16)
    steps, strips = ceil_div(k, strip.step_values), ceil_div(n, strip.outputs)
    may_split = not problem.routing and steps > _WARPS[0] and strips < _MAX_SPLIT_STRIPS * gpu.multiprocessors
    reading = n * problem.layout.row_bytes * (1 + strip.has_gate) / _BYTES_PER_NANOSECOND
    lengths = {ceil_div(steps, runs) for runs in _RUNS} if may_split else {steps}
    for height, run_steps in itertools.product(heights, lengths):
        runs = ceil_div(steps, run_steps)
        copies = ceil_div(problem.rows, height) * runs
        for tiling, most_strips in _tilings(strip, height, run_steps, runs > 1, gpu):
            for blocks in _block_counts(tiling, gpu, ceil_div(strips, most_strips), strips, copies):
                time = _estimate_time(tiling, gpu, run_steps, ceil_div(strips, blocks), blocks * copies)
                time = max(time, _START_TIME + reading + time * _SHARE_NEVER_HIDDEN)
                yield Choice(time + _MERGE_TIME * (runs > 1), tiling, blocks, run_steps)


@functools.lru_cache(maxsize=256)
def _tilings(strip: Strip, height: int, steps: int, is_split: bool, gpu: Properties) -> list[tuple[RowTiling, int]]:
    """Each with the most strips whose sums a block has room for."""
    found = []
    for warps in dict.fromkeys(min(steps, warps) for warps in _WARPS):
        staged, has_one_pass = dataclasses.replace(strip, stage_steps=warps), warps == steps
        for stages in _STAGES:
            fitting = []
            for resident in range(
                _resident_warps(height, has_one_pass and strip.has_whole_steps and not is_split, gpu) // (warps + 1),
                0,
                -1,
            ):
                tiling = RowTiling(staged, height, stages, resident, has_one_pass)
                fitting.append(
                    (tiling, (gpu.shared_bytes_for(resident) - tiling.sums_offset) // tiling.strip_sums_bytes)
                )
            found += [(tiling, room) for tiling, room in fitting if room >= 1][:2]
    return found


def _resident_warps(height: int, is_one_whole_pass: bool, gpu: Properties) -> int:
    """What a multiprocessor's registers hold with no spills: at 168, 96 or 128 for each thread."""
    if height > 8:
        return 12
    return 20 if is_one_whole_pass and gpu.compute_capability == HOPPER else 16


def _block_counts(tiling: RowTiling, gpu: Properties, fewest: int, strips: int, groups: int) -> Iterator[int]:
    """Those that fill the GPU a whole number of times, and one that gives each multiprocessor a single block."""
    slots = gpu.multiprocessors * tiling.resident_blocks
    first = ceil_div(fewest * groups, slots)
    yield from {min(strips, slots * waves // groups) for waves in range(first, first + _WAVES_TRIED)}
    if fewest <= gpu.multiprocessors // groups < strips:
        yield gpu.multiprocessors // groups


def _estimate_time(tiling: RowTiling, gpu: Properties, steps: int, strips: int, blocks: int) -> float:
    together = min(tiling.resident_blocks, ceil_div(blocks, gpu.multiprocessors))
    overheads = _COST_OF_TWO_STAGES * (tiling.stages == 2) + _COST_OF_SHORT_COPIES / tiling.warps
    strip_time = _STRIP_TIMES[tiling.height] * (1 + overheads)

    def pass_time(warps: int) -> float:
        busy = max(warps, _LATENCY_IN_WARPS) * (1 + _COST_OF_A_MISSING_WARP * max(0, _ENOUGH_WARPS - warps))
        return _PASS_TIME + warps * tiling.height * _X_ROW_TIME + strips * busy * strip_time if warps else 0

    passes, last = divmod(steps, tiling.warps)
    # A block that leaves room for another lets the next kernel start early. With one strip that gains nothing.
    overlaps = gpu.compute_capability >= HOPPER and together < tiling.resident_blocks and strips > 1
    start = _OVERLAPPED_START_TIME if overlaps else _START_TIME
    waves = ceil_div(blocks, gpu.multiprocessors * tiling.resident_blocks)
    return waves * (start + passes * pass_time(tiling.warps * together) + pass_time(last * together))
