"""Which warps of a block have synchronized with which: a vector clock for each warp."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from .datatypes import Value
from .thread_set import Indices, ThreadSet

# A row for each warp of the batch, and a column for each warp of its block.
Clocks: TypeAlias = NDArray[np.int32]

_MBARRIER_COLUMNS = 64  # further barriers share them, which can only hide a race


@dataclass(frozen=True)
class FlagUse:
    """What a strong access does for the order of other accesses."""

    reads: bool
    writes: bool
    acquires: bool
    releases: bool


class WarpOrder:
    """The warps' clocks. Time counts the accesses to shared memory, from 1, so a time also tells which is meant.

    In a kernel with `mbarrier` or `wgmma`, further columns tell what a warp knows of asynchronous work, and are passed
    on along with the rest.
    """

    def __init__(self, block_count: int, warps_per_block: int, is_asynchronous: bool) -> None:
        self._now = 0
        self._warps_per_block = warps_per_block
        columns = 3 * warps_per_block + _MBARRIER_COLUMNS if is_asynchronous else warps_per_block
        shape = (block_count * warps_per_block, columns)
        # All that the column's warp did up to this time comes before what the row's warp does next.
        self.known: Clocks = np.zeros(shape, np.int32)
        # The same, where a proxy fence lies between as well.
        self.proxy_fenced = self.known[:, warps_per_block : 2 * warps_per_block]
        # How many of the column's warp's groups of `wgmma` have finished.
        self.finished_groups = self.known[:, 2 * warps_per_block : 3 * warps_per_block]
        self._mbarriers: dict[int, int] = {}  # numbered, by address
        self._known_at_fence: Clocks = np.zeros(shape, np.int32)  # which any later strong write releases
        self._seen_in_flags: Clocks = np.zeros(shape, np.int32)  # which the next fence acquires
        self._flags: dict[tuple[int, int], Clocks] = {}  # a row, by block and generic address
        self.on_publish: Callable[[], None] = lambda: None  # dates the copies in flight after what was published

    def tick(self) -> int:
        """The time of a new access."""
        self._now += 1
        return self._now

    def mbarrier_column(self, address: int) -> int:
        """The column with the time up to which that barrier's copies have been delivered."""
        return 3 * self._warps_per_block + self._mbarriers.setdefault(address, len(self._mbarriers)) % _MBARRIER_COLUMNS

    def precedes(self, times: Clocks, warps: Indices) -> NDArray[np.bool_]:
        """For rows of `times`, whether what each warp of a block did then comes before what `warps` do now."""
        is_own = np.arange(self._warps_per_block) == warps[:, None] % self._warps_per_block
        ordered: NDArray[np.bool_] = (times <= self.known[warps, : self._warps_per_block]) | is_own
        return ordered

    def meet(self, threads: ThreadSet) -> None:
        """In each block, the warps of these threads pass one barrier together."""
        self.publish(threads)
        present = np.zeros(len(self.known), bool)
        present[threads.warp] = True
        by_block = self.known.reshape(-1, self._warps_per_block, self.known.shape[1])
        rows = present.reshape(-1, self._warps_per_block, 1)
        np.copyto(by_block, (by_block * rows).max(axis=1, keepdims=True), where=rows)

    def fence(self, threads: ThreadSet) -> None:
        self.publish(threads)
        warps = np.unique(threads.warp)
        self.known[warps] = self._known_at_fence[warps] = np.maximum(self.known[warps], self._seen_in_flags[warps])

    def fence_proxy(self, threads: ThreadSet) -> None:
        if self.proxy_fenced.size:
            self.publish(threads)
            self.proxy_fenced[threads.warps] = self.known[threads.warps, : self._warps_per_block]

    def use_flags(self, threads: ThreadSet, address: Value, use: FlagUse) -> None:
        """Follows PTX's release and acquire patterns through generic addresses, in the order of the threads."""
        if use.releases:
            self.publish(threads)
        elif not self._flags and not self._known_at_fence.any():
            return
        released = self.known if use.releases else self._known_at_fence
        acquired = self.known if use.acquires else self._seen_in_flags
        for warp, location in dict.fromkeys(zip(threads.warp.tolist(), threads.spread(address).tolist(), strict=True)):
            flag = warp // self._warps_per_block, location
            if use.reads and flag in self._flags:
                acquired[warp] = np.maximum(acquired[warp], self._flags[flag])
            if use.writes:
                self._flags[flag] = np.maximum(released[warp], self._flags.get(flag, 0))

    def publish(self, threads: ThreadSet) -> None:
        """Lets these warps pass on all that they have done, but for their copies in flight."""
        self.known[threads.warp, threads.warp_in_block] = self._now
        self.on_publish()
