"""`cp.async.bulk` in one dimension, and prefetches. A copy's destination holds poison until its phase is waited for."""

import numpy as np

from ..access import Access
from ..datatypes import U32, Value
from ..instruction import Instruction, decodes
from ..mbarriers import MAX_COUNT
from ..memory import POISON_ITEMS
from ..races import LINE_BYTES
from ..threads import Registers, Step, Threads
from .mbarrier import use_barrier


def _check_sizes(sizes: Value, threads: Threads) -> Value:
    sizes = threads.spread(sizes)
    if (wrong := (sizes == 0) | (sizes % LINE_BYTES != 0)).any():
        raise threads.fault(wrong, f"expected a positive multiple of {LINE_BYTES} bytes, found {sizes[wrong][0]}")
    return sizes


def copy_in_bulk(instruction: Instruction) -> Step:
    if instruction.take("prefetch"):
        return _prefetch_in_bulk(instruction)
    if not instruction.take("shared::cta"):
        instruction.require("shared::cluster")
    for modifier in ("global", "mbarrier::complete_tx::bytes"):
        instruction.require(modifier)
    operands = instruction.operands(4 + bool(instruction.take("L2::cache_hint")))
    destination, source = instruction.address(operands[0], "shared"), instruction.address(operands[1], "global")
    size, barrier_address = instruction.source(operands[2], U32), instruction.address(operands[3], "shared")

    def run(registers: Registers, threads: Threads) -> None:
        batch, sizes = threads.batch, _check_sizes(registers[size], threads)
        if (wrong := sizes > MAX_COUNT).any():
            raise threads.fault(wrong, f"an mbarrier counts at most {MAX_COUNT} bytes, found {sizes[wrong][0]}")
        # From here on, a thread appears once for each of its lines.
        edges = np.concatenate([[0], np.cumsum(sizes // LINE_BYTES, dtype=np.intp)])
        owners = np.repeat(np.arange(len(threads)), np.diff(edges))
        offsets = (np.arange(len(owners)) - edges[owners]).astype(np.uint64) * LINE_BYTES
        copiers = threads.select(owners)
        values = batch.spaces["global"].load(threads.spread(source(registers))[owners] + offsets, LINE_BYTES, copiers)
        target = batch.shared.locate_lines(threads.spread(destination(registers))[owners] + offsets, copiers)
        batch.async_races.check_bulk_copy(target.index[:, None], copiers)
        target.items[target.index] = POISON_ITEMS[LINE_BYTES]

        for barrier, users, positions in batch.mbarriers.find(
            threads, use_barrier(barrier_address, registers, threads)
        ):
            lines = slice(edges[positions.start], edges[positions.stop])
            batch.async_races.record_copy(target.index[lines], barrier.column, batch.instruction)
            barrier.track(target.items, target.index[lines], values[lines])
            barrier.count(users, 0, -values[lines].nbytes)

    return run


def _prefetch_in_bulk(instruction: Instruction) -> Step:
    instruction.require("L2")
    instruction.require("global")
    location, operand = instruction.operands(2)
    address, size = instruction.address(location, "global"), instruction.source(operand, U32)

    def run(registers: Registers, threads: Threads) -> None:
        first = address(registers)
        for line in (first, first + _check_sizes(registers[size], threads) - LINE_BYTES):
            threads.batch.spaces["global"].touch(line, LINE_BYTES, threads, Access.PREFETCH)

    return run


@decodes("createpolicy")
def create_policy(instruction: Instruction) -> None:
    """A cache policy is only a hint, which nothing here reads."""
    for modifier in ("fractional", "L2::evict_first", "b64"):
        instruction.require(modifier)
    instruction.operands(2)


@decodes("prefetch")
def prefetch(instruction: Instruction) -> None:
    instruction.require("global")
    instruction.require("L2")
    instruction.address(instruction.operands(1)[0], "global")
