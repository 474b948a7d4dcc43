"""The kernel that sorts the result's rows into groups by their experts. It is one block.

The order of groups and of their rows differs from run to run, but no row's result depends on its place.
"""

from collections.abc import Callable
from typing import NamedTuple

from qdequant.ops.linear import picks
from qdequant.ops.linear.module import SHARED, product_module
from qdequant.ops.linear.tiles import workspace
from qdequant.ptx import WORD_BYTES, Code, Int, Predicate, Target
from qdequant.ptx.pipeline import let_next_kernel_start, wait_for_previous_kernel

MAX_THREADS = 1024
MAX_EXPERTS = 8192
_ROWS_AT_ONCE = 4
"""The rows that a thread takes in one trip of the loop, whose loads overlap."""


class RouteKernel(NamedTuple):
    target: Target
    expert_weights: str | None

    def module_text(self) -> str:
        code = Code()
        _write_kernel(code, self)
        return product_module("rows by expert", self.target, code, MAX_THREADS)


def shared_bytes(experts: int) -> int:
    """A word for each expert, one for the ids that are out of range, and the number of groups."""
    return (experts + 2) * WORD_BYTES


def _write_kernel(code: Code, kernel: RouteKernel) -> None:
    thread, threads, buckets = code.special("tid.x"), code.special("ntid.x"), code.number("experts") + 1
    let_next_kernel_start(code, kernel.target)
    with code.count(thread, buckets + 1, threads) as number:
        code.store("shared", _counter(number), [code.value(Int, 0)], WORD_BYTES)
    code.barrier()
    wait_for_previous_kernel(code, kernel.target)

    _take_numbers(code, kernel, lambda row, exists, number: None)
    code.barrier()
    with code.count(thread, buckets, threads) as expert:
        _open_groups(expert, _counter(buckets))
    code.barrier()
    (groups,) = code.load("shared", _counter(buckets), 0, WORD_BYTES)
    code.store("global", workspace.start_of(code, "groups"), [groups], WORD_BYTES, thread.equals(0))

    def keep_slot(row: Int, exists: Predicate, slot: Int) -> None:
        code.store("global", workspace.word_address("slots", row), [slot], WORD_BYTES, exists)

    _take_numbers(code, kernel, keep_slot)


def _counter(number: Int) -> Int:
    return number.code.value(Int, SHARED) + number * WORD_BYTES


def _take_numbers(code: Code, kernel: RouteKernel, use: Callable[[Int, Predicate, Int], None]) -> None:
    """Each row takes the next number from its expert's counter, unless it is skipped."""
    threads, count = code.special("ntid.x"), code.number("rows")
    with code.count(code.special("tid.x"), count, threads * _ROWS_AT_ONCE) as first:
        rows = [first + threads * i for i in range(_ROWS_AT_ONCE)]
        wanted = [row < count for row in rows]
        if kernel.expert_weights:
            weights = [picks.expert_weight_of(row, kernel.expert_weights) for row in rows]
            wanted = [exists & ~picks.is_skipped(weight) for exists, weight in zip(wanted, weights, strict=True)]
        for row, expert, is_wanted in zip(rows, [picks.expert_of(row) for row in rows], wanted, strict=True):
            number = code.fetch_and_add("shared", _counter(expert.number), 1, is_wanted)
            use(row, row < count, is_wanted.select(number, workspace.NO_SLOT))


def _open_groups(expert: Int, group_counter: Int) -> None:
    """Gives an expert enough groups for the rows that were counted. Its counter then starts at their first slot."""
    code, height = expert.code, expert.code.number("height")
    (rows,) = code.load("shared", _counter(expert), 0, WORD_BYTES)
    groups = (rows + height - 1) // height
    first = code.fetch_and_add("shared", group_counter, groups)
    code.store("shared", _counter(expert), [first * height], WORD_BYTES)
    with code.count(code.value(Int, 0), groups, 1) as i:
        code.store(
            "global", workspace.group_address(first + i), [expert, (rows - i * height).min(height)], 2 * WORD_BYTES
        )
