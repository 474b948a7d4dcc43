"""Brings picked experts to the pool with no host in the loop. The kernels are in kernels/model/experts/.

Between two layers' misses the bus would idle. So it works on a guess at the next ones, in slots that were emptied for
that. The next look-up stops it wherever it is, and lists only the rest of what was guessed right.
A guess's slot has no owner, and that look-up may not evict it. The layer's products wait for the prefetch to end, so
its last writes have landed before the slot is read, or given away by a later look-up.

    graph   │ look-up │ fetch │ experts │ attention │ routers │ look-up │ fetch │ experts │
    branch                    │ prefetch                              │         │ prefetch
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qdequant.device import Array
from qdequant.models.layers.delta_rule import ENTRY, Entries
from qdequant.models.layers.experts.pool import HALF_LIFE, TOTALS, HostLayer, Pool
from qdequant.models.layers.kernels import KernelFile, Kernels, ModelKernel
from qdequant.ptx import LANES, VECTOR_BYTES
from qdequant.sizes import ceil_div, round_up
from qdequant.structs import Struct, pointer

HALF_LIFE_STEPS = 8
"""An expert's score halves in so many steps. docs/benchmarks.md has the traces that chose it."""
_MAX_LOOK_UP_THREADS, _THREAD_SLOTS = 1024, 4
_LANE_VECTORS, _FETCH_BLOCKS = 4, 128
"""That keeps 256 KB in flight. Half as much leaves PCIe 5 idle at times, and twice slows the kernels beside it."""
_GUESSED_BYTES, _MAX_GUESSES = 8_000_000, 4
"""More would not cross the bus while a layer computes."""

_FETCH = Struct("Fetch", expert=np.int32, slot=np.int32, first_chunk=np.uint32)
_QUEUE = Struct("Queue", count=np.uint32, claimed=np.uint32)  # its fetches, and the chunks that a prefetch has begun
_LOOK_UP_PARAMETERS = Struct(
    "LookUpParameters",
    ids=pointer("const int"),
    entries=pointer("const Entry"),
    slots=pointer("int"),
    owners=pointer("int"),
    priorities=pointer("long long"),
    totals=pointer("Totals"),
    queue=pointer("Queue"),
    fetches=pointer("Fetch"),
    own_queue=pointer("Queue"),  # null unless the layer before has guessed
    own_guesses=pointer("const Fetch"),
    next_ids=pointer("const int"),  # null for no guess
    next_queue=pointer("Queue"),
    next_guesses=pointer("Fetch"),
    expert_chunks=np.uint32,
    num_entries=np.int32,
    num_decodes=np.int32,
    num_slots=np.int32,
    experts_per_token=np.uint32,
    num_experts=np.int32,  # in all layers
    first_expert=np.int32,
    next_first_expert=np.int32,
    first_wanted=np.int32,  # among the layer's experts
    end_wanted=np.int32,
    is_counted=np.uint32,  # whether the picks count for the scores and the totals
    elapsed=np.int32,
)
_FETCH_PARAMETERS = Struct(
    "FetchParameters",
    queue=pointer("Queue"),
    fetches=pointer("const Fetch"),
    host=pointer("const void"),
    pool=pointer(),
    expert_vectors=np.uint32,
    expert_chunks=np.uint32,
    slot_vectors=np.uint32,
)


class Guess(NamedTuple):
    """The picks that a layer is expected to make."""

    layer: HostLayer
    ids: Array


class _Queue(NamedTuple):
    header: Array
    fetches: Array


_NO_QUEUE = _Queue(None, None)


class Prefetch(NamedTuple):
    queue: _Queue
    join: Callable[[], None]


class Fetcher:
    def __init__(self, kernels: Kernels, pool: Pool) -> None:
        self._pool, self._driver, self._memory = pool, kernels.backend.driver, kernels.backend.memory
        most_in_layer = max(layer.size.experts for layer in pool.layers)
        self._max_guesses = min(ceil_div(_GUESSED_BYTES, pool.shape.slot_bytes), _MAX_GUESSES)
        self._misses = self._new_queue(most_in_layer)
        self._guesses = {layer.first_expert: self._new_queue(self._max_guesses) for layer in pool.layers}

        threads = max(most_in_layer + 2 * self._max_guesses, pool.shape.slots // _THREAD_SLOTS)
        self._threads = threads = round_up(min(threads, _MAX_LOOK_UP_THREADS), LANES)
        constants = {"THREADS": threads, "HALF_LIFE": HALF_LIFE, "MAX_GUESSES": self._max_guesses}
        file = KernelFile("experts/look_up.cu", constants, (ENTRY, TOTALS, _FETCH, _QUEUE, _LOOK_UP_PARAMETERS))
        self._look_up = kernels.kernel(file, "look_up_experts", threads)
        file = KernelFile("experts/fetch.cu", {"LANE_VECTORS": _LANE_VECTORS}, (_FETCH, _QUEUE, _FETCH_PARAMETERS))
        self._fetch, self._prefetch = (kernels.kernel(file, f"{name}_experts", LANES) for name in ("fetch", "prefetch"))

    def has_room_for_guesses(self, picks: int) -> bool:
        """A layer's picks, its guesses and the next layer's all need a slot, and a thread to empty it."""
        return picks + 2 * self._max_guesses <= min(self._pool.shape.slots, self._threads)

    def bring(
        self,
        layer: HostLayer,
        ids: Array,
        entries: Entries,
        wanted: range,
        *,
        is_counted: bool,
        prefetch: Prefetch | None = None,
        guess: Guess | None = None,
    ) -> Prefetch | None:
        """Has the pool hold the picked experts among the `wanted`, which must all fit. The host takes no part.

        The bus then works on the `guess`, until that layer is given the result as its `prefetch`.
        """
        begins_step = is_counted and layer.first_expert == wanted.start == 0
        own = prefetch.queue if prefetch else _NO_QUEUE
        following = self._guesses[guess.layer.first_expert] if guess else _NO_QUEUE
        self._look_up(
            (1, 1, 1),
            ids=ids,
            entries=entries.table,
            slots=self._pool.slots,
            owners=self._pool.owners,
            priorities=self._pool.priorities,
            totals=self._pool.totals,
            queue=self._misses.header,
            fetches=self._misses.fetches,
            own_queue=own.header,
            own_guesses=own.fetches,
            next_ids=guess and guess.ids,
            next_queue=following.header,
            next_guesses=following.fetches,
            expert_chunks=_chunks_of(layer),
            num_entries=len(entries.table),
            num_decodes=entries.num_decodes,
            num_slots=self._pool.shape.slots,
            experts_per_token=layer.size.experts_per_token,
            num_experts=len(self._pool.slots),
            first_expert=layer.first_expert,
            next_first_expert=layer.numbers.stop,
            first_wanted=wanted.start,
            end_wanted=wanted.stop,
            is_counted=is_counted,
            elapsed=HALF_LIFE // HALF_LIFE_STEPS if begins_step else 0,
        )
        self._copy(self._fetch, layer, self._misses)
        if prefetch:
            prefetch.join()
        if not guess:
            return None
        work = functools.partial(self._copy, self._prefetch, guess.layer, following)
        return Prefetch(following, self._driver.aside(work))

    def _new_queue(self, length: int) -> _Queue:
        allocate = self._memory.allocate
        return _Queue(allocate((len(_QUEUE.names),), np.int32), allocate((length, len(_FETCH.names)), np.int32))

    def _copy(self, kernel: ModelKernel, layer: HostLayer, queue: _Queue) -> None:
        kernel(
            (_FETCH_BLOCKS, 1, 1),
            queue=queue.header,
            fetches=queue.fetches,
            host=layer.host.array,
            pool=self._pool.data,
            expert_vectors=layer.size.expert_bytes // VECTOR_BYTES,
            expert_chunks=_chunks_of(layer),
            slot_vectors=self._pool.shape.slot_bytes // VECTOR_BYTES,
        )


def _chunks_of(layer: HostLayer) -> int:
    """In one expert. A chunk is what a warp copies at once."""
    return ceil_div(layer.size.expert_bytes, LANES * _LANE_VECTORS * VECTOR_BYTES)
