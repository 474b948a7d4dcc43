"""What a model remembers of its sequences: keys and values in pages, and the states of its recurrent layers.

A slot holds all of that for one sequence. The first slots are for running requests, and the others for the prefix
cache's snapshots.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qdequant.device import Array, Backend
from qdequant.kvcache import SequenceHandle
from qdequant.kvcache.model_cache import ModelCache, Rejected, padded_step
from qdequant.models.engine.shapes import StepShape
from qdequant.models.layers.context import StateShapes
from qdequant.models.layers.delta_rule import CHUNK_ROWS
from qdequant.sizes import ceil_div

PAGE_SIZE = 128
_CHECKPOINT_PAGES = 4
"""Spare pages, so that even a request that fills the capacity keeps its checkpoints, whose last pages are their own."""


def pages_for(num_tokens: int) -> int:
    return ceil_div(num_tokens, PAGE_SIZE)


class StateStore:
    """`cache_options` are arguments of `KVCache`, such as its widths."""

    def __init__(
        self,
        backend: Backend,
        shapes: StateShapes,
        capacity: int,
        num_slots: int,
        num_snapshots: int,
        **cache_options: Any,
    ) -> None:
        self.num_slots, self.num_snapshots, self.max_drafts = num_slots, num_snapshots, shapes.max_drafts
        heads, kv_heads, head_dims, windows, ropes, latent_dims, indexers = zip(*shapes.attention, strict=True)
        self.can_rewind = not shapes.recurrent and not any(windows)
        """Whether a copy of a sequence may end anywhere."""
        self.num_pages = pages_for(capacity) + num_slots - 1  # each sequence may leave one nearly empty
        self.num_pages += 0 if self.can_rewind else min(num_snapshots, _CHECKPOINT_PAGES)
        self.kv_cache = ModelCache(
            heads,
            ropes,
            max_drafts=shapes.max_drafts,
            indexers={layer: indexer for layer, indexer in enumerate(indexers) if indexer},
            backend=backend,
            num_kv_heads=kv_heads,
            head_dim=head_dims,
            v_dim=latent_dims,
            latent=[dim is not None for dim in latent_dims],
            window=windows,
            capacity=self.num_pages * PAGE_SIZE,
            max_sequences=num_slots + num_snapshots,
            page_size=PAGE_SIZE,
            **cache_options,
        )
        layer_values = max((shape.state_values for shape in shapes.recurrent), default=0)
        self.recurrent = backend.memory.allocate(
            (num_slots + num_snapshots, len(shapes.recurrent), layer_values), np.float32
        )
        self._backend, self._sequences = backend, dict[int, SequenceHandle]()

        is_recurrent, has_ring = bool(shapes.recurrent), self.kv_cache.has_ring
        self.can_roll_back = any(windows) and not is_recurrent and not has_ring
        """If not anywhere, whether it may end up to `MAX_ROLLBACK` positions early, and lose nothing."""
        self.snapshot_stride = CHUNK_ROWS if is_recurrent and not has_ring else 0
        """Unless this is 0, a step can also keep the state after any multiple of so many of a prefill's rows."""

    @property
    def nbytes(self) -> int:
        return int(self.kv_cache.nbytes + self.recurrent.nbytes)

    @property
    def slot_bytes(self) -> int:
        """What one more slot would add to `nbytes`, at most."""
        return int(self.kv_cache.sequence_bytes + self.recurrent[0].nbytes)

    def start(self, slot: int) -> None:
        """Gives a free slot an empty sequence."""
        self._sequences[slot] = self.kv_cache.new_sequence()

    def copy(self, source: int, target: int, length: int, with_recurrent: bool = True) -> None:
        """Gives a free slot the first `length` positions of another's sequence, whose pages they then share.

        A recurrent state exists only at one length. That for an earlier one must be in `target` already.
        """
        self._sequences[target] = self.kv_cache.fork(self._sequences[source], length)
        if with_recurrent:
            self._backend.memory.copy(self.recurrent[target], self.recurrent[source])

    def verify(self, slot: int, num_rejected: int) -> None:
        """Takes back so many drafts of the slot's oldest step that the host had not seen. The device has done so."""
        self.kv_cache.verify(self._sequences[slot], num_rejected)

    def free(self, slot: int) -> None:
        """Does nothing if the slot holds no sequence."""
        if sequence := self._sequences.pop(slot, None):
            self.kv_cache.free(sequence)

    def free_all(self) -> None:
        """Waits for the device, which raises if that is past use. Mends any call that an error has cut short, too."""
        self._backend.driver.synchronize()
        self._sequences.clear()
        self.kv_cache.free_all()

    def shortest_copy(self, slot: int) -> int:
        """The least length that a copy of the slot's sequence may have."""
        sequence = self._sequences[slot]
        return self.kv_cache.length(sequence) if self.recurrent.size else self.kv_cache.shortest_fork(sequence)

    def usable_length(self, slot: int, shared: int, num_tokens: int) -> int:
        """How much a request of `num_tokens` can copy from the slot, whose first `shared` tokens are its own."""
        cache, sequence = self.kv_cache, self._sequences[slot]
        if cache.has_ring and cache.recent_start(sequence) > (ring_start := max(num_tokens - cache.recent, 0)):
            shared = min(shared, ring_start)  # the ring has lost rows that the request would keep at 8 bits
        return shared if shared >= self.shortest_copy(slot) else 0

    def page_ids(self, slot: int) -> tuple[int, ...]:
        return self.kv_cache.page_ids(self._sequences[slot])

    def has_room(self, rows: Mapping[int, int]) -> bool:
        """Whether each of those slots can gain so many positions."""
        return self.kv_cache.pages_needed(self._by_sequence(rows)) <= self.kv_cache.free_pages

    def reserve(
        self, rows: Mapping[int, int], shape: StepShape, unverified: Sequence[int] = (), rejected: Array = None
    ) -> None:
        """Starts a step in which each of those slots gains so many positions.

        The `unverified` slots first lose as many as the device has counted for them in `rejected`.
        """
        taken_back = Rejected(rejected, {self._sequences[slot]: slot for slot in unverified}) if unverified else None
        counts = padded_step(shape.rows, shape.decodes, shape.prefills, shape.has_short_context, shape.drafts)
        self.kv_cache.plan_padded(self._by_sequence(rows), counts, taken_back)

    def _by_sequence(self, rows: Mapping[int, int]) -> dict[SequenceHandle, int]:
        return {self._sequences[slot]: count for slot, count in rows.items()}
