"""A simple model of the few-row product's time, in nanoseconds, as measured on an H100."""

from qdequant.device import HOPPER, Properties
from qdequant.ops.linear import merge
from qdequant.ops.linear.few_rows import banked_book
from qdequant.ops.linear.few_rows.tiling import RowTiling
from qdequant.ops.linear.halves import MMA_ROWS
from qdequant.ops.linear.problem import Problem
from qdequant.ptx import WORD_BYTES
from qdequant.sizes import ceil_div, round_up

_START_TIME, _OVERLAPPED_START_TIME, _PILED_START_TIME = 1900, 1300, 2100
_PASS_TIME, _X_ROW_TIME = 350, 4
_STRIP_TIMES = {1: 75, 8: 85, 16: 120}
"""A multiprocessor's time for one step of a strip, at each height."""
_LOOK_UP_TIME = 25
"""What a code book adds to a step's time with one row."""
_BANKED_GAIN = 20
"""What banked tables take off a step's time."""
_TABLE_BYTES_PER_NANOSECOND = 60
"""How fast each warp of a block writes those, leaving out what the wait for the first weights hides."""
_BYTES_PER_NANOSECOND = 3000

# With eight rows.
_CROWDING_TIME = 1200
"""The cost of so many warps that they all wait for `x` at once, and leave the kernels around them no registers."""
_WIDE_X_TIME = 0.003
"""The time for each column of `x` that a block reads in float32. Those may be more bytes than the weights."""

_SCHEDULERS, _ENOUGH_WARPS, _LATENCY_IN_WARPS = 4, 12, 7

# As shares of the time.
_COST_OF_A_MISSING_WARP = 0.015
_COST_OF_A_SHORT_PASS = 0.04
_COST_OF_SHORT_COPIES = 0.6
"""The cost with one warp. More warps make longer copies, and divide it."""
_COST_OF_TWO_STAGES = 0.08
_COST_OF_OTHER_STAGES = 0.015
"""Where memory is the bound, a longer queue of copies only delays the first, unless few warps have eight rows."""
_COMPUTING_NEVER_HIDDEN = 0.05


def estimate_time(problem: Problem, gpu: Properties, tiling: RowTiling, blocks: int, run_steps: int) -> float:
    """The product's time, where `blocks` are those for each group and run."""
    (n, k), strip, groups = problem.layout.shape[-2:], tiling.strip, ceil_div(problem.rows, tiling.height)
    runs, strips = ceil_div(strip.steps_in(k), run_steps), ceil_div(ceil_div(n, strip.outputs), blocks)
    computing = _computing_time(tiling, gpu, run_steps, strips, blocks * groups * runs, bool(problem.routing))
    reading = _reading_time(tiling, n * problem.layout.row_bytes * (1 if problem.routing else groups))
    time = max(computing, reading + computing * _COMPUTING_NEVER_HIDDEN)
    if tiling.height == MMA_ROWS and gpu.compute_capability >= HOPPER:
        time += _CROWDING_TIME * (not tiling.has_most_registers)
        time += _WIDE_X_TIME * blocks * groups * k * (problem.dtype == "float32")
    return time if runs == 1 else time + merge.estimate_time(runs, runs * problem.rows * n * WORD_BYTES)


def _reading_time(tiling: RowTiling, weight_bytes: int) -> float:
    best_stages = 3 if tiling.height == MMA_ROWS and tiling.has_most_registers else 2
    costs = _COST_OF_OTHER_STAGES * (tiling.stages != best_stages) + _COST_OF_SHORT_COPIES / 2 / tiling.warps
    return _START_TIME + weight_bytes * (1 + tiling.strip.has_gate) / _BYTES_PER_NANOSECOND * (1 + costs)


def _computing_time(
    tiling: RowTiling, gpu: Properties, steps: int, strips: int, blocks: int, with_experts: bool
) -> float:
    """The time of that many blocks with that many strips each, if memory kept up."""
    together = min(tiling.resident_blocks, ceil_div(blocks, gpu.multiprocessors))
    passes, last = divmod(steps, tiling.warps)
    costs = _COST_OF_TWO_STAGES * (tiling.stages == 2) + _COST_OF_A_SHORT_PASS * (last > 0)
    costs += _COST_OF_SHORT_COPIES / tiling.warps
    looks_up = tiling.height == 1 and tiling.strip.format.code_book is not None
    book_time = _LOOK_UP_TIME * looks_up - _BANKED_GAIN * tiling.has_banked_book
    strip_time = (_STRIP_TIMES[tiling.height] + book_time) * (1 + costs)

    def pass_time(warps: int) -> float:
        return _PASS_TIME + warps * tiling.height * _X_ROW_TIME + strips * _load(warps) * strip_time if warps else 0

    # A block that leaves room for another lets the next kernel start early. With one strip that gains nothing.
    overlaps = gpu.compute_capability >= HOPPER and together < tiling.resident_blocks and strips > 1
    # Picks follow small kernels, so their own blocks start early, and pile onto half of the multiprocessors.
    start = (_PILED_START_TIME if with_experts else _OVERLAPPED_START_TIME) if overlaps else _START_TIME
    if tiling.has_banked_book:
        start += together * banked_book.nbytes(tiling.strip.format) // (_TABLE_BYTES_PER_NANOSECOND * tiling.warps)
    waves = ceil_div(blocks, gpu.multiprocessors * tiling.resident_blocks)
    return waves * (start + passes * pass_time(tiling.warps * together) + pass_time(last * together))


def _load(warps: int) -> float:
    """The warps that `warps` cost as much as. With few, the busiest scheduler decides, and its latencies show."""
    if warps >= _ENOUGH_WARPS:
        return warps
    return max(round_up(warps, _SCHEDULERS), _LATENCY_IN_WARPS) * (
        1 + _COST_OF_A_MISSING_WARP * (_ENOUGH_WARPS - warps)
    )
