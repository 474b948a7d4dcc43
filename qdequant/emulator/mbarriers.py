"""The state of `mbarrier` objects, and the copies that their phases deliver."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from .datatypes import Value
from .ordering import Clocks, WarpOrder
from .thread_set import Indices, ThreadSet

MAX_COUNT = (1 << 20) - 1  # of arrivals, and of bytes


@dataclass
class Mbarrier:
    """One barrier. A copy counts as complete at once, but its data shows only when a wait has seen its phase end."""

    order: WarpOrder
    column: int  # in the clocks
    expected_arrivals: int
    missing_arrivals: int
    released: Clocks  # by all arrivals so far
    completed: Clocks  # by those of the phases that have ended
    missing_bytes: int = 0
    phase: int = 0
    seen_phase: int = 0
    copies: list[tuple[int, Value, Indices, Value]] = field(default_factory=list)  # each with its phase

    def count(self, threads: ThreadSet, arrivals: int, byte_change: int) -> None:
        # PTX lets nobody arrive in a phase until a wait has seen the one before it end.
        if arrivals > (self.missing_arrivals if self.seen_phase == self.phase else 0):
            raise threads.fault(True, f"more arrivals than the {self.expected_arrivals} that the mbarrier expects")
        self.missing_arrivals -= arrivals
        self.missing_bytes += byte_change
        if abs(self.missing_bytes) > MAX_COUNT:
            raise threads.fault(True, f"an mbarrier counts at most {MAX_COUNT} bytes, found {self.missing_bytes}")
        if arrivals:
            self.released = np.maximum(self.released, self.order.known[threads.warps].max(axis=0))
        if not self.missing_arrivals and not self.missing_bytes:
            self.phase += 1
            self.missing_arrivals = self.expected_arrivals
            self.completed = self.released.copy()
            self.completed[self.column] = self.order.tick()

    def track(self, items: Value, index: Indices, values: Value) -> None:
        self.copies.append((self.phase, items, index, values))

    def acquire(self, threads: ThreadSet) -> None:
        known = self.order.known
        known[threads.warps] = np.maximum(known[threads.warps], self.completed)
        self.seen_phase = self.phase
        while self.copies and self.copies[0][0] < self.phase:
            _, items, index, values = self.copies.pop(0)
            items[index] = values


class Mbarriers:
    def __init__(self, order: WarpOrder) -> None:
        self._order = order
        self._barriers: dict[int, Mbarrier] = {}

    def initialize(self, threads: ThreadSet, address: Value, count: Value) -> None:
        nothing = np.zeros_like(self._order.known[0])
        for key, run in _runs(threads, address):
            arrivals, column = int(count[run.start]), self._order.mbarrier_column(int(address[run.start]))
            self._barriers[key] = Mbarrier(self._order, column, arrivals, arrivals, nothing, nothing)

    def find(self, threads: ThreadSet, address: Value) -> Iterator[tuple[Mbarrier, ThreadSet, slice]]:
        """Each barrier with a run of threads that name it, and their positions."""
        for key, run in _runs(threads, address):
            users = threads.select(run)
            if key not in self._barriers:
                raise users.fault(True, f"the mbarrier at {int(address[run.start]):#x} is not initialized")
            yield self._barriers[key], users, run

    def have_ended(self, threads: ThreadSet, address: Value, parity: Value) -> Value:
        """Whether each thread's wait is over. It is where there is no barrier, so that the instruction can fault."""
        current = np.empty(len(threads), np.int64)
        for key, run in _runs(threads, threads.spread(address)):
            current[run] = self._barriers[key].phase % 2 if key in self._barriers else -1
        return current != parity


def _runs(threads: ThreadSet, address: Value) -> Iterator[tuple[int, slice]]:
    """The runs of neighbouring threads that name the same barrier, each with a key of its block and its address."""
    keys = threads.block << 32 | address.view(np.intp)
    edges = (np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist()
    for start, stop in pairwise([0, *edges, len(keys)]):
        yield int(keys[start]), slice(start, stop)
