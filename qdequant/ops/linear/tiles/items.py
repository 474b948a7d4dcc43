"""Deals out the work, which is every step of every tile of every group, counted in that order from the inside out.

It is cut into runs of equal length, and a block takes every so-many-th run. An item is what a run has of one tile.
Either a run is one whole tile, or each block has one run, and the tiles that several share are merged afterwards:

    tiles    |    0    |    1    |    2    |
    runs     |  0  |  1  |  2  |  3  |  4  |
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from qdequant.ops.linear.picks import Expert
from qdequant.ops.linear.tiles import workspace
from qdequant.ops.linear.tiles.tiling import Tiling
from qdequant.ptx import WORD_BYTES, Code, Int, Target, Variable
from qdequant.ptx.pipeline import wait_for_previous_kernel


class Item(NamedTuple):
    group: Int
    first_output: Int
    first_step: Int
    steps: Int
    share: Int
    """The item's number among those of its tile."""


class RowGroup(NamedTuple):
    expert: Expert
    rows: Int


def count_groups(code: Code, with_experts: bool) -> Int:
    if not with_experts:
        return code.number("groups")
    return code.load("global", workspace.start_of(code, "groups"), 0, WORD_BYTES)[0].uniform()


def first_position(code: Code) -> Int:
    return code.special("ctaid.x") * code.number("run_steps")


def item_at(tiling: Tiling, position: Int) -> Item:
    code = position.code
    steps, tiles, run_steps = map(code.number, ("steps", "tiles", "run_steps"))
    tile, first_step = position // steps, position % steps
    count = (steps - first_step).min(run_steps - position % run_steps)
    share = position // run_steps - (position - first_step) // run_steps
    return Item(tile // tiles, tile % tiles * tiling.outputs, first_step, count, share)


@contextlib.contextmanager
def each_item(tiling: Tiling, target: Target, with_experts: bool, code: Code) -> Iterator[Item]:
    """A loop over this block's items. It waits for the previous kernel, but only after the first item's divisions."""
    run_steps, cursor = code.number("run_steps"), Variable(first_position(code))
    with code.loop() as again_if:
        position = cursor.get()
        item = item_at(tiling, position)
        end = position + item.steps
        cursor.set((end % run_steps).equals(0).select(end + (code.special("nctaid.x") - 1) * run_steps, end))
        wait_for_previous_kernel(code, target)
        all_steps = count_groups(code, with_experts) * code.number("tiles") * code.number("steps")
        if with_experts:
            code.exit(position >= all_steps)
        yield item
        again_if(cursor.get() < all_steps)


def find_group(height: int, group: Int, with_experts: bool) -> RowGroup:
    code = group.code
    if with_experts:
        expert, rows = code.load("global", workspace.group_address(group), 0, 2 * WORD_BYTES)
        return RowGroup(Expert(expert.uniform()), rows.uniform())
    return RowGroup(Expert(code.value(Int, 0)), (code.number("rows") - group * height).min(height))
