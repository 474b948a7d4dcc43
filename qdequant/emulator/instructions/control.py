"""Barriers, fences and traps. Branches belong to `kernel`, which builds the graph."""

import numpy as np

from ..datatypes import U32
from ..instruction import BlockGate, Instruction, WarpGate, decodes
from ..threads import Registers, Step, Threads
from .transfer import SCOPES


@decodes("bar", "barrier")
def barrier(instruction: Instruction) -> Step | None:
    if instruction.take("warp"):
        instruction.require("sync")
        instruction.gate = WarpGate(instruction.source(instruction.operands(1)[0], U32), meets_anywhere=True)
        return None
    instruction.take("cta")
    instruction.take("aligned")
    if instruction.require("sync", "red") == "red":
        return _reducing_barrier(instruction)
    name, *count = [instruction.source(operand, U32) for operand in instruction.operands(1, optional=1)]
    instruction.gate = BlockGate(name, count[0] if count else None)
    return None


def _reducing_barrier(instruction: Instruction) -> Step:
    operation = instruction.require("popc", "and", "or")
    kind = instruction.type("u32" if operation == "popc" else "pred")
    result, name, operand = instruction.operands(3)
    instruction.gate = BlockGate(instruction.source(name, U32), None)
    condition = instruction.predicate(operand)
    destination = instruction.destination(result, kind)

    def run(registers: Registers, threads: Threads) -> None:
        votes = np.bincount(threads.block, threads.spread(condition(registers)))
        outcome = votes == np.bincount(threads.block) if operation == "and" else votes
        registers[destination] = outcome.astype(kind.storage)[threads.block]

    return run


@decodes("fence", "membar")
def fence(instruction: Instruction) -> Step:
    if instruction.opcode == "fence":
        instruction.take("sc", "acq_rel")
        instruction.require(*SCOPES)
    else:
        instruction.require("cta", "gl", "sys")
    instruction.operands(0)
    return lambda registers, threads: threads.batch.order.fence(threads)


@decodes("trap")
def trap(instruction: Instruction) -> Step:
    instruction.operands(0)

    def run(registers: Registers, threads: Threads) -> None:
        raise threads.fault(True, "trap")

    return run
