"""Runs batches on the device, and waits for it only before a long step with experts on the host."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from qdequant.device import Array, Backend
from qdequant.models.engine.batch import Batch
from qdequant.models.engine.drafters import Drafter
from qdequant.models.engine.drafting import Drafting, Graph
from qdequant.models.engine.inputs import Inputs
from qdequant.models.engine.request import Mask
from qdequant.models.engine.sampler import RowData, Sampler
from qdequant.models.engine.samples import SAMPLE
from qdequant.models.engine.shapes import MAX_GRAPH_ROWS, MAX_HEAD_ROWS, Shapes, StepShape
from qdequant.models.engine.state import StateStore
from qdequant.models.layers.decoder import Decoder
from qdequant.models.layers.experts.cache import ExpertCache, Lookups
from qdequant.models.layers.gather import gather_rows
from qdequant.ptx import WORD_BYTES

PendingSamples = Callable[[], npt.NDArray[np.void]]
"""Waits for a step to end, and gives a `SAMPLE` for each of its sampled rows."""

_SAMPLE_WORDS = SAMPLE.itemsize // WORD_BYTES


class Hidden(NamedTuple):
    """A step's last hidden states, and what sampling needs beside them on the device. They last until the next step."""

    states: Array
    shape: StepShape
    sampled_rows: Array
    """Followed by zeros, for the rows that pad the head's product."""
    sample_rows: Array
    tokens: Callable[[], npt.NDArray[np.int32]] | None = None
    """In a step with drafts and masks, it waits for the drafts, and gives the tokens of all rows."""


class Runner:
    def __init__(
        self,
        backend: Backend,
        decoder: Decoder,
        sampler: Sampler,
        state: StateStore,
        shapes: Shapes,
        drafter: Drafter | None = None,
        experts: ExpertCache | None = None,
    ) -> None:
        self._experts = experts
        self._backend, self._memory = backend, backend.memory
        self._decoder, self._sampler, self._state, self._shapes = decoder, sampler, state, shapes
        self._recorder, self._graphs = backend.driver.recorder(), dict[StepShape, Graph]()
        self._usual_graphs = iter(shapes.usual_graphs())
        # Graphs find their inputs and leave their results in these two.
        most_rows = shapes.row_sizes[-1]
        self.inputs = Inputs(self._memory, state, most_rows)
        hidden_shape = min(most_rows, MAX_GRAPH_ROWS), decoder.hidden_size
        self._hidden = self._memory.allocate(hidden_shape, decoder.hidden_dtype)
        self._drafting = Drafting(drafter, self._recorder, self.inputs) if drafter else None

    def record_ahead(self) -> bool:
        """Records one of the usual graphs, or gives False. Any other is recorded when a step first has its shape."""
        if shape := next(self._usual_graphs, None):
            self._state.reserve({}, shape)
            self._graph(shape)
            if self._drafting:
                self._drafting.record_ahead(shape, self._hidden)
        return shape is not None

    def expert_lookups(self, waits: bool) -> Lookups:
        return self._experts.lookups(waits) if self._experts else Lookups()

    def forward(self, batch: Batch) -> Hidden:
        shape, drafting, tokens = self._shape_of(batch), self._drafting, None
        rows = {slot: count for _, count, slot, *_ in batch.entries.tolist()}
        self._state.reserve(rows, shape, batch.unverified_slots, drafting.rejected if drafting else None)
        sampled_rows, sample_rows = self.inputs.upload(batch, shape)
        if drafting and batch.max_drafts:
            drafting.propose(batch, shape)
            tokens = self._download_tokens(shape) if batch.num_masks else None
        if shape.rows <= MAX_GRAPH_ROWS:
            self._graph(shape)()
            states = self._hidden
        else:
            states = self._memory.scratch((shape.rows, self._decoder.hidden_size), self._decoder.hidden_dtype)
            with self._experts.long_step(len(batch.tokens)) if self._experts else contextlib.nullcontext():
                self._launch(shape, states)
        if drafting:
            drafting.start_sequences(batch)
        if drafting and batch.num_masks:  # a sequence may be copied or freed before such a step is sampled
            drafting.observe(batch, shape, states)
        return Hidden(states, shape, sampled_rows, sample_rows, tokens)

    def sample(self, hidden: Hidden, batch: Batch, masks: Sequence[Mask | None] = ()) -> PendingSamples:
        """`masks` are those that the batch counts. None allows no token."""
        count, drafting = len(batch.sampled_rows), self._drafting
        results = self._memory.scratch((max(count, 1), _SAMPLE_WORDS), np.int32)  # never empty, to mark the step's end
        data = self._row_data(batch, masks)
        for first in range(0, count, MAX_HEAD_ROWS):
            own = slice(first, min(first + MAX_HEAD_ROWS, count))
            size = self._shapes.of_head(own.stop - first)
            if count == len(batch.tokens) and first + size <= len(hidden.states):
                states = hidden.states[first : first + size]
            else:
                states = gather_rows(self._backend, hidden.states, hidden.sampled_rows[first : first + size])
            logits = self._decoder.logits(states)
            self._sampler.sample(logits, hidden.sample_rows[own], data, results[own], verifies=batch.max_drafts > 0)
        if drafting:
            drafting.follow_sampling(batch, hidden.sample_rows, results)
        on_host = self._memory.download_later(results)
        if drafting and not batch.num_masks:  # last, so that no token waits for it
            drafting.observe(batch, hidden.shape, hidden.states)
        return lambda: on_host()[:count].view(SAMPLE)[:, 0]

    def write_logits(self, hidden: Hidden, first_row: int, out: Array) -> None:
        """Fills `out` with the logits of the rows from `first_row` on."""
        for done in range(0, len(out), MAX_HEAD_ROWS):
            own = out[done : done + MAX_HEAD_ROWS]
            rows = first_row + done + np.arange(self._shapes.of_head(len(own)), dtype=np.int32) % len(own)
            states = gather_rows(self._backend, hidden.states, self._memory.upload_to_scratch(rows))
            self._memory.copy(own, self._decoder.logits(states)[: len(own)])

    def _shape_of(self, batch: Batch) -> StepShape:
        rows, decodes = len(batch.tokens), batch.num_decodes
        if batch.max_drafts:
            return self._shapes.of_verifying_step(rows, decodes, batch.max_drafts)
        _, _, _, last_start, *_ = batch.entries[-1].tolist()
        shape = self._shapes.of_step(rows, decodes, len(batch.entries) - decodes, last_start)
        return shape._replace(allows_int8=True) if batch.allows_int8 else shape

    def _row_data(self, batch: Batch, masks: Sequence[Mask | None]) -> RowData:
        originals = self._memory.scratch((batch.num_originals,), np.float32) if batch.num_originals else None
        pieces = [mask or self._sampler.empty_mask for mask in masks]
        return RowData(self.inputs.adjustments, originals, self._memory.join_in_scratch(pieces) if pieces else None)

    def _download_tokens(self, shape: StepShape) -> Callable[[], npt.NDArray[np.int32]]:
        self._sampler.history.fill_in(tokens := self.inputs.tokens(shape), self.inputs.context(shape).entries)
        return self._memory.download_later(tokens)

    def _graph(self, shape: StepShape) -> Graph:
        if shape not in self._graphs:
            self._graphs[shape] = self._recorder.record(functools.partial(self._launch, shape, self._hidden))
        return self._graphs[shape]

    def _launch(self, shape: StepShape, hidden: Array) -> None:
        tokens, context = self.inputs.tokens(shape), self.inputs.context(shape)
        self._sampler.history.fill_in(tokens, context.entries)
        self._decoder.forward(tokens, context, hidden[: shape.rows])
