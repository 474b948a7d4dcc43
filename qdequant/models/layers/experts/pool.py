"""The cache's slots on the device, and which expert each holds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from qdequant.device import Array
from qdequant.device.memory import DeviceMemory
from qdequant.models.checkpoint.weights import Resident
from qdequant.models.layers.experts.plan import LayerSize
from qdequant.ops.linear.call import ExpertPool
from qdequant.structs import Struct

NONE = -1
HALF_LIFE = 2**16
"""The time in which an expert's score halves, in units of a priority. look_up.cu explains those."""
_NEVER_USED = -(2**61)
TOTALS = Struct("Totals", clock=np.int64, hits=np.int64, misses=np.int64)

Integers = npt.NDArray[np.int32]


class HostLayer(NamedTuple):
    size: LayerSize
    first_expert: int
    """Experts are numbered through all layers."""
    host: Resident
    """Each expert's matrices in turn, as they lie in a slot."""

    @property
    def numbers(self) -> slice:
        return slice(self.first_expert, self.first_expert + self.size.experts)


class Occupancy(NamedTuple):
    owners: Integers
    """Each slot's expert."""
    coldest: Integers
    """The slots, in the order of their eviction."""
    is_in_use: npt.NDArray[np.bool_]
    """For each slot, whether its expert's score is at least a quarter."""


class Pool:
    def __init__(self, memory: DeviceMemory, shape: ExpertPool, layers: Sequence[HostLayer]) -> None:
        self.shape, self.layers, self._memory, experts = shape, layers, memory, layers[-1].numbers.stop
        self.data = memory.allocate((shape.nbytes,), np.uint8)
        self.slots = memory.allocate((experts,), np.int32)
        """Each expert's, or `NONE`."""
        self.owners = memory.allocate((shape.slots,), np.int32)
        self.priorities = memory.upload(np.full(experts, _NEVER_USED, np.int64))
        self.totals = memory.upload(np.zeros(len(TOTALS.names), np.int64))

    def occupancy(self) -> Occupancy:
        """It waits for the stream."""
        owners, priorities, (clock, *_) = map(self._memory.download, (self.owners, self.priorities, self.totals))
        by_slot = np.where(owners == NONE, 2 * _NEVER_USED, priorities[owners])
        return Occupancy(owners, np.argsort(by_slot, kind="stable").astype(np.int32), by_slot >= clock - 2 * HALF_LIFE)

    def assign(self, owners: Integers) -> None:
        """Says which expert each slot holds from now on."""
        self._memory.write(self.owners, owners)
        self._memory.write(self.slots, slots_of(owners, len(self.slots)))

    def copies(self, layer: HostLayer, experts: Integers, slots: Integers) -> list[tuple[Array, Array]]:
        """The targets and sources that bring those experts of a layer to those slots."""
        size, stride, host = layer.size.expert_bytes, self.shape.slot_bytes, layer.host.array
        pairs = zip(experts.tolist(), slots.tolist(), strict=True)
        return [
            (self.data[slot * stride : slot * stride + size], host[at * size : (at + 1) * size]) for at, slot in pairs
        ]


def slots_of(owners: Integers, num_experts: int) -> Integers:
    slots, taken = np.full(num_experts, NONE, np.int32), np.flatnonzero(owners != NONE)
    slots[owners[taken]] = taken
    return slots
