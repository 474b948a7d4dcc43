"""A cache's device memory."""

import numpy as np

from qdequant.device import Array, Backend
from qdequant.kvcache.allocator import Copy, State
from qdequant.kvcache.layout import CacheLayout
from qdequant.kvcache.plans import TICKETS


class Storage:
    def __init__(self, backend: Backend, layout: CacheLayout) -> None:
        self._memory = memory = backend.memory
        self._workspaces: list[Array] = []
        self.pool = memory.allocate((layout.stored_pages, layout.page_bytes), np.uint8)
        self.rings = memory.allocate((layout.max_sequences, layout.ring_bytes), np.uint8)
        tickets = backend.xp.zeros((len(layout.layers), TICKETS), np.uint32)
        memory.download(tickets[0, :1])  # waits for the zeros, since the first step may come on another stream
        self.tickets = list(tickets)

    def copy_pages(self, copies: list[Copy]) -> None:
        for first, target, pages in copies:
            self.pool[target : target + pages] = self.pool[first : first + pages]

    def copy_ring(self, parent: State, child: State) -> None:
        self.rings[child.slot] = self.rings[parent.slot]

    def workspace(self, nbytes: int) -> Array:
        """Calls are ordered, so all share one. Those that it has outgrown stay, since graphs may still use them."""
        if not self._workspaces or self._workspaces[-1].nbytes < nbytes:
            self._workspaces.append(self._memory.allocate((1 << (nbytes - 1).bit_length(),), np.uint8))
        return self._workspaces[-1]
