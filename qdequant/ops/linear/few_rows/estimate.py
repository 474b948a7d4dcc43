"""A model of the few-row product's time in nanoseconds, fitted on an H100 to single products and whole steps."""

from typing import NamedTuple

from qdequant.device import HOPPER, Properties
from qdequant.dtypes import FLOAT_BYTES
from qdequant.ops.linear import merge
from qdequant.ops.linear.few_rows import banked_book
from qdequant.ops.linear.few_rows.tiling import SHORT_HEIGHT, RowTiling
from qdequant.ops.linear.halves import MMA_ROWS
from qdequant.ops.linear.problem import Problem
from qdequant.ptx import WORD_BYTES
from qdequant.sizes import ceil_div, round_up

# Computing.
_START_TIME = 2200
_OVERLAPPED_START_TIME = 1500
_PILED_START_TIME = 2400
_PASS_TIME = 280
_X_ROW_TIME = 4.2
_X_WAIT_TIME = 12
"""For each row and each byte of its type, at the start of a pass whose `x` is not yet on its way."""
_STRIP_TIMES = {1: 47, SHORT_HEIGHT: 53, MMA_ROWS: 53, 2 * MMA_ROWS: 80}
"""A multiprocessor's time for one step of a strip at each height, without decoding."""
_INSTRUCTION_TIME = 0.13
"""What each of `Strip.decoding_instructions` adds to that."""
_BANKED_GAIN = 14
"""What banked tables take off it."""
_TABLE_BYTES_PER_NANOSECOND = 72
"""How fast each warp of a block writes those, leaving out what the wait for the first weights hides."""
_COST_OF_TWO_STAGES = 0.14
_COST_OF_SHORT_COPIES = 0.44
"""Costs are shares of the time. This one is with one warp: more make longer copies, and divide it."""

_SCHEDULERS, _ENOUGH_WARPS = 4, 12
_LATENCY_IN_WARPS = 6
_COST_OF_A_MISSING_WARP = 0.01
_LOAD_OF_AN_IDLE_SCHEDULER = 0.3
"""In warps, for each scheduler that has one fewer than the busiest."""

# Reading.
_READING_START_TIME = 1400
_BYTES_PER_NANOSECOND = 3000
_COST_OF_A_REPEAT = 0.83
"""Further groups of rows find some of the weights in the L2."""
_COST_OF_READING_IN_TWO_STAGES = 0.026
_COST_OF_UNFILLED_STAGES = 0.18
USEFUL_QUEUE_BYTES = 60_000
_QUEUED_BYTE_TIME = 0.0064
"""Past those, a longer queue of copies only delays the first."""
# What is not hidden even where memory is the bound.
_UNHIDDEN_STAGES = 0.5
_UNHIDDEN_WAITS = 0.36
_UNHIDDEN_COMPUTING = 0.06

_PILING_TIME = 280
"""The cost of leaving room for a second block: behind a small kernel, some multiprocessors get two."""

# With several rows.
_CROWDING_TIME = 400
"""The cost of so many warps that they all wait for eight rows at once, and leave other kernels no registers."""
_WIDE_X_TIMES = {SHORT_HEIGHT: 0.001, MMA_ROWS: 0.0034}
"""The time for each column of `x` that a block reads in float32. Those may be more bytes than the weights."""


class _Work(NamedTuple):
    """That of the busiest multiprocessor."""

    waves: int
    together: int
    """The blocks of a wave."""
    strips: int
    steps: int
    """Each block has so many of each of its strips."""


def estimate_time(problem: Problem, gpu: Properties, tiling: RowTiling, blocks: int, run_steps: int) -> float:
    """The product's time, where `blocks` are those for each group and run."""
    (n, k), strip, groups = problem.layout.shape[-2:], tiling.strip, ceil_div(problem.rows, tiling.height)
    runs, strips = ceil_div(strip.steps_in(k), run_steps), ceil_div(ceil_div(n, strip.outputs), blocks)
    own_blocks, resident = ceil_div(blocks * groups * runs, gpu.multiprocessors), tiling.resident_blocks
    work = _Work(ceil_div(own_blocks, resident), min(own_blocks, resident), strips, run_steps)
    computing = _computing_time(problem, gpu, tiling, work)
    time = max(computing, _reading_time(problem, tiling, work) + computing * _UNHIDDEN_COMPUTING)
    time += _PILING_TIME * (own_blocks == 1 < resident and not problem.routing)
    if gpu.compute_capability >= HOPPER:
        is_crowded = not tiling.has_most_registers and 2 * blocks * groups * runs > gpu.multiprocessors
        time += _CROWDING_TIME * (is_crowded and tiling.height == MMA_ROWS)
        time += _WIDE_X_TIMES.get(tiling.height, 0) * blocks * groups * k * (problem.dtype == "float32")
    return time if runs == 1 else time + merge.estimate_time(runs, runs * problem.rows * n * WORD_BYTES)


def _reading_time(problem: Problem, tiling: RowTiling, work: _Work) -> float:
    """The time if computing kept up."""
    strip, passes = tiling.strip, ceil_div(work.steps, tiling.warps)
    repeats = 0 if problem.routing else ceil_div(problem.rows, tiling.height) - 1
    nbytes = problem.layout.shape[-2] * problem.layout.row_bytes * (1 + strip.has_gate)
    costs = _COST_OF_A_REPEAT * repeats + _COST_OF_READING_IN_TWO_STAGES * (tiling.stages == 2)
    costs += _COST_OF_SHORT_COPIES / 2 / tiling.warps
    costs += _COST_OF_UNFILLED_STAGES * (passes * tiling.warps / work.steps - 1)
    queued = max(work.together * tiling.stages * strip.stage_bytes - USEFUL_QUEUE_BYTES, 0)
    unhidden = _UNHIDDEN_STAGES * work.together * tiling.warps * _strip_time(tiling)
    unhidden += _UNHIDDEN_WAITS * passes * _wait_for_x(problem, tiling)
    return _READING_START_TIME + queued * _QUEUED_BYTE_TIME + nbytes / _BYTES_PER_NANOSECOND * (1 + costs) + unhidden


def _computing_time(problem: Problem, gpu: Properties, tiling: RowTiling, work: _Work) -> float:
    """The time if memory kept up."""
    passes, last = divmod(work.steps, tiling.warps)
    costs = _COST_OF_TWO_STAGES * (tiling.stages == 2) + _COST_OF_SHORT_COPIES / tiling.warps
    fixed, step_time = _PASS_TIME + _wait_for_x(problem, tiling), work.strips * _strip_time(tiling) * (1 + costs)

    def pass_time(warps: int) -> float:
        return fixed + warps * tiling.height * _X_ROW_TIME + _load(warps) * step_time if warps else 0

    # A block that leaves room for another lets the next kernel start early. With one strip that gains nothing.
    overlaps = gpu.compute_capability >= HOPPER and work.together < tiling.resident_blocks and work.strips > 1
    # Picks follow small kernels, so their own blocks start early, and pile onto half of the multiprocessors.
    start = (_PILED_START_TIME if problem.routing else _OVERLAPPED_START_TIME) if overlaps else _START_TIME
    if tiling.has_banked_book:
        start += work.together * banked_book.nbytes(tiling.strip.format) // (_TABLE_BYTES_PER_NANOSECOND * tiling.warps)
    return work.waves * (start + passes * pass_time(tiling.warps * work.together) + pass_time(last * work.together))


def _strip_time(tiling: RowTiling) -> float:
    decoding = _INSTRUCTION_TIME * tiling.strip.decoding_instructions - _BANKED_GAIN * tiling.has_banked_book
    return _STRIP_TIMES[tiling.height] + decoding


def _wait_for_x(problem: Problem, tiling: RowTiling) -> float:
    return 0 if tiling.looks_ahead else _X_WAIT_TIME * tiling.height * FLOAT_BYTES[problem.dtype]


def _load(warps: int) -> float:
    """The warps that `warps` cost as much as. With few, the busiest scheduler decides, and its latencies show."""
    if warps >= _ENOUGH_WARPS:
        return warps + _LOAD_OF_AN_IDLE_SCHEDULER * (-warps % _SCHEDULERS)
    return max(round_up(warps, _SCHEDULERS), _LATENCY_IN_WARPS) * (
        1 + _COST_OF_A_MISSING_WARP * (_ENOUGH_WARPS - warps)
    )
