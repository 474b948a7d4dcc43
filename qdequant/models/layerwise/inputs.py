"""Readies the cache and the device's inputs for each step. Every token is known, so no step waits for another."""

from collections.abc import Mapping

import numpy as np

from qdequant.device import Backend
from qdequant.kvcache.model_cache import padded_step
from qdequant.models.engine.batch import Batch
from qdequant.models.engine.inputs import Inputs
from qdequant.models.engine.state import PAGE_SIZE, StateStore, pages_for
from qdequant.models.layers.context import ForwardContext, StateShapes
from qdequant.models.layerwise.steps import Chunks, ChunkStep, ChunkSteps
from qdequant.models.sizing import Sizes


def cache_sizes(num_chunks: int, context: int) -> Sizes:
    return Sizes(num_chunks * pages_for(context) * PAGE_SIZE, num_chunks, num_snapshots=0)


class ChunkInputs:
    """Its cache holds one batch."""

    def __init__(
        self, backend: Backend, states: StateShapes, steps: ChunkSteps, cache_options: Mapping[str, int]
    ) -> None:
        self.state = StateStore(backend, states, *cache_sizes(steps.batch_chunks, steps.context), **cache_options)
        self._steps, self._inputs = steps, Inputs(backend.memory, self.state, steps.row_sizes[-1])
        self._inputs.sees_own_rows = False

    def cache_sources(self) -> list[str]:
        """Those of the cache's kernels that the steps launch."""
        counts = (padded_step(shape.rows, 0, shape.prefills, shape.has_short_context) for shape in self._steps.shapes)
        return list({source: None for step in counts for source in self.state.kv_cache.sources_without_fresh(step)})

    def begin(self, chunks: Chunks, step: ChunkStep) -> ForwardContext:
        """The context has the step's tokens."""
        state, inputs, shape = self.state, self._inputs, self._steps.shape_of(step)
        slots, start, length = range(step.num_chunks), step.positions.start, len(step.positions)
        if start == 0:
            for slot in range(state.num_slots):
                state.free(slot)
            for slot in slots:
                state.start(slot)
        state.reserve(dict.fromkeys(slots, length), shape)
        entries = np.array([(slot * length, length, slot, start, 0, 0) for slot in slots], np.int32)
        tokens = chunks[:, start : start + length].reshape(-1)
        inputs.upload(Batch(entries, 0, tokens, sampled_rows=np.empty(0, np.int32), sample_rows=b""), shape)
        return inputs.context(shape)._replace(tokens=inputs.tokens(shape))
