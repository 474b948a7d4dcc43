"""The K/V cache as a `Model` uses it: in padded steps, with kernels that are known ahead."""

from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any

from qdequant.device import Array
from qdequant.dtypes import FLOAT16
from qdequant.kvcache import checks
from qdequant.kvcache.cache import KVCache
from qdequant.kvcache.launcher import NO_FRESH_ROWS
from qdequant.kvcache.layout import MAX_ROLLBACK
from qdequant.kvcache.plans import Queries, is_chained, plan_attend
from qdequant.kvcache.rope import RopeLayout, RopeWeights
from qdequant.kvcache.sequences import SequenceHandle
from qdequant.kvcache.sources import attend_source, rope_source
from qdequant.kvcache.tables import StepCounts


def padded_step(rows: int, decodes: int, prefills: int, has_short_context: bool = False) -> StepCounts:
    """Counts that cover any step with at most so many rows, sequences of one row, and sequences of more."""
    return StepCounts(
        rows, decodes, 1, prefills, rows if prefills else 0, is_padded=True, has_short_context=has_short_context
    )


class ModelCache(KVCache):
    """A cache whose layers have `query_heads` heads and those `ropes`, and call only `append_and_attend`."""

    _prefill_sources: Mapping[bool, set[str]] = {}
    """By `has_short_context`."""
    _decode_sources: Set[str] = frozenset()
    _attend_sources: Set[str] = frozenset()

    def __init__(self, query_heads: Sequence[int], ropes: Sequence[RopeLayout], **arguments: Any) -> None:
        super().__init__(len(query_heads), **arguments)
        self._ropes = ropes
        gpu, kinds = self._backend.driver.properties(), set(zip(self._layout.layers, query_heads, strict=True))

        def attend_sources(step: StepCounts) -> set[str]:
            return {
                attend_source(layer.variant, plan.shape, is_chained(gpu))
                for layer, heads in kinds
                for plan in plan_attend(gpu, layer, Queries(heads // layer.kv_heads, not layer.variant.is_exact), step)
            }

        self._prefill_sources = {short: attend_sources(padded_step(2, 0, 1, short)) for short in (False, True)}
        self._decode_sources = attend_sources(padded_step(1, decodes=1, prefills=0))
        self._attend_sources = self._decode_sources.union(*self._prefill_sources.values())
        rope_kinds = set(zip(self._layout.layers, ropes, strict=True))
        stores = {rope_source(layer.variant, rope, is_chained(gpu)) for layer, rope in rope_kinds}
        self.sources = [*self._attend_sources, *stores]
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

    def plan_padded(self, counts: Mapping[SequenceHandle, int], step: StepCounts) -> None:
        """Starts a step as `plan` does, padded to `step`. Attention leaves the padding's rows unwritten, or zero."""
        self._start_step(self._allocator.growth(counts), step, None)

    def append_and_attend(
        self,
        layer: int,
        projections: tuple[Array, Array, Array],
        rope: RopeWeights,
        *,
        scale: float | None,
        sinks: Array | None,
        sees_own_rows: bool,
    ) -> Array:
        """Attention in float16, from the float32 `q`, `k` and `v` before their norms and RoPE. It checks no array."""
        spec, step, launcher = self._layout.layers[layer], self._current_step("attend"), self._launcher
        fresh = launcher.new_fresh(layer, step) if sees_own_rows else NO_FRESH_ROWS
        q = launcher.append_with_rope(layer, step, projections, self._ropes[layer], rope, fresh)
        out = self._backend.memory.scratch((*q.shape[:2], spec.variant.values.width), FLOAT16)
        launcher.attend(layer, step, q, fresh, checks.scoring(spec, scale, None, None, True, sinks), out)
        return out

    def append_projections(self, layer: int, projections: tuple[Array, Array, Array], rope: RopeWeights) -> None:
        """The first half of `append_and_attend`."""
        step = self._current_step("append")
        self._launcher.append_with_rope(layer, step, projections, self._ropes[layer], rope, NO_FRESH_ROWS)

    def page_ids(self, seq: SequenceHandle) -> tuple[int, ...]:
        """The sequence's pages among those that `free_pages` counts."""
        return self._allocator.state(seq).pages[0].ids

    def shortest_fork(self, seq: SequenceHandle) -> int:
        """The least length above 0 whose windows the sequence will go on holding, or 0 if it has lost no position."""
        state, window = self._allocator.state(seq), self._layout.narrowest_window
        floor = max(state.floor, state.length - MAX_ROLLBACK)
        return floor if window is not None and floor > window else 0

    def free_all(self) -> None:
        for seq in list(self._allocator.states):
            self.free(seq)

    def _idle_sources(self, step: StepCounts) -> Collection[str]:
        idle = self._attend_sources - self._decode_sources if step.short_entries else self._attend_sources
        return idle - self._prefill_sources[step.has_short_context] if step.prefills else idle
