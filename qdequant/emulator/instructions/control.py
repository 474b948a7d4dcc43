"""Barriers, fences, traps and launch control. Branches belong to `kernel`, which builds the graph."""

import numpy as np

from ..datatypes import U32, parse_integer
from ..errors import EmulatorError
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
def fence(instruction: Instruction) -> Step | None:
    instruction.operands(0)
    if instruction.opcode == "membar":
        instruction.require("cta", "gl", "sys")
    elif instruction.take("proxy"):
        instruction.require("async")
        if instruction.take("shared::cta", "global") == "global":
            return None
        return lambda registers, threads: threads.batch.order.fence_proxy(threads)
    elif instruction.take("mbarrier_init"):
        instruction.require("release")
        instruction.require("cluster")
        return None
    else:
        instruction.take("sc", "acq_rel")
        instruction.require(*SCOPES)
    return lambda registers, threads: threads.batch.order.fence(threads)


@decodes("griddepcontrol")
def control_dependent_launch(instruction: Instruction) -> Step | None:
    instruction.operands(0)

    def wait(registers: Registers, threads: Threads) -> None:
        threads.batch.is_ahead_of_wait[threads.ids] = False

    return wait if instruction.require("wait", "launch_dependents") == "wait" else None


@decodes("setmaxnreg")
def set_register_limit(instruction: Instruction) -> None:
    instruction.require("inc", "dec")
    for modifier in ("sync", "aligned", "u32"):
        instruction.require(modifier)
    if (count := parse_integer(instruction.operands(1)[0])) not in range(24, 257, 8):
        raise EmulatorError(f"expected a multiple of 8 from 24 to 256, found {count}")


@decodes("trap")
def trap(instruction: Instruction) -> Step:
    instruction.operands(0)

    def run(registers: Registers, threads: Threads) -> None:
        raise threads.fault(True, "trap")

    return run
