"""Where blocks share a tile's steps: how each leaves its sums, and the kernel that adds them up and finishes them.

Steps are counted through all tiles, and cut into runs of `run_steps`. A tile's shares are the runs that meet it. Sums
lie as float32 pairs of an upper and a lower row's: by share, then by row of the result, then by column.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from qdequant.device import Properties
from qdequant.ops.linear.epilogue import PAIR_BYTES, Epilogue, Sums
from qdequant.ops.linear.launches import KernelLaunch, launch_of, target_for
from qdequant.ops.linear.module import product_module
from qdequant.ops.linear.problem import Finish, Problem
from qdequant.ptx import VECTOR_BYTES, Code, Float, Int, Long, Target, Variable
from qdequant.ptx.pipeline import let_next_kernel_start, wait_for_previous_kernel
from qdequant.sizes import ceil_div

_THREADS = 256
_THREAD_PAIRS = VECTOR_BYTES // PAIR_BYTES
_SHARES_AT_ONCE = 8
"""The shares whose loads overlap."""
_BLOCKS_WITH_LORA = 3
"""On a multiprocessor. Left alone, ptxas would load all of B at once, into so many registers that only one fits."""
_START_TIME, _SHARE_TIME, _BYTES_PER_NANOSECOND = 1000, 60, 1900


class MergeKernel(NamedTuple):
    target: Target
    finish: Finish
    stores_pairs: bool

    def module_text(self) -> str:
        code = Code()
        _write_kernel(code, self)
        blocks = _BLOCKS_WITH_LORA if self.finish.rank else 1
        return product_module("sums of shared tiles", self.target, code, _THREADS, blocks, finish=self.finish)


def estimate_time(shares: int, nbytes: int) -> float:
    """What merging adds to a product, in nanoseconds of an H100."""
    return _START_TIME + shares * _SHARE_TIME + nbytes / _BYTES_PER_NANOSECOND


def plan_merge(problem: Problem, gpu: Properties, row_pairs: int) -> KernelLaunch:
    target, blocks = target_for(gpu), ceil_div(problem.rows * row_pairs, _THREADS * _THREAD_PAIRS)
    return launch_of(MergeKernel(target, problem.finish, problem.stores_pairs), target, blocks, _THREADS)


def leave_sums(share: Int, pair: Int, batch: Sequence[Sums]) -> None:
    for sums in batch:
        address = _address(share, sums.row, pair)
        share.code.store("global", address, sums.values, PAIR_BYTES, sums.exists)


def _address(share: Int, row: Int, pair: Int) -> Long:
    """The address of one share's pair of sums. All sums fit the scratch, so their offsets fit 32 bits."""
    code = share.code
    row_bytes = code.number("tiles") * code.number("tile_pairs") * PAIR_BYTES
    first = share * code.number("rows") * row_bytes + pair * PAIR_BYTES
    return code.pointer("workspace") + code.parameter("partials_at") + (row * row_bytes + first).widen()


def _count_shares(tile: Int) -> Int:
    steps, run_steps = tile.code.number("steps"), tile.code.number("run_steps")
    return (tile * steps + steps - 1) // run_steps - tile * steps // run_steps + 1


def _write_kernel(code: Code, kernel: MergeKernel) -> None:
    let_next_kernel_start(code, kernel.target)
    tiles, tile_pairs = code.number("tiles"), code.number("tile_pairs")
    number = (code.special("ctaid.x") * _THREADS + code.special("tid.x")) * _THREAD_PAIRS
    row, pair = number // (tiles * tile_pairs), number % (tiles * tile_pairs)
    shares = _count_shares(row // code.number("height") * tiles + pair // tile_pairs)
    own, share_bytes = _address(code.value(Int, 0), row, pair), code.number("rows") * tiles * tile_pairs * PAIR_BYTES
    with code.when(shares >= 1):  # which always holds, but keeps ptxas from putting the divisions after the wait
        wait_for_previous_kernel(code, kernel.target)
    code.exit(row >= code.number("rows"))

    totals = [Variable(code.value(Float, 0)) for _ in range(2 * _THREAD_PAIRS)]

    def add_shares(first: Int) -> None:
        batch = [first + i for i in range(_SHARES_AT_ONCE)]
        loaded = [code.load_or_zero("global", own + i.times(share_bytes), 0, VECTOR_BYTES, i < shares) for i in batch]
        for total, words in zip(totals, zip(*loaded, strict=True), strict=True):
            total.set(functools.reduce(Float.__add__, (word.as_float() for word in words), total.get()))

    # The last batch, often the only one, is outside the loop, so that the epilogue's loads overlap with its own.
    last = (shares - 1) // _SHARES_AT_ONCE * _SHARES_AT_ONCE
    with code.count(code.value(Int, 0), last, _SHARES_AT_ONCE) as first:
        add_shares(first)
    add_shares(last)
    _write_results(kernel, row, pair, [total.get() for total in totals])


def _write_results(kernel: MergeKernel, row: Int, first_pair: Int, totals: Sequence[Float]) -> None:
    code, columns, finished = row.code, 1 if kernel.finish.has_gate_weights else 2, []
    for i in range(_THREAD_PAIRS):
        column = (first_pair + i) * columns
        epilogue = Epilogue(kernel.finish, code.value(Int, 0), column, columns, kernel.stores_pairs)
        (sums,) = epilogue.expanded([Sums(row, column < code.number("n"), totals[2 * i : 2 * i + 2])])
        finished.append((epilogue, sums, epilogue.results(sums)))
    for epilogue, sums, values in finished:
        epilogue.store(sums, values)
