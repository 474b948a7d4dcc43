"""Lists the tilings and grids that the few-row product could take."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from qdequant.device import HOPPER, Properties
from qdequant.formats import BlockFormat
from qdequant.ops.linear.few_rows import banked_book
from qdequant.ops.linear.few_rows.estimate import estimate_time
from qdequant.ops.linear.few_rows.tiling import (
    SHORT_HEIGHT,
    WARPS_WITH_96_REGISTERS,
    WARPS_WITH_128_REGISTERS,
    WARPS_WITH_168_REGISTERS,
    RowTiling,
)
from qdequant.ops.linear.halves import MMA_ROWS
from qdequant.ops.linear.problem import Problem
from qdequant.ops.linear.strip import Strip
from qdequant.sizes import ceil_div

_WARPS = (WARPS_WITH_96_REGISTERS - 1, 16, 12, 8, 4, 2, 1)
"""The warps that may multiply in a block: all but the one that fetches, or so many as load the schedulers evenly."""
_STAGES = (3, 2)
_WAVES_TRIED, _RESIDENCIES_TRIED = 4, 2
_RUNS = (1, 2, 3, 4, 6, 8)
_MAX_UNSPLIT_STEPS = 16
"""Rows this short never pay for merging."""
_EVEN_STRIPS = 8
"""From this many strips for each multiprocessor on, the load is even enough without splitting or folding them."""


class RowChoice(NamedTuple):
    nanoseconds: float
    tiling: RowTiling
    blocks: int
    """The blocks for each group of rows and each run of steps."""
    run_steps: int


def ranked_choices(problem: Problem, gpu: Properties) -> list[RowChoice]:
    """The ways to run the few-row product, from the quickest to the slowest by their estimates."""
    return sorted(_choices(problem, gpu), key=lambda choice: choice.nanoseconds)


def _choices(problem: Problem, gpu: Properties) -> Iterator[RowChoice]:
    """Each tiling and grid with its estimate. Picks of experts, and plain types, go a row at a time."""
    strip, (n, k) = problem.strip, problem.layout.shape[-2:]
    has_codes, steps = isinstance(strip.format, BlockFormat), strip.steps_in(k)
    is_single = problem.rows == 1 or problem.routing or not has_codes
    heights = (1,) if is_single else _heights(problem.rows)
    is_uneven = not problem.routing and ceil_div(n, strip.outputs) < _EVEN_STRIPS * gpu.multiprocessors
    lengths = {ceil_div(steps, runs) for runs in _RUNS} if is_uneven and steps > _MAX_UNSPLIT_STEPS else {steps}
    for height, run_steps in itertools.product(heights, lengths):
        yield from _choices_of(problem, gpu, strip, height, run_steps)
    if problem.rows == 1 and has_codes and is_uneven and (folded := problem.folded_strip):
        yield from _choices_of(problem, gpu, folded, 1, folded.steps_in(k))


def _heights(rows: int) -> tuple[int, ...]:
    if rows <= SHORT_HEIGHT:
        return (SHORT_HEIGHT,)
    return (MMA_ROWS,) if rows <= MMA_ROWS else (MMA_ROWS, 2 * MMA_ROWS)


def _choices_of(problem: Problem, gpu: Properties, strip: Strip, height: int, run_steps: int) -> Iterator[RowChoice]:
    n, k = problem.layout.shape[-2:]
    strips, runs = ceil_div(n, strip.outputs), ceil_div(strip.steps_in(k), run_steps)
    copies = ceil_div(problem.rows, height) * runs
    # A pick's blocks are too brief to pay for the tables.
    may_bank = not problem.routing and 0 < banked_book.nbytes(strip.format) <= gpu.shared_bytes_per_block * 3 // 4
    for is_banked in {False, may_bank}:
        for tiling, most_strips in _tilings(strip, height, run_steps, runs > 1, is_banked, gpu):
            for blocks in _block_counts(tiling, gpu, ceil_div(strips, most_strips), strips, copies):
                yield RowChoice(estimate_time(problem, gpu, tiling, blocks, run_steps), tiling, blocks, run_steps)


@functools.lru_cache(maxsize=256)
def _tilings(
    strip: Strip, height: int, steps: int, is_split: bool, is_banked: bool, gpu: Properties
) -> list[tuple[RowTiling, int]]:
    """The tilings that fit, each with the most strips whose sums a block has room for."""
    found = []
    for warps in dict.fromkeys(min(steps, warps) for warps in _WARPS):
        staged, has_one_pass = dataclasses.replace(strip, stage_steps=warps), warps == steps
        is_simple = (has_one_pass or height == 1) and strip.has_whole_steps and not is_split
        most_blocks = _resident_warps(height, is_simple, gpu) // (warps + 1)
        for stages in _STAGES:
            counts = range(most_blocks, 0, -1)
            tilings = (RowTiling(staged, height, stages, count, has_one_pass, is_banked) for count in counts)
            fitting = [(tiling, room) for tiling in tilings if (room := _room_for_strips(tiling, gpu)) >= 1]
            found += fitting[:_RESIDENCIES_TRIED]
    return found


def _room_for_strips(tiling: RowTiling, gpu: Properties) -> int:
    return (gpu.shared_bytes_for(tiling.resident_blocks) - tiling.sums_offset) // tiling.strip_sums_bytes


def _resident_warps(height: int, is_simple: bool, gpu: Properties) -> int:
    """The warps that a multiprocessor's registers hold. A few plans spill up to four words."""
    if height > MMA_ROWS:
        return WARPS_WITH_168_REGISTERS
    return WARPS_WITH_96_REGISTERS if is_simple and gpu.compute_capability == HOPPER else WARPS_WITH_128_REGISTERS


def _block_counts(tiling: RowTiling, gpu: Properties, fewest: int, strips: int, copies: int) -> Iterator[int]:
    """The block counts that fill the GPU a whole number of times, and one with a block to each multiprocessor."""
    slots = gpu.multiprocessors * tiling.resident_blocks
    first = ceil_div(fewest * copies, slots)
    yield from {min(strips, slots * waves // copies) for waves in range(first, first + _WAVES_TRIED)}
    if fewest <= gpu.multiprocessors // copies < strips:
        yield gpu.multiprocessors // copies
