"""`cp.async`. From its issue until the wait that covers it, a copy's destination holds poison."""

import numpy as np

from ..access import Access
from ..datatypes import PRED, U32, Value, parse_integer
from ..errors import EmulatorError
from ..instruction import Instruction, Reader, decodes
from ..memory import ITEMS, POISON_ITEMS
from ..threads import Registers, Step, Threads
from .bulk_copy import copy_in_bulk
from .mbarrier import arrive_after_copies
from .transfer import PREFETCH_HINTS


@decodes("cp")
def copy_asynchronously(instruction: Instruction) -> Step:
    instruction.require("async")
    if instruction.take("bulk"):
        return copy_in_bulk(instruction)
    if instruction.take("mbarrier"):
        return arrive_after_copies(instruction)
    action = instruction.require("ca", "cg", "commit_group", "wait_group", "wait_all")
    if action in ("ca", "cg"):
        return _issue(instruction, sizes=(4, 8, 16) if action == "ca" else (16,))
    operands = instruction.operands(1 if action == "wait_group" else 0)
    groups_left = parse_integer(operands[0]) if operands else 0

    def run(registers: Registers, threads: Threads) -> None:
        if action != "wait_group":
            threads.batch.pending_copies.commit(threads)
        if action != "commit_group":
            threads.batch.pending_copies.wait(threads, groups_left)

    return run


def _issue(instruction: Instruction, sizes: tuple[int, ...]) -> Step:
    instruction.require("shared", "shared::cta")
    instruction.require("global")
    instruction.take(*PREFETCH_HINTS)
    operands = instruction.operands(3, optional=1)
    size = parse_integer(operands[2])
    if size not in sizes:
        raise EmulatorError(f"expected a size among {sizes}, found {size}")
    destination, source = instruction.address(operands[0], "shared"), instruction.address(operands[1], "global")
    source_size = _source_size(instruction, operands[-1], size)

    def run(registers: Registers, threads: Threads) -> None:
        values = _load_prefixes(source(registers), source_size(registers), size, threads)
        (target,) = threads.batch.spaces["shared"].touch(destination(registers), size, threads, Access.WRITE)
        target.items[target.index] = POISON_ITEMS[size]
        threads.batch.pending_copies.issue(threads, target, values)

    return run


def _source_size(instruction: Instruction, operand: str, size: int) -> Reader:
    """Reads the bytes to copy from the last operand: either their number, or a predicate that says to read none."""
    if instruction.is_predicate(operand):
        ignored = instruction.source(operand, PRED)
        return lambda registers: np.where(registers[ignored], 0, size)
    slot = instruction.source(operand, U32)
    return lambda registers: registers[slot]


def _load_prefixes(address: Value, lengths: Value, size: int, threads: Threads) -> Value:
    """Items of `size` bytes that are zeros after the first `lengths`. Like compute-sanitizer, checks all or none."""
    memory = threads.batch.spaces["global"]
    if np.all(lengths == size):
        return memory.load(address, size, threads)
    address, lengths = threads.spread(address), threads.spread(lengths)
    if np.any(lengths > size):
        raise threads.fault(lengths > size, f"the source size exceeds the copy's {size} bytes")
    values = np.zeros(len(threads), ITEMS[size])
    if (readers := np.flatnonzero(lengths)).size:
        values[readers] = memory.load(address[readers], size, threads.select(readers))
    values.view(np.uint8).reshape(-1, size)[np.arange(size) >= lengths[:, None]] = 0
    return values
