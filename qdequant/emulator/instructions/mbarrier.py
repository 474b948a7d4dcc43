"""`mbarrier`. A wait is a gate, so it always succeeds, and threads that would spin cost nothing."""

from collections.abc import Callable

import numpy as np

from ..access import Access
from ..datatypes import PRED, U32, U64, Value
from ..instruction import Instruction, PhaseGate, Reader, decodes
from ..mbarriers import MAX_COUNT
from ..races import LINE_BYTES
from ..threads import Registers, Step, Threads

_BYTES = 8


def _take_type(instruction: Instruction) -> None:
    instruction.require("shared", "shared::cta")
    instruction.require("b64")


def use_barrier(address: Reader, registers: Registers, threads: Threads) -> Value:
    """The barrier's address for each thread. The use is a strong read, and so must be ordered after `mbarrier.init`."""
    location = address(registers)
    if location.ndim:
        # One thread can stand for the like ones in its warp.
        namers = np.flatnonzero(np.diff(threads.warp << 32 | location.view(np.intp), prepend=-1))
        threads.batch.spaces["shared"].touch(location[namers], _BYTES, threads.select(namers), Access.STRONG_READ)
    else:
        threads.batch.spaces["shared"].touch(location, _BYTES, threads.leaders, Access.STRONG_READ)
    return threads.spread(location)


def _initialize(instruction: Instruction) -> Step:
    location, operand = instruction.operands(2)
    address, slot = instruction.address(location, "shared"), instruction.source(operand, U32)

    def run(registers: Registers, threads: Threads) -> None:
        location, count = threads.spread(address(registers)), threads.spread(registers[slot])
        if (wrong := (count < 1) | (count > MAX_COUNT)).any():
            raise threads.fault(wrong, f"expected a count of 1 to {MAX_COUNT}, found {count[wrong][0]}")
        threads.batch.spaces["shared"].store(location, U64.poison, threads, Access.WRITE)
        threads.batch.mbarriers.initialize(threads, location, count)

    return run


def _arrive(instruction: Instruction) -> Step:
    state, location, *operand = instruction.operands(3 if instruction.take("expect_tx") else 2)
    address = instruction.address(location, "shared")
    expected_bytes = instruction.source(operand[0] if operand else "0", U32)
    destination = instruction.destination(state, U64)

    def run(registers: Registers, threads: Threads) -> None:
        location, sizes = use_barrier(address, registers, threads), threads.spread(registers[expected_bytes])
        threads.batch.order.publish(threads)
        for barrier, users, positions in threads.batch.mbarriers.find(threads, location):
            barrier.count(users, len(users), int(sizes[positions].sum()))
        registers[destination] = U64.poison  # only waits without `.parity` can read a state

    return run


def _wait(instruction: Instruction) -> Step:
    instruction.require("parity")
    result, location, operand = instruction.operands(3)
    address, parity = instruction.address(location, "shared"), instruction.source(operand, U32)
    destination = instruction.destination(result, PRED)
    instruction.gate = PhaseGate(address, parity)
    instruction.uses_memory = False  # as its result is always the same

    def run(registers: Registers, threads: Threads) -> None:
        if np.any(wrong := registers[parity] > 1):
            raise threads.fault(wrong, "expected a parity of 0 or 1")
        for barrier, users, _ in threads.batch.mbarriers.find(threads, use_barrier(address, registers, threads)):
            barrier.acquire(users)
        registers[destination] = np.True_

    return run


_ACTIONS: dict[str, Callable[[Instruction], Step]] = {
    "init": _initialize,
    "arrive": _arrive,
    "try_wait": _wait,
    "test_wait": _wait,
}


@decodes("mbarrier")
def mbarrier(instruction: Instruction) -> Step:
    _take_type(instruction)
    return _ACTIONS[instruction.require(*_ACTIONS)](instruction)


def arrive_after_copies(instruction: Instruction) -> Step:
    """`cp.async.mbarrier.arrive.noinc` hands the threads' copies in flight over to the barrier."""
    instruction.require("arrive")
    instruction.require("noinc")
    _take_type(instruction)
    address = instruction.address(instruction.operands(1)[0], "shared")

    def run(registers: Registers, threads: Threads) -> None:
        batch, location = threads.batch, use_barrier(address, registers, threads)
        copies = batch.pending_copies.remove(threads)
        batch.order.publish(threads)
        for barrier, users, _ in batch.mbarriers.find(threads, location):
            id_range = users.ids[[0, -1]] + [0, 1]
            for copy in copies:
                part = slice(*copy.threads.ids.searchsorted(id_range))
                index = copy.target.index[part]
                barrier.track(copy.target.items, index, copy.values[part])
                if copy.values.itemsize == LINE_BYTES:
                    batch.async_races.record_copy(index, barrier.column, copy.instruction)
            barrier.count(users, len(users), 0)

    return run
