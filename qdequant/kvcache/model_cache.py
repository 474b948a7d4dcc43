"""The K/V cache as a `Model` uses it: in padded steps, with kernels that are known ahead."""

import functools
from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any, NamedTuple

from qdequant.arguments import integer
from qdequant.device import Array, Backend, Properties
from qdequant.dtypes import FLOAT16
from qdequant.kvcache import checks
from qdequant.kvcache.cache import KVCache
from qdequant.kvcache.indexer import IndexerInputs, IndexerLayout
from qdequant.kvcache.launcher import NO_FRESH_ROWS, FreshRows
from qdequant.kvcache.layout import FEW_ROWS, MAX_ROLLBACK, CacheLayout
from qdequant.kvcache.modules import Patch
from qdequant.kvcache.plans import Queries, column_blocks, is_chained, plan_attend
from qdequant.kvcache.rewind import NO_PLACE, Rewinder, place_of, rewind_source
from qdequant.kvcache.rope import Projections, RopeLayout, RopeWeights
from qdequant.kvcache.sequences import Growth, SequenceHandle
from qdequant.kvcache.settings import LayerSpec
from qdequant.kvcache.sources import attend_source, rope_source
from qdequant.kvcache.sparse import SparseLayer
from qdequant.kvcache.tables import StepCounts

MAX_DRAFTS = FEW_ROWS - 1


class Rejected(NamedTuple):
    """How many drafts the device has rejected, for the sequences that have an unverified step."""

    counts: Array
    """In int32, on the device. Earlier work on the stream may still have to write them."""
    places: Mapping[SequenceHandle, int]
    """Each of those sequences' index into `counts`."""


_NONE_REJECTED = Rejected((), {})


def padded_step(rows: int, decodes: int, prefills: int, has_short_context: bool = False, drafts: int = 0) -> StepCounts:
    """Counts that cover any step with at most so many rows, sequences that decode, and prefills.

    A sequence that decodes has one row, and then up to `drafts` unverified ones.
    """
    if drafts and prefills:
        raise ValueError(f"a step with drafts must have no prefills, found {prefills}")
    prefill_rows, is_padded = rows if prefills else 0, True
    return StepCounts(rows, decodes, 1 + drafts, prefills, prefill_rows, is_padded, has_short_context, drafts)


def _attend_sources(gpu: Properties, kinds: Set[tuple[LayerSpec, Queries]], step: StepCounts) -> set[str]:
    return {
        attend_source(layer.variant, plan.shape, is_chained(gpu))
        for layer, queries in kinds
        for plan in plan_attend(gpu, layer, queries, step)
    }


class ModelCache(KVCache):
    """A cache whose layers have `query_heads` heads and those `ropes`, and call only `append_and_attend`.

    Its steps may have up to `max_drafts` drafts for each sequence. Until `verify` has settled them, `length` counts
    them all. Forks, windows and `recent_start` go by the sure length, which counts none.
    """

    _prefill_sources: Mapping[bool, set[str]] = {}
    """By `has_short_context`."""
    _decode_sources: Sequence[set[str]] = ()
    """By the number of drafts."""
    _attend_sources: Set[str] = frozenset()

    def __init__(
        self,
        query_heads: Sequence[int],
        ropes: Sequence[RopeLayout],
        max_drafts: int = 0,
        indexers: Mapping[int, IndexerLayout] | None = None,
        backend: Backend | None = None,
        **arguments: Any,
    ) -> None:
        """`indexers` has those of the layers with sparse attention."""
        self._indexers, self._given_backend = indexers or {}, backend
        self._max_drafts = integer(max_drafts, "max_drafts", 0, MAX_DRAFTS)
        super().__init__(len(query_heads), **arguments)
        self._ropes, self._rewinder = ropes, Rewinder(self._backend, self._layout)
        gpu, layers = self._backend.driver.properties(), self._layout.layers
        kinds = [
            (layer, Queries(heads // layer.kv_heads, not layer.variant.is_exact))
            for layer, heads in zip(layers, query_heads, strict=True)
        ]

        parts = self._layout, self._modules, self._launcher
        self._sparse = {
            layer: SparseLayer(self._backend, parts, layer, query_heads[layer], ropes[layer], indexer)
            for layer, indexer in self._indexers.items()
        }
        self._dense_kinds = {kind for layer, kind in enumerate(kinds) if layer not in self._sparse}
        attend_sources = functools.partial(_attend_sources, gpu, self._dense_kinds)
        decoding = [padded_step(1 + drafts, 1, 0, drafts=drafts) for drafts in range(1 + self._max_drafts)]
        # Layers share their spans, which are cut to suit the first: a drafter's layers come last.
        self._blocks_per_head = [column_blocks(gpu, *kinds[0], step) for step in decoding]
        self._prefill_sources = {short: attend_sources(padded_step(2, 0, 1, short)) for short in (False, True)}
        self._decode_sources = list(map(attend_sources, decoding))
        self._attend_sources = set[str]().union(*self._decode_sources, *self._prefill_sources.values())
        rope_kinds = set(zip(layers, ropes, strict=True))
        stores = {rope_source(layer.variant, rope, is_chained(gpu)) for layer, rope in rope_kinds}
        sparse = {source for layer in self._sparse.values() for source in layer.sources}
        self.sources = [*self._attend_sources, *sparse, *stores, *([rewind_source()] if max_drafts else [])]
        """The CUDA C++ of all the kernels that padded steps launch."""

    @property
    def has_ring(self) -> bool:
        return self._layout.ring_rows > 0

    @property
    def page_bytes(self) -> int:
        """What `page_size` more positions of capacity take in the layers that have no window."""
        return sum(group.page_bytes for group in self._layout.groups if group.window is None)

    @property
    def sequence_bytes(self) -> int:
        """What one more of `max_sequences` takes, at most: its slot, and the pages of its windows."""
        windows = [group for group in self._layout.groups if group.window is not None]
        return self._layout.slot_bytes + sum(group.window_pages * group.page_bytes for group in windows)

    def sources_without_fresh(self, step: StepCounts) -> list[str]:
        """As `sources`, for only such a step, if its attention is given no fresh rows."""
        kinds = {(layer, queries._replace(fresh=False)) for layer, queries in self._dense_kinds}
        others = (source for source in self.sources if source not in self._attend_sources)
        return [*_attend_sources(self._backend.driver.properties(), kinds, step), *others]

    def plan_padded(
        self, counts: Mapping[SequenceHandle, int], step: StepCounts, rejected: Rejected | None = None
    ) -> None:
        """Starts a step as `plan` does, padded to `step`. Attention leaves the padding's rows unwritten, or zero.

        A sequence with an unverified step must decode. Its rows start earlier by its count in `rejected`.
        """
        growth, patch = self._allocator.growth(counts), None
        if step.drafts:
            self._check_drafts(counts, step)
            step = step._replace(blocks_per_head=self._blocks_per_head[step.drafts])
        if rejected or (self._max_drafts and any(state.drafts for state, _ in growth)):
            patch = self._patch(counts, growth, step, rejected or _NONE_REJECTED)
        self._start_step(growth, step, None, patch)

    def verify(self, seq: SequenceHandle, num_rejected: int) -> None:
        """Takes the last `num_rejected` rows of the sequence's oldest unverified step off it. Leaves the step alone.

        Each step with drafts needs this call for each of its sequences, even for one that had a single row.
        """
        state = self._allocator.state(seq)
        if not state.drafts:
            raise ValueError(f"expected an unverified step of {seq}, found none")
        if type(num_rejected) is not int or not 0 <= num_rejected <= state.drafts[0]:
            num_rejected = integer(num_rejected, "num_rejected", 0, state.drafts[0])
        self._allocator.verify(state, num_rejected)

    def append_and_attend(
        self,
        layer: int,
        projections: Projections,
        rope: RopeWeights,
        *,
        scale: float | None,
        sinks: Array | None = None,
        fresh: FreshRows = NO_FRESH_ROWS,
        indexer: IndexerInputs | None = None,
    ) -> Array:
        """Attention in float16. It checks no array.

        With `fresh`, a prefill attends to the step's keys and values as they are, and not as the cache stores them.
        Projections with no keys take those of the layer's earlier call, and need its `fresh`.
        """
        spec, step, launcher = self._layout.layers[layer], self._current_step("attend"), self._launcher
        q = launcher.append_with_rope(layer, step, projections, self._ropes[layer], rope, fresh)
        out = self._backend.memory.scratch((*q.shape[:2], spec.variant.values.width), FLOAT16)
        scoring = checks.scoring(spec, scale, None, None, True, sinks)
        if indexer:
            self._sparse[layer].attend(q, indexer, scoring, out)
        else:
            launcher.attend(layer, step, q, fresh, scoring, out)
        return out

    def new_fresh(self, layer: int) -> FreshRows:
        """Scratch for `append_and_attend`. Sparse attention takes none."""
        return NO_FRESH_ROWS if layer in self._sparse else self._launcher.new_fresh(layer, self._current_step("attend"))

    def append_projections(
        self, layer: int, projections: Projections, rope: RopeWeights, indexer: IndexerInputs | None = None
    ) -> None:
        """The first half of `append_and_attend`."""
        step = self._current_step("append")
        self._launcher.append_with_rope(layer, step, projections, self._ropes[layer], rope, NO_FRESH_ROWS)
        if indexer:
            self._sparse[layer].append(indexer)

    def page_ids(self, seq: SequenceHandle) -> tuple[int, ...]:
        """The sequence's pages among those that `free_pages` counts."""
        return self._allocator.state(seq).pages[0].ids

    def shortest_fork(self, seq: SequenceHandle) -> int:
        """The least length above 0 whose windows the sequence will go on holding, or 0 if it has lost no position."""
        state, window = self._allocator.state(seq), self._layout.narrowest_window
        floor = max(state.floor, state.sure_length - MAX_ROLLBACK)
        return floor if window is not None and floor > window else 0

    def free_all(self) -> None:
        for seq in list(self._allocator.states):
            self.free(seq)

    def _check_drafts(self, counts: Mapping[SequenceHandle, int], step: StepCounts) -> None:
        integer(step.drafts, "the drafts of a step of this cache", 0, self._max_drafts)
        rows, longest = sum(counts.values()), max(counts.values(), default=0)
        if rows > step.rows or len(counts) > step.short_entries or longest > step.short_rows:
            raise ValueError(
                f"expected at most {step.rows} rows, {step.short_entries} sequences and {step.short_rows} rows of one, "
                f"found {rows}, {len(counts)} and {longest}"
            )

    def _patch(
        self, counts: Mapping[SequenceHandle, int], growth: Growth, step: StepCounts, rejected: Rejected
    ) -> Patch | None:
        """What corrects the step's tables on the device, unless the host knows where all its rows start."""
        places, end = [], len(rejected.counts)
        for seq, (state, count) in zip(counts, growth, strict=True):
            if state.unverified and count > step.short_rows:
                raise ValueError(f"expected {seq} to decode, since it is unverified, found a prefill of {count} rows")
            places.append(place_of(seq, state, rejected.places, end))
        return self._rewinder.patch(rejected.counts, places) if places.count(NO_PLACE) < len(places) else None

    def _open_backend(self) -> Backend:
        return self._given_backend or super()._open_backend()

    def _lay_out(self) -> CacheLayout:
        index_bytes = {layer: own.page_bytes(self._settings.page_size) for layer, own in self._indexers.items()}
        return CacheLayout(self._settings, self._max_drafts, index_bytes)

    def _idle_sources(self, step: StepCounts) -> Collection[str]:
        idle = self._attend_sources - self._decode_sources[step.drafts] if step.short_entries else self._attend_sources
        return idle - self._prefill_sources[step.has_short_context] if step.prefills else idle
