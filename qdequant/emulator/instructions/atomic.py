"""Atomic read-modify-write. Threads that hit one address take turns, in the order of their ids."""

from collections.abc import Iterator

import numpy as np

from ..access import Access
from ..datatypes import ARITHMETIC_FLOATS, BITS, Type, Value
from ..floats import ENCODINGS, F32, is_pair, on_halves
from ..instruction import Function, Instruction, decodes
from ..thread_set import Indices
from ..threads import Registers, Step, Threads
from .transfer import as_flag_access, take_ordering, take_space

_UPDATES: dict[str, Function] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}


def _float_addition(kind: Type, space: str) -> Function:
    encoding = ENCODINGS[kind.name]

    def add(a: Value, b: Value) -> Value:
        return encoding.encode(encoding.decode(a) + encoding.decode(b))

    if encoding is F32 and space != "shared":
        return lambda a, b: encoding.flush(add(encoding.flush(a), encoding.flush(b)))
    return on_halves(add) if is_pair(kind) else add


def _turns(locations: Value) -> Iterator[Indices]:
    """Divides threads into rounds in which no location occurs twice."""
    order = np.argsort(locations, kind="stable")
    ordered = locations[order]
    turn = np.empty_like(order)
    turn[order] = np.arange(len(order)) - np.searchsorted(ordered, ordered)
    yield from np.split(np.argsort(turn, kind="stable"), np.cumsum(np.bincount(turn))[:-1])


@decodes("atom", "red")
def atomic(instruction: Instruction) -> Step:
    ordering = take_ordering(instruction, default="relaxed")
    space = take_space(instruction, "global", "shared")
    kind = instruction.type(*BITS, "u32", "u64", "s32", "s64", *ARITHMETIC_FLOATS)
    name = instruction.require("add") if kind.is_float else instruction.require(*_UPDATES)
    if kind.is_float:
        instruction.take("noftz")
    update = _float_addition(kind, space) if kind.is_float else _UPDATES[name]
    count = 3 if name == "cas" else 2
    if instruction.opcode == "atom":
        result, location, *operands = instruction.operands(count + 1)
    else:
        result, location, *operands = "_", *instruction.operands(count)
    read_address = instruction.address(location, space)
    sources = [instruction.source(operand, kind) for operand in operands]
    destination = instruction.destination(result, kind)

    def run(registers: Registers, threads: Threads) -> None:
        memory = threads.batch.spaces[space]
        address = threads.spread(read_address(registers))
        arguments = [threads.spread(registers[slot]).view(kind.dtype) for slot in sources]
        old = np.empty(len(threads), kind.storage)
        for members, items, index in memory.touch(address, kind.size, threads, Access.STRONG_WRITE):
            for turn in _turns(index):
                positions = turn if members is None else members[turn]
                old[positions] = found = items[index[turn]]
                new = update(found.view(kind.dtype), *[argument[positions] for argument in arguments])
                items[index[turn]] = new.view(kind.storage)
        registers[destination] = old

    # The read in a `red` acquires nothing.
    return as_flag_access(run, read_address, space, ordering, reads=instruction.opcode == "atom", writes=True)
