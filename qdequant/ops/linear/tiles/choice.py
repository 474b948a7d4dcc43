"""Chooses the tiled product's tiling and runs: those that a simple model of its time finds the quickest."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from qdequant.device import HOPPER, Properties
from qdequant.ops.linear import merge
from qdequant.ops.linear.epilogue import PAIR_BYTES
from qdequant.ops.linear.problem import Problem
from qdequant.ops.linear.strip import HALF_ROWS, Strip
from qdequant.ops.linear.tiles.tiling import WARPGROUP_WARPS, Tiling
from qdequant.sizes import ceil_div

_HEIGHTS = (8, 16, 32, 48, 64, 96, 128, 192, 256)
_MAX_MMA_HEIGHT, _MAX_MMA_HEIGHT_WITH_BOOK = 128, 96
"""The tallest groups whose sums fit the registers with `mma`, without a code book and with one."""
_MIN_WGMMA_HEIGHT = 32
_HOPPER_BLOCKS = [(8, 3, 1), (4, 3, 1)]
"""The blocks to try, as warps that multiply, warps that fetch weights, and blocks that share a multiprocessor."""
_OTHER_BLOCKS = [(4, 1, 2), *_HOPPER_BLOCKS]
_X_VALUE_BYTES, _CACHED_X_BYTES = 2, 34_000_000
"""The size of a prepared value of `x`, and about as much of `x` as stays in an H100's L2."""
_SPARE_REGISTERS = 88
"""The registers that a thread needs beside its sums."""
_STAGES = ((3, 3, 4), (3, 2, 4), (3, 3, 2), (3, 4, 1), (2, 4, 1), (2, 3, 1), (2, 2, 1))
"""The rings to try, the best first: stages of weights, stages of `x`, and chunks in each stage of `x`."""

# In nanoseconds, as measured on an H100 with Q4_K.
_DECODE_TIME = 135
"""A multiprocessor's time to decode one step of a strip."""
_ROW_BYTE_TIME = 0.77
"""The time to fetch a byte of each of a strip's rows, which is the bound for the largest types."""
_FEW_WARPS_FACTOR = 1.37
_WGMMA_ROW_TIME, _MMA_ROW_TIME = 0.355, 0.875
"""The time to multiply a strip's chunk with one row. It partly overlaps the decoding."""
_MEMORY_BYTE_TIME = 1 / 2800
_START_TIME, _ITEM_TIME, _ITEM_ROW_TIME = 2700, 300, 6


class TileChoice(NamedTuple):
    nanoseconds: float
    tiling: Tiling
    uses_wgmma: bool
    run_steps: int


def ranked_choices(problem: Problem, gpu: Properties) -> list[TileChoice]:
    """The ways to run the tiled product, from the quickest to the slowest by their estimates."""
    return sorted(_choices(problem, gpu), key=lambda choice: choice.nanoseconds)


def _choices(problem: Problem, gpu: Properties) -> Iterator[TileChoice]:
    (n, k), strip = problem.layout.shape[-2:], problem.strip
    steps = ceil_div(k, strip.step_values)
    tallest = next((height for height in _HEIGHTS if height >= problem.rows), _HEIGHTS[-1])
    for tiling in (tiling for tiling in _tilings(strip, gpu) if tiling.height <= tallest):
        uses_wgmma = gpu.compute_capability == HOPPER and tiling.height >= _MIN_WGMMA_HEIGHT
        tiles, slots = estimate_groups(problem, tiling.height) * ceil_div(n, tiling.outputs), _slots(tiling, gpu)
        runs = [steps]
        if not problem.routing:  # the number of their groups is known only to the GPU
            runs += [ceil_div(tiles * steps, slots), ceil_div(steps, max(1, slots // tiles))]
        for run_steps in dict.fromkeys(runs):
            choice = TileChoice(0, tiling, uses_wgmma, run_steps)
            yield TileChoice(_estimate_time(choice, gpu, problem, tiles, steps), tiling, uses_wgmma, run_steps)


@functools.lru_cache(maxsize=256)
def _tilings(strip: Strip, gpu: Properties) -> list[Tiling]:
    if gpu.compute_capability == HOPPER:
        blocks, tallest = _HOPPER_BLOCKS, _HEIGHTS[-1]
    else:
        blocks, tallest = (
            _OTHER_BLOCKS,
            _MAX_MMA_HEIGHT if strip.format.code_book is None else _MAX_MMA_HEIGHT_WITH_BOOK,
        )
    tilings = (_with_stages(strip, gpu, height, *block) for height in _HEIGHTS if height <= tallest for block in blocks)
    return [tiling for tiling in tilings if tiling]


def _with_stages(strip: Strip, gpu: Properties, height: int, warps: int, fetchers: int, resident: int) -> Tiling | None:
    """The tiling with the best stages that fit shared memory, if any do."""
    for weight_stages, x_stages, chunks in _STAGES:
        tiling = Tiling(strip, height, warps, fetchers, weight_stages, x_stages, chunks, resident)
        if chunks <= tiling.step_chunks and gpu.blocks_that_fit(tiling.shared_bytes) >= resident:
            return dataclasses.replace(tiling, moves_registers=tiling.registers < tiling.lane_sums + _SPARE_REGISTERS)
    return None


def _slots(tiling: Tiling, gpu: Properties) -> int:
    return gpu.multiprocessors * tiling.resident_blocks


def _estimate_time(choice: TileChoice, gpu: Properties, problem: Problem, tiles: int, steps: int) -> float:
    _, tiling, _, run_steps = choice
    runs, straddles = ceil_div(tiles * steps, run_steps), run_steps % steps != 0 and steps % run_steps != 0
    blocks_together = min(tiling.resident_blocks, ceil_div(runs, gpu.multiprocessors))
    item_times = (ceil_div(run_steps, steps) + straddles) * (_ITEM_TIME + _ITEM_ROW_TIME * tiling.height)
    run_time = run_steps * _step_time(choice, blocks_together) + item_times
    time = _START_TIME + ceil_div(runs, _slots(tiling, gpu)) * run_time
    if run_steps % steps == 0:
        return time
    x_bytes = problem.rows * steps * tiling.strip.step_values * _X_VALUE_BYTES
    if straddles and x_bytes > _CACHED_X_BYTES:  # blocks are out of step, so each reads its own `x` from memory
        time = max(time, ceil_div(problem.layout.shape[-2], tiling.outputs) * x_bytes * _MEMORY_BYTE_TIME)
    item_bytes = min(tiling.height, problem.rows) * tiling.warps * HALF_ROWS * PAIR_BYTES
    return time + merge.estimate_time(ceil_div(steps, run_steps), max(tiles, runs + straddles * tiles) * item_bytes)


def _step_time(choice: TileChoice, blocks_together: int) -> float:
    tiling, warps = choice.tiling, choice.tiling.warps * blocks_together
    decoding = max(_DECODE_TIME, tiling.strip.step_bytes * _ROW_BYTE_TIME)
    decoding *= 1 if warps > WARPGROUP_WARPS else _FEW_WARPS_FACTOR
    multiplying = tiling.height * tiling.step_chunks * (_WGMMA_ROW_TIME if choice.uses_wgmma else _MMA_ROW_TIME)
    return math.hypot(decoding, multiplying) * warps


def estimate_groups(problem: Problem, height: int) -> int:
    """The likely number of groups. With ids drawn at random, each expert that is picked leaves half a group empty."""
    if not problem.routing:
        return ceil_div(problem.rows, height)
    experts = problem.layout.shape[0]
    picked = experts * (1 - (1 - 1 / experts) ** problem.rows)
    return math.ceil(max(picked, problem.rows / height + picked / 2))
