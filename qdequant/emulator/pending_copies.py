"""Asynchronous copies to shared memory that have been issued but not yet waited for."""

from dataclasses import dataclass

import numpy as np

from .access import Access
from .async_races import AsyncRaceDetector
from .datatypes import Value
from .memory import BufferAccess
from .races import RaceDetector
from .thread_set import Indices, ThreadSet


@dataclass
class PendingCopy:
    threads: ThreadSet
    group: Indices
    target: BufferAccess
    values: Value
    instruction: str

    def select(self, positions: Indices) -> "PendingCopy":
        target = self.target._replace(index=self.target.index[positions])
        threads = self.threads.select(positions)
        return PendingCopy(threads, self.group[positions], target, self.values[positions], self.instruction)

    def deliver(self) -> None:
        self.target.items[self.target.index] = self.values


class PendingCopies:
    """A batch's copies in flight. Each thread numbers its own groups, since some may commit more than others."""

    def __init__(self, id_count: int, races: RaceDetector, async_races: AsyncRaceDetector | None) -> None:
        self._races = races
        self._async_races = async_races
        self._open_group = np.zeros(id_count, np.intp)
        self._copies: list[PendingCopy] = []

    def issue(self, threads: ThreadSet, target: BufferAccess, values: Value) -> None:
        group = self._open_group[threads.ids]
        self._copies.append(PendingCopy(threads, group, target, threads.spread(values), threads.batch.instruction))

    def prolong_writes(self) -> None:
        """Records the copies in flight as writing still: no barrier or flag ahead of a copy's wait covers it."""
        for copy in self._copies:
            size, index = copy.values.itemsize, copy.target.index
            self._races.prolong_write(size, index, copy.threads, copy.instruction)
            if self._async_races:
                self._async_races.record_ordinary(Access.WRITE, size, index, copy.threads, copy.instruction)

    def commit(self, threads: ThreadSet) -> None:
        self._open_group[threads.ids] += 1

    def wait(self, threads: ThreadSet, groups_left: int) -> None:
        """Delivers all that these threads have committed, but for their newest `groups_left` groups."""
        first_group_left = np.zeros_like(self._open_group)
        first_group_left[threads.ids] = self._open_group[threads.ids] - groups_left
        for copy in self._remove_before(first_group_left):
            copy.deliver()

    def remove(self, threads: ThreadSet) -> list[PendingCopy]:
        """All copies of these threads, committed or not, for the caller to deliver."""
        first_group_left = np.zeros_like(self._open_group)
        first_group_left[threads.ids] = self._open_group[threads.ids] + 1
        return self._remove_before(first_group_left)

    def _remove_before(self, first_group_left: Indices) -> list[PendingCopy]:
        removed, remaining = [], []
        for copy in self._copies:
            due = copy.group < first_group_left[copy.threads.ids]
            if due.all():
                removed.append(copy)
            elif due.any():
                removed.append(copy.select(np.flatnonzero(due)))
                remaining.append(copy.select(np.flatnonzero(~due)))
            else:
                remaining.append(copy)
        self._copies = remaining
        return removed
