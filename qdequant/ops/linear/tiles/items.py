"""Finds what an item stands for. Its number counts the splits first, then the tiles, then the groups."""

from typing import NamedTuple

from qdequant.ops.linear.picks import Expert
from qdequant.ops.linear.strip import warp
from qdequant.ops.linear.tiles import workspace
from qdequant.ops.linear.tiles.tiling import Tiling
from qdequant.ptx import WORD_BYTES, Code, Int


class Item(NamedTuple):
    group: Int
    first_output: Int
    """This warp's."""
    first_step: Int
    steps: Int


class Group(NamedTuple):
    expert: Expert
    rows: Int


def count_items(code: Code, with_experts: bool) -> Int:
    groups = code.number("groups")
    if with_experts:
        (groups,) = code.load("global", workspace.start_of(code, "groups"), 0, WORD_BYTES)
        groups = groups.shuffle("idx", 0)
    return groups * code.number("tiles") * code.number("splits")


def find_item(tiling: Tiling, number: Int) -> Item:
    code = number.code
    splits, tiles = code.number("splits"), code.number("tiles")
    first_output = number // splits % tiles * tiling.outputs + warp(code) * tiling.warp_outputs
    return Item(number // splits // tiles, first_output, *(number % splits).share_of(code.number("steps"), splits))


def find_group(tiling: Tiling, group: Int, with_experts: bool) -> Group:
    code = group.code
    if with_experts:
        expert, rows = code.load("global", workspace.group_address(group), 0, 2 * WORD_BYTES)
        return Group(Expert(expert.shuffle("idx", 0)), rows.shuffle("idx", 0))
    return Group(Expert(code.value(Int, 0)), (code.number("rows") - group * tiling.height).min(tiling.height))
