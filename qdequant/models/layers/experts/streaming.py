"""A long step picks nearly every expert, so the copy engine brings each layer's missing ones ahead of its products.

They go to two banks, which are borrowed from the pool's coldest slots. Any expert there that decoding has lately
picked is brought back afterwards.

    bus   │ layer 0 to bank 0 │ layer 1 to bank 1 │ layer 2 to bank 0 │
    GPU                       │ layer 0 │         │ layer 1 │         │ layer 2 │
"""

from collections.abc import Callable, Sequence

import numpy as np

from qdequant.device import Array
from qdequant.device.memory import DeviceMemory
from qdequant.models.layers.experts.pool import NONE, HostLayer, Integers, Pool, slots_of

BANKS = 2


class Stream:
    """One pass over the `layers`, in their order. The pool must have `BANKS` slots for each expert of a layer."""

    def __init__(self, memory: DeviceMemory, pool: Pool, layers: Sequence[HostLayer]) -> None:
        self._memory, self._pool, self._layers = memory, pool, layers
        self._before = pool.occupancy()
        self._owners = owners = self._before.owners.copy()
        banks = self._borrow_banks(owners, self._before.coldest)
        pool.assign(owners)
        slots, self._missing = slots_of(owners, len(pool.slots)), list[tuple[Integers, Integers]]()
        for number, layer in enumerate(layers):
            experts = np.flatnonzero(slots[layer.numbers] == NONE).astype(np.int32)
            slots[layer.first_expert + experts] = bank = banks[number % BANKS, : len(experts)]
            self._missing.append((experts, bank))
        self._slots = memory.upload_to_scratch(slots)
        self._arrivals: dict[int, Callable[[], None]] = {}
        self._num_started = 0

    def slots_for(self, layer: HostLayer) -> Array:
        """Call it once the products of all earlier layers are queued. The stream then waits for this one's experts."""
        number = self._layers.index(layer)
        while self._num_started < min(number + BANKS, len(self._layers)):
            copies = self._pool.copies(self._layers[self._num_started], *self._missing[self._num_started])
            self._arrivals[self._num_started] = self._memory.copy_aside(copies)
            self._num_started += 1
        self._arrivals.pop(number)()
        return self._slots[layer.numbers]

    def close(self) -> None:
        for wait in self._arrivals.values():  # after an error, copies may still be on their way
            wait()
        owners, copies = self._before.owners, []
        is_wanted = self._before.is_in_use & (self._owners == NONE)
        for layer in self._pool.layers:
            slots = np.flatnonzero(is_wanted & (owners >= layer.numbers.start) & (owners < layer.numbers.stop))
            copies += self._pool.copies(layer, owners[slots] - layer.first_expert, slots.astype(np.int32))
        self._memory.copy_aside(copies)()
        self._pool.assign(np.where(is_wanted, owners, self._owners))

    def _borrow_banks(self, owners: Integers, coldest: Integers) -> Integers:
        """Empties the fewest slots that will do. Each of those may add to what a layer is missing."""
        size = 0
        while True:
            is_missing = slots_of(owners, len(self._pool.slots)) == NONE
            if (needed := max(int(is_missing[layer.numbers].sum()) for layer in self._layers)) <= size:
                return coldest[: BANKS * size].reshape(BANKS, size)
            size = needed
            owners[coldest[: BANKS * size]] = NONE
