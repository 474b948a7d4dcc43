"""Sorts the result's rows into groups by their experts. No row's result depends on its place.

Many rows get a kernel of one block, whose order differs from run to run. For a few, that launch would take longer than
for each block that prepares a row to count them all again, which `find_slot` does.
"""

from collections.abc import Callable
from typing import NamedTuple

from qdequant.ops.linear import picks
from qdequant.ops.linear.module import SHARED, product_module
from qdequant.ops.linear.tiles import workspace
from qdequant.ptx import WORD_BYTES, Code, Int, Predicate, Target, Variable
from qdequant.ptx.pipeline import let_next_kernel_start, wait_for_previous_kernel

MAX_THREADS = 1024
MAX_EXPERTS = 8192
FEW_ROWS = 256
"""Up to here, the rows find their own slots. With twice as many, that was measured to be slower."""
COUNTERS_OFFSET = 32
"""The shared memory before this is the preparing kernel's."""
_TALLY_BITS = FEW_ROWS.bit_length()
_ROWS_AT_ONCE = 4
"""The rows that a thread takes in one trip of the loop, whose loads overlap."""


class RouteKernel(NamedTuple):
    target: Target
    expert_weights: str | None
    is_pooled: bool = False

    def module_text(self) -> str:
        code = Code()
        _write_kernel(code, self)
        return product_module("rows by expert", self.target, code, MAX_THREADS)


def shared_bytes(experts: int) -> int:
    """A word for each expert, one for the ids that are out of range, and one for totals."""
    return COUNTERS_OFFSET + (experts + 2) * WORD_BYTES


def clear_counters(code: Code) -> None:
    with code.count(code.special("tid.x"), code.number("experts") + 2, code.special("ntid.x")) as number:
        code.store("shared", _counter(number), [code.value(Int, 0)], WORD_BYTES)
    code.barrier()


def find_slot(kernel: RouteKernel, row: Int) -> Int:
    """Whole blocks call it. Groups are in their experts' order, and each is recorded by its first row."""
    code, expert = row.code, picks.expert_of(row).number
    height, is_first_thread = code.number("height"), code.special("tid.x").equals(0)
    is_wanted = _is_wanted(kernel, row)
    all_groups, earlier_groups, earlier_rows = _count_around(kernel, row, expert)
    code.store("global", workspace.start_of(code, "groups"), [all_groups], WORD_BYTES, is_first_thread & row.equals(0))
    (rows,) = code.load("shared", _counter(expert), 0, WORD_BYTES)
    address, record = workspace.group_address(earlier_groups + earlier_rows // height), rows - earlier_rows
    opens_group = is_first_thread & is_wanted & (earlier_rows % height).equals(0)
    code.store("global", address, [expert, record.min(height)], 2 * WORD_BYTES, opens_group)
    return is_wanted.select(earlier_groups * height + earlier_rows, workspace.NO_SLOT)


def _count_around(kernel: RouteKernel, row: Int, expert: Int) -> list[Int]:
    """The number of all groups, of those of lower experts, and of the expert's rows before this one."""
    code = row.code
    zero, totals = code.value(Int, 0), _counter(code.number("experts") + 1)
    tallies = Variable(zero)  # all three in one word

    def count(other: Int, its_expert: Int, number: Int) -> None:
        is_counted = ~number.equals(workspace.NO_SLOT)
        opens_group = is_counted & (number % code.number("height")).equals(0)
        is_earlier_row = is_counted & its_expert.equals(expert) & (other < row)
        for i, counts in enumerate((opens_group, opens_group & (its_expert < expert), is_earlier_row)):
            tallies.set(tallies.get() + (~counts).select(zero, 1 << i * _TALLY_BITS))

    _take_numbers(code, kernel, count)
    code.fetch_and_add("shared", totals, tallies.get())
    code.barrier()
    (in_block,) = code.load("shared", totals, 0, WORD_BYTES)
    return [in_block.bits(i * _TALLY_BITS, _TALLY_BITS) for i in range(3)]


def _write_kernel(code: Code, kernel: RouteKernel) -> None:
    thread, threads, buckets = code.special("tid.x"), code.special("ntid.x"), code.number("experts") + 1
    let_next_kernel_start(code, kernel.target)
    clear_counters(code)
    wait_for_previous_kernel(code, kernel.target)

    _take_numbers(code, kernel, lambda row, expert, number: None)
    code.barrier()
    with code.count(thread, buckets, threads) as expert:
        _open_groups(expert, _counter(buckets))
    code.barrier()
    (groups,) = code.load("shared", _counter(buckets), 0, WORD_BYTES)
    code.store("global", workspace.start_of(code, "groups"), [groups], WORD_BYTES, thread.equals(0))

    def keep_slot(row: Int, expert: Int, slot: Int) -> None:
        code.store("global", workspace.word_address("slots", row), [slot], WORD_BYTES, row < code.number("rows"))

    _take_numbers(code, kernel, keep_slot)


def _counter(number: Int) -> Int:
    return number.code.value(Int, SHARED) + COUNTERS_OFFSET + number * WORD_BYTES


def _is_wanted(kernel: RouteKernel, row: Int) -> Predicate:
    exists = row < row.code.number("rows")
    if kernel.is_pooled:
        exists &= ~picks.expert_of(row).stored_at(is_pooled=True).is_negative()
    if not kernel.expert_weights:
        return exists
    return exists & ~picks.is_skipped(picks.expert_weight_of(row, kernel.expert_weights))


def _take_numbers(code: Code, kernel: RouteKernel, use: Callable[[Int, Int, Int], None]) -> None:
    """Each row takes the next number from its expert's counter, unless it is skipped. `use` gets all three."""
    threads = code.special("ntid.x")
    with code.count(code.special("tid.x"), code.number("rows"), threads * _ROWS_AT_ONCE) as first:
        rows = [first + threads * i for i in range(_ROWS_AT_ONCE)]
        wanted = [_is_wanted(kernel, row) for row in rows]
        for row, expert, is_wanted in zip(rows, [picks.expert_of(row).number for row in rows], wanted, strict=True):
            number = code.fetch_and_add("shared", _counter(expert), 1, is_wanted)
            use(row, expert, is_wanted.select(number, workspace.NO_SLOT))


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
