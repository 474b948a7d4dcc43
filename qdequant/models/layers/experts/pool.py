"""The cache's memory on the device, and the kernels that fill it. They are in kernels/model/experts/."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from qdequant.device import Array
from qdequant.models.checkpoint.weights import Resident
from qdequant.models.layers.delta_rule import ENTRY, Entries
from qdequant.models.layers.experts.plan import LayerSize
from qdequant.models.layers.kernels import KernelFile, Kernels
from qdequant.ops.linear.call import ExpertPool
from qdequant.ptx import LANES, VECTOR_BYTES
from qdequant.sizes import round_up
from qdequant.structs import Struct, pointer

NONE = -1
HALF_LIFE_STEPS = 8
"""An expert's score halves in so many steps. docs/benchmarks.md has the traces that chose it."""
_HALF_LIFE = 2**16
"""The same in units of a priority."""
_NEVER_USED = -(2**61)
_MAX_LOOK_UP_THREADS, _THREAD_SLOTS = 1024, 4
_FETCH_THREADS, _THREAD_VECTORS = 256, 4

_TOTALS = Struct("Totals", clock=np.int64, hits=np.int64, misses=np.int64)
_FETCH = Struct("Fetch", expert=np.int32, slot=np.int32)  # the first in a list has only their count
_LOOK_UP_PARAMETERS = Struct(
    "LookUpParameters",
    ids=pointer("const int"),
    entries=pointer("const Entry"),
    slots=pointer("int"),
    owners=pointer("int"),
    priorities=pointer("long long"),
    totals=pointer("Totals"),
    fetches=pointer("Fetch"),
    num_entries=np.int32,
    num_decodes=np.int32,
    num_slots=np.int32,
    experts_per_token=np.uint32,
    num_experts=np.int32,  # in all layers
    first_expert=np.int32,
    next_layers_expert=np.int32,
    first_wanted=np.int32,  # among the layer's experts
    end_wanted=np.int32,
    is_counted=np.uint32,  # whether the picks count for the scores and the totals
    elapsed=np.int32,
)
_FETCH_PARAMETERS = Struct(
    "FetchParameters",
    fetches=pointer("const Fetch"),
    host=pointer("const void"),
    pool=pointer(),
    expert_vectors=np.uint32,
    slot_vectors=np.uint32,
)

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
    """All its work is ordered on one stream, so no slot changes while a product reads it."""

    def __init__(self, kernels: Kernels, shape: ExpertPool, layers: Sequence[HostLayer]) -> None:
        self.shape, self.layers, self._memory = shape, layers, kernels.backend.memory
        self._multiprocessors = kernels.backend.driver.properties().multiprocessors
        experts, most_in_layer = layers[-1].numbers.stop, max(layer.size.experts for layer in layers)
        self.data = self._memory.allocate((shape.nbytes,), np.uint8)
        self.slots = self._memory.allocate((experts,), np.int32)
        """Each expert's, or `NONE`."""
        self._owners = self._memory.allocate((shape.slots,), np.int32)
        self._priorities = self._memory.upload(np.full(experts, _NEVER_USED, np.int64))
        self.totals = self._memory.upload(np.zeros(len(_TOTALS.names), np.int64))
        self._fetches = self._memory.allocate((1 + most_in_layer, len(_FETCH.names)), np.int32)

        threads = round_up(max(most_in_layer, min(shape.slots // _THREAD_SLOTS, _MAX_LOOK_UP_THREADS)), LANES)
        constants, structs = (
            {"THREADS": threads, "HALF_LIFE": _HALF_LIFE},
            (ENTRY, _TOTALS, _FETCH, _LOOK_UP_PARAMETERS),
        )
        self._look_up = kernels.kernel(KernelFile("experts/look_up.cu", constants, structs), "look_up_experts", threads)
        constants = {"THREADS": _FETCH_THREADS, "THREAD_VECTORS": _THREAD_VECTORS}
        file = KernelFile("experts/fetch.cu", constants, (_FETCH, _FETCH_PARAMETERS))
        self._fetch = kernels.kernel(file, "fetch_experts", _FETCH_THREADS)

    def bring(self, layer: HostLayer, ids: Array, entries: Entries, wanted: range, is_counted: bool) -> None:
        """Has the pool hold the picked experts among the `wanted`, which must all fit. The host takes no part."""
        begins_step = is_counted and layer.first_expert == wanted.start == 0
        self._look_up(
            (1, 1, 1),
            ids=ids,
            entries=entries.table,
            slots=self.slots,
            owners=self._owners,
            priorities=self._priorities,
            totals=self.totals,
            fetches=self._fetches,
            num_entries=len(entries.table),
            num_decodes=entries.num_decodes,
            num_slots=self.shape.slots,
            experts_per_token=layer.size.experts_per_token,
            num_experts=len(self.slots),
            first_expert=layer.first_expert,
            next_layers_expert=layer.numbers.stop,
            first_wanted=wanted.start,
            end_wanted=wanted.stop,
            is_counted=is_counted,
            elapsed=_HALF_LIFE // HALF_LIFE_STEPS if begins_step else 0,
        )
        self._fetch(
            (self._multiprocessors, 1, 1),
            fetches=self._fetches,
            host=layer.host.array,
            pool=self.data,
            expert_vectors=layer.size.expert_bytes // VECTOR_BYTES,
            slot_vectors=self.shape.slot_bytes // VECTOR_BYTES,
        )

    def occupancy(self) -> Occupancy:
        """It waits for the stream."""
        owners, priorities, (clock, *_) = map(self._memory.download, (self._owners, self._priorities, self.totals))
        by_slot = np.where(owners == NONE, 2 * _NEVER_USED, priorities[owners])
        return Occupancy(owners, np.argsort(by_slot, kind="stable").astype(np.int32), by_slot >= clock - 2 * _HALF_LIFE)

    def assign(self, owners: Integers) -> None:
        """Says which expert each slot holds from now on."""
        self._memory.write(self._owners, owners)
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
