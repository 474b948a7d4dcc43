"""A cache's device memory."""

from collections.abc import Iterable

import numpy as np

from qdequant.device import Array, Backend
from qdequant.kvcache.layout import CacheLayout
from qdequant.kvcache.plans import TICKETS
from qdequant.kvcache.pools import PageCopy


class Storage:
    """Each group has a pool, and overflow pages for as long as a step needs more than the pool has."""

    def __init__(self, backend: Backend, layout: CacheLayout) -> None:
        self._memory = memory = backend.memory
        self._workspaces: list[Array] = []
        self.pools = [memory.allocate((group.pool_pages, group.page_bytes), np.uint8) for group in layout.groups]
        self.overflow = [pool[:0] for pool in self.pools]
        # Zeros make a harmless centre for a sequence whose first positions are never appended.
        self.slots = backend.xp.zeros((layout.settings.max_sequences, layout.slot_bytes), np.uint8)
        tickets = backend.xp.zeros((len(layout.layers), TICKETS), np.uint32)
        memory.download(tickets[0, :1])  # waits for the zeros, since the first step may come on another stream
        self.tickets = list(tickets)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.pools, *self.overflow, self.slots))

    def fit_overflow(self, sizes: Iterable[int]) -> None:
        """Gives each group from that many overflow pages to twice as many. They may move: the tables point to them."""
        for group, (pages, old) in enumerate(zip(sizes, self.overflow, strict=True)):
            if not pages <= len(old) <= 2 * pages:
                overflow = self._memory.allocate((pages, old.shape[1]), np.uint8)
                self._memory.copy(overflow[: len(old)], old[:pages])
                self._memory.hold_for_queued_work(old)
                self.overflow[group] = overflow

    def pages(self, group: int, first: int, count: int = 1) -> Array:
        pool = self.pools[group]
        return (pool[first:] if first < len(pool) else self.overflow[group][first - len(pool) :])[:count]

    def copy_pages(self, copies: list[PageCopy]) -> None:
        for group, source, target, count in copies:
            self._memory.copy(self.pages(group, target, count), self.pages(group, source, count))

    def copy_slot(self, source: int, target: int) -> None:
        self._memory.copy(self.slots[target], self.slots[source])

    def workspace(self, nbytes: int) -> Array:
        """Working memory that all calls share, as they are ordered. Outgrown arrays stay: graphs may still use them."""
        if not self._workspaces or self._workspaces[-1].nbytes < nbytes:
            self._workspaces.append(self._memory.allocate((1 << (nbytes - 1).bit_length(),), np.uint8))
        return self._workspaces[-1]
