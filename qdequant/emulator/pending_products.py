"""The registers of `wgmma` instructions in flight. Results are there at once, so every use of them is checked."""

import numpy as np

from .datatypes import Value
from .ordering import WarpOrder
from .thread_set import Indices, ThreadSet


class PendingProducts:
    """Which group of `wgmma` uses each register, as tables by slot and warp. Each warp numbers its groups from 1."""

    def __init__(self, order: WarpOrder, slot_count: int, warp_count: int) -> None:
        self._order = order
        self._open_group = np.ones(warp_count, np.int32)
        self._finished_group = np.zeros(warp_count, np.int32)
        self._fences = np.zeros(warp_count, np.int32)
        self._writing_group = np.zeros((slot_count, warp_count), np.int32)
        self._using_group = np.zeros((slot_count, warp_count), np.int32)
        self._fences_at_write = np.zeros((slot_count, warp_count), np.int32)

    def issue(self, threads: ThreadSet, factors: Indices, accumulators: Indices) -> Value:
        """Records a `wgmma` on those slots, which come as columns. Returns each warp's group."""
        warps, slots = threads.warps, np.concatenate([factors, accumulators])
        self._check_read(threads, factors)
        unfenced = self._fences_at_write[slots, warps] == self._fences[warps]
        _refuse(threads, unfenced, "no wgmma.fence lies between this wgmma and the last write to its registers")
        groups = self._using_group[slots, warps] = self._writing_group[accumulators, warps] = self._open_group[warps]
        return groups

    def check_ordinary(self, threads: ThreadSet, reads: Indices, writes: Indices) -> None:
        warps = threads.warps
        if reads.size:
            self._check_read(threads, reads)
        if writes.size:
            in_flight = self._using_group[writes, warps] > self._finished_group[warps]
            _refuse(threads, in_flight, "it writes a register of a wgmma that has not been waited for")
            self._fences_at_write[writes, warps] = self._fences[warps]

    def fence(self, threads: ThreadSet) -> None:
        self._fences[threads.warps] += 1

    def commit(self, threads: ThreadSet) -> None:
        self._open_group[threads.warps] += 1

    def wait(self, threads: ThreadSet, groups_left: int) -> None:
        warps = threads.warps
        finished = np.maximum(self._finished_group[warps], self._open_group[warps] - 1 - groups_left)
        self._finished_group[warps] = finished
        self._order.finished_groups[warps, warps % threads.batch.warps_per_block] = finished

    def _check_read(self, threads: ThreadSet, slots: Indices) -> None:
        in_flight = self._writing_group[slots, threads.warps] > self._finished_group[threads.warps]
        _refuse(threads, in_flight, "it reads the result of a wgmma that has not been waited for")


def _refuse(threads: ThreadSet, culprits: Value, message: str) -> None:
    if culprits.any():
        raise threads.fault(np.isin(threads.warp, threads.warps[culprits.any(axis=0)]), message)
