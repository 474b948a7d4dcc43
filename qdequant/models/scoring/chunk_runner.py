"""Launches the steps of a text's chunks. Every token is known, so no step waits for another's result."""

import numpy as np

from qdequant.device import Array, Backend
from qdequant.device.memory import DeviceMemory
from qdequant.kvcache.model_cache import padded_step
from qdequant.models.engine.batch import Batch
from qdequant.models.engine.inputs import Inputs
from qdequant.models.engine.state import StateStore
from qdequant.models.layers.context import ForwardContext
from qdequant.models.layers.decoder import Decoder
from qdequant.models.layers.experts.cache import ExpertCache
from qdequant.models.scoring.steps import Chunks, ChunkStep, ChunkSteps
from qdequant.sizes import round_up


class ChunkInputs:
    """Readies the cache and the device's inputs for each step."""

    def __init__(self, memory: DeviceMemory, state: StateStore, steps: ChunkSteps) -> None:
        self._state, self._steps, self._inputs = state, steps, Inputs(memory, state, steps.row_sizes[-1])
        self._inputs.sees_own_rows = False

    def cache_sources(self) -> list[str]:
        """Those of the cache's kernels that the steps launch."""
        counts = (padded_step(shape.rows, 0, shape.prefills, shape.has_short_context) for shape in self._steps.shapes)
        return list({source: None for step in counts for source in self._state.kv_cache.sources_without_fresh(step)})

    def begin(self, chunks: Chunks, step: ChunkStep) -> ForwardContext:
        """The context has the step's tokens."""
        state, inputs, shape = self._state, self._inputs, self._steps.shape_of(step)
        slots, start, length = range(len(step.chunks)), step.positions.start, len(step.positions)
        if start == 0:
            for slot in range(state.num_slots):
                state.free(slot)
            for slot in slots:
                state.start(slot)
        state.reserve(dict.fromkeys(slots, length), shape)
        entries = np.array([(slot * length, length, slot, start, 0, 0) for slot in slots], np.int32)
        tokens = chunks[step.chunks.start : step.chunks.stop, start : start + length].reshape(-1)
        inputs.upload(Batch(entries, 0, tokens, sampled_rows=np.empty(0, np.int32), sample_rows=b""), shape)
        return inputs.context(shape)._replace(tokens=inputs.tokens(shape))


class ChunkRunner:
    def __init__(
        self, backend: Backend, decoder: Decoder, inputs: ChunkInputs, steps: ChunkSteps, experts: ExpertCache
    ) -> None:
        self.decoder, (self.head_rows,) = decoder, steps.head_sizes
        self._memory, self._inputs, self._steps, self._experts = backend.memory, inputs, steps, experts

    def hidden_states(self, chunks: Chunks, kept: range) -> Array:
        """Those at the `kept` positions of one chunk after another, and then padding to a multiple of `head_rows`."""
        shape = round_up(len(chunks) * len(kept), self.head_rows), self.decoder.hidden_size
        out = self._memory.scratch(shape, self.decoder.hidden_dtype)
        for step in self._steps.of_batch(len(chunks)):
            states, positions = self._forward(chunks, step), step.positions
            first, stop = max(positions.start, kept.start), min(positions.stop, kept.stop)
            for slot, chunk in enumerate(step.chunks) if first < stop else ():
                source, target = slot * len(positions) + first - positions.start, chunk * len(kept) + first - kept.start
                self._memory.copy(out[target : target + stop - first], states[source : source + stop - first])
        return out

    def _forward(self, chunks: Chunks, step: ChunkStep) -> Array:
        context = self._inputs.begin(chunks, step)
        states = self._memory.scratch((len(context.tokens), self.decoder.hidden_size), self.decoder.hidden_dtype)
        with self._experts.long_step(step.rows):
            self.decoder.forward(context.tokens, context, states)
        return states
