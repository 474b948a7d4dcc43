"""Chooses the few-row product's tiling and grid: those that a simple model of its time finds the quickest."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from qdequant.device import HOPPER, Properties
from qdequant.formats import BlockFormat
from qdequant.ops.linear import merge
from qdequant.ops.linear.few_rows.tiling import RowTiling
from qdequant.ops.linear.problem import Problem
from qdequant.ops.linear.strip import Strip
from qdequant.ptx import WORD_BYTES
from qdequant.sizes import ceil_div, round_up

_WARPS = (16, 12, 8, 4, 2, 1)
"""Multiples of four load a multiprocessor's schedulers evenly."""
_SCHEDULERS = 4
_STAGES = (3, 2)
_WAVES_TRIED = 4
_RUNS = (1, 2, 3, 4, 6, 8)
_MAX_SPLIT_STRIPS = 8
"""For each multiprocessor. More are even enough as they are."""

# In nanoseconds, as measured on an H100 with Q4_K.
_STRIP_TIMES = {1: 75, 8: 105, 16: 120}
"""For a multiprocessor, of one step of a strip, at each height."""
_LOOK_UP_TIME = 25
"""What a code book adds to that with one row."""
_START_TIME, _OVERLAPPED_START_TIME = 1900, 1300
_BYTES_PER_NANOSECOND = 3000
_SHARE_NEVER_HIDDEN, _COST_OF_A_THIRD_STAGE = 0.05, 0.015
"""Where memory is the bound, a longer queue of copies only delays the first."""
_PASS_TIME, _X_ROW_TIME = 350, 4
_ENOUGH_WARPS, _COST_OF_A_MISSING_WARP, _LATENCY_IN_WARPS = 12, 0.015, 7
_COST_OF_TWO_STAGES, _COST_OF_A_SHORT_PASS, _COST_OF_SHORT_COPIES = 0.08, 0.04, 0.6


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
    lengths = {ceil_div(steps, runs) for runs in _RUNS} if may_split else {steps}
    for height, run_steps in itertools.product(heights, lengths):
        runs = ceil_div(steps, run_steps)
        copies = ceil_div(problem.rows, height) * runs
        for tiling, most_strips in _tilings(strip, height, run_steps, runs > 1, gpu):
            for blocks in _block_counts(tiling, gpu, ceil_div(strips, most_strips), strips, copies):
                time = _estimate_time(tiling, gpu, run_steps, ceil_div(strips, blocks), blocks * copies)
                yield Choice(_with_memory(time, problem, tiling, runs), tiling, blocks, run_steps)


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
    passes, last = divmod(steps, tiling.warps)
    overheads = _COST_OF_TWO_STAGES * (tiling.stages == 2) + _COST_OF_A_SHORT_PASS * (last > 0)
    overheads += _COST_OF_SHORT_COPIES / tiling.warps
    looks_up = tiling.height == 1 and tiling.strip.format.code_book is not None
    strip_time = (_STRIP_TIMES[tiling.height] + _LOOK_UP_TIME * looks_up) * (1 + overheads)

    def pass_time(warps: int) -> float:
        busy: float = warps
        if warps < _ENOUGH_WARPS:  # then the busiest scheduler decides, and its latencies show
            busy = max(round_up(warps, _SCHEDULERS), _LATENCY_IN_WARPS)
            busy *= 1 + _COST_OF_A_MISSING_WARP * (_ENOUGH_WARPS - warps)
        return _PASS_TIME + warps * tiling.height * _X_ROW_TIME + strips * busy * strip_time if warps else 0

    # A block that leaves room for another lets the next kernel start early. With one strip that gains nothing.
    overlaps = gpu.compute_capability >= HOPPER and together < tiling.resident_blocks and strips > 1
    start = _OVERLAPPED_START_TIME if overlaps else _START_TIME
    waves = ceil_div(blocks, gpu.multiprocessors * tiling.resident_blocks)
    return waves * (start + passes * pass_time(tiling.warps * together) + pass_time(last * together))


def _with_memory(time: float, problem: Problem, tiling: RowTiling, runs: int) -> float:
    """From the time that the blocks would take if memory kept up."""
    overheads = _COST_OF_A_THIRD_STAGE * (tiling.stages == 3) + _COST_OF_SHORT_COPIES / 2 / tiling.warps
    reading = problem.layout.shape[-2] * problem.layout.row_bytes * (1 + tiling.strip.has_gate) / _BYTES_PER_NANOSECOND
    time = max(time, _START_TIME + reading * (1 + overheads) + time * _SHARE_NEVER_HIDDEN)
    if runs == 1:
        return time
    return time + merge.estimate_time(runs, runs * problem.rows * problem.layout.shape[-2] * WORD_BYTES)
