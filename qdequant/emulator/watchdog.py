"""Tells an endless loop from a long one."""

import hashlib
from dataclasses import dataclass, field

import numpy as np

from .flow import BasicBlock
from .scheduler import SchedulerSnapshot, ThreadScheduler
from .steering import find_steering

# The bound for a loop that never repeats its state, such as one whose counter steps over its limit. The project's
# kernels take some tens of thousands for a batch, and this many take seconds.
MAX_INSTRUCTIONS = 1 << 22


@dataclass
class _Checkpoint:
    snapshots: list[SchedulerSnapshot]
    memory_digest: bytes | None
    visited_since: set[BasicBlock] = field(default_factory=set)


class Watchdog:
    """Threads that are back where they were, with all that steers them unchanged, will go round for ever.

    The checkpoint moves on at doubling intervals, so that a cycle of any length is found.
    """

    def __init__(self) -> None:
        self._rounds = 0
        self._checkpoint = _Checkpoint([], None)

    def inspect(self, schedulers: list[ThreadScheduler]) -> None:
        """Raises if the schedulers are in an endless loop. Call it after each round."""
        if sum(scheduler.instruction_count for scheduler in schedulers) > MAX_INSTRUCTIONS:
            raise schedulers[0].loop_error(
                f"endless loop, probably: still running after {MAX_INSTRUCTIONS:,} instructions"
            )
        self._rounds += 1
        checkpoint, snapshots = self._checkpoint, [scheduler.snapshot() for scheduler in schedulers]
        checkpoint.visited_since.update(*(scheduler.visited for scheduler in schedulers))
        steering = find_steering(checkpoint.visited_since)
        digest = None
        if _are_alike(checkpoint.snapshots, snapshots, steering.registers):
            if not steering.uses_memory:
                raise schedulers[0].loop_error("endless loop: nothing that decides its branches changes")
            # Memory may be large, so it is read only once all else repeats.
            digest = _digest_memory(schedulers)
            if digest == checkpoint.memory_digest:
                raise schedulers[0].loop_error("endless loop: it waits for memory that no running thread changes")
        if self._rounds.bit_count() == 1 or (digest and not checkpoint.memory_digest):
            self._checkpoint = _Checkpoint(snapshots, digest)


def _are_alike(earlier: list[SchedulerSnapshot], later: list[SchedulerSnapshot], slots: set[int]) -> bool:
    return len(earlier) == len(later) and all(
        a.places == b.places and all(np.all(a.registers[slot] == b.registers[slot]) for slot in slots)
        for a, b in zip(earlier, later, strict=True)
    )


def _digest_memory(schedulers: list[ThreadScheduler]) -> bytes:
    digest = hashlib.sha256()
    for space in dict.fromkeys(space for scheduler in schedulers for space in scheduler.batch.spaces.values()):
        for buffer in space.writable_buffers():
            digest.update(buffer.data)
    return digest.digest()
