"""Exchanges between the lanes of a warp."""

import numpy as np

from ..datatypes import PRED, U32, Value
from ..instruction import Function, Instruction, WarpGate, decodes
from ..thread_set import WARP_SIZE
from ..threads import Registers, Step, Threads

_ALL_LANES = 0xFFFFFFFF


def _wait_for_members(instruction: Instruction, operand: str) -> Function:
    """Gates the instruction on its member mask, and returns the function that reads and checks the mask."""
    instruction.require("sync")
    slot = instruction.source(operand, U32)
    instruction.gate = WarpGate(slot)

    def members(registers: Registers, threads: Threads) -> Value:
        mask = registers[slot]
        if not _names_all_lanes(mask) and np.any(outside := mask >> threads.lane & 1 == 0):
            raise threads.fault(outside, "the thread is not in its own member mask")
        return mask

    return members


def _names_all_lanes(mask: Value) -> bool:
    return mask.ndim == 0 and int(mask) == _ALL_LANES


def _source_lanes(mode: str, lane: Value, operand: Value, bounds: Value) -> tuple[Value, Value]:
    """The lane that each thread reads, and whether the one it asked for was in range."""
    operand, segment_mask = operand & 31, bounds >> 8 & 31
    first = lane & segment_mask
    limit = first | bounds & 31 & ~segment_mask
    if mode == "up":
        wanted, in_range = lane - operand, lane >= limit + operand
    else:
        wanted = (
            lane + operand if mode == "down" else lane ^ operand if mode == "bfly" else first | operand & ~segment_mask
        )
        in_range = wanted <= limit
    return np.where(in_range, wanted, lane), in_range


@decodes("shfl")
def shuffle(instruction: Instruction) -> Step:
    mode = instruction.require("up", "down", "bfly", "idx")
    instruction.require("b32")
    results, *operands, mask = instruction.operands(5)
    members = _wait_for_members(instruction, mask)
    data, operand, bounds = (instruction.source(operand, U32) for operand in operands)
    value_name, _, flag_name = results.partition("|")
    destination, flag = instruction.destination(value_name, U32), instruction.destination(flag_name or "_", PRED)

    def run(registers: Registers, threads: Threads) -> None:
        mask, values = members(registers, threads), threads.spread(registers[data])
        source, in_range = _source_lanes(mode, threads.lane, registers[operand], registers[bounds])
        if threads.in_whole_warps and _names_all_lanes(mask):
            registers[destination] = values.take(np.arange(len(threads)) - threads.lane + source)
        else:
            # Reading a lane that takes no part is undefined.
            by_id = np.full(threads.batch.id_count, U32.poison)
            by_id[threads.ids] = values
            registers[destination] = np.where(mask >> source & 1, by_id[threads.warp * WARP_SIZE + source], U32.poison)
        registers[flag] = in_range

    return run


@decodes("vote")
def vote(instruction: Instruction) -> Step:
    mode = instruction.require("all", "any", "uni", "ballot")
    kind = instruction.type("b32" if mode == "ballot" else "pred")
    result, operand, mask = instruction.operands(3)
    members, condition = _wait_for_members(instruction, mask), instruction.predicate(operand)
    destination = instruction.destination(result, kind)
    tallies: dict[str, Function] = {
        "ballot": lambda ayes, noes: ayes,
        "any": lambda ayes, noes: ayes != 0,
        "all": lambda ayes, noes: noes == 0,
        "uni": lambda ayes, noes: (ayes == 0) | (noes == 0),
    }

    def run(registers: Registers, threads: Threads) -> None:
        mask, holds = members(registers, threads), condition(registers)
        ayes, noes = (threads.lanes_by_warp(side)[threads.warp] & mask for side in (holds, ~holds))
        registers[destination] = tallies[mode](ayes, noes)

    return run


@decodes("redux")
def reduce_over_lanes(instruction: Instruction) -> Step:
    instruction.require("max")
    kind = instruction.type("u32")
    result, operand, mask = instruction.operands(3)
    members, source = _wait_for_members(instruction, mask), instruction.source(operand, kind)
    destination = instruction.destination(result, kind)

    def run(registers: Registers, threads: Threads) -> None:
        mask, values = members(registers, threads), threads.spread(registers[source])
        team = threads.warp
        if not _names_all_lanes(mask):
            team = np.unique(team << WARP_SIZE | mask, return_inverse=True)[1]
        largest = np.zeros(team.max() + 1, kind.storage)
        np.maximum.at(largest, team, values)
        registers[destination] = largest[team]

    return run


@decodes("elect")
def elect(instruction: Instruction) -> Step:
    """Elects the highest lane. Any will do, and a kernel that counts on the lowest should fail here."""
    results, mask = instruction.operands(2)
    members, (lane_name, _, flag_name) = _wait_for_members(instruction, mask), results.partition("|")
    lane, flag = instruction.destination(lane_name, U32), instruction.destination(flag_name, PRED)

    def run(registers: Registers, threads: Threads) -> None:
        highest = (np.frexp(members(registers, threads))[1] - 1).astype(np.uint32)
        registers[lane], registers[flag] = highest, threads.lane == highest

    return run


@decodes("activemask")
def active_mask(instruction: Instruction) -> Step:
    destination = instruction.destination(instruction.operands(1)[0], instruction.type("b32"))

    def run(registers: Registers, threads: Threads) -> None:
        registers[destination] = threads.lanes_by_warp(True)[threads.warp]

    return run
