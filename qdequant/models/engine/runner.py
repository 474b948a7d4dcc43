"""Runs batches on the device, and never waits for it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from qdequant.device import Array, Backend
from qdequant.models.engine.batch import Batch
from qdequant.models.engine.drafters import Drafter, DraftStep
from qdequant.models.engine.inputs import Inputs
from qdequant.models.engine.request import Mask
from qdequant.models.engine.sampler import RowData, Sampler
from qdequant.models.engine.samples import SAMPLE
from qdequant.models.engine.shapes import DRAFT_LENGTHS, MAX_GRAPH_ROWS, MAX_HEAD_ROWS, Shapes, StepShape
from qdequant.models.engine.state import StateStore
from qdequant.models.layers.context import ForwardContext
from qdequant.models.layers.decoder import Decoder
from qdequant.models.layers.gather import gather_rows
from qdequant.ptx import WORD_BYTES

PendingSamples = Callable[[], npt.NDArray[np.void]]
"""Waits for a step to end, and gives a `SAMPLE` for each of its sampled rows."""

Graph = Callable[[], object]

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
    ) -> None:
        self._backend, self._memory, self._drafter = backend, backend.memory, drafter
        self._decoder, self._sampler, self._state, self._shapes = decoder, sampler, state, shapes
        self.sees_own_rows = True
        """If false, a prefill sees its own keys and values as decoding would, which shows the cache's error."""
        self._recorder, self._usual_graphs = backend.driver.recorder(), iter(shapes.usual_graphs())
        self._graphs, self._observing_graphs = dict[StepShape, Graph](), dict[StepShape, Graph]()
        self._drafting_graphs = dict[tuple[StepShape, int], Graph]()
        # Graphs find their inputs and leave their results in these two.
        most_rows = shapes.row_sizes[-1]
        self._inputs = Inputs(self._memory, most_rows)
        hidden_shape = min(most_rows, MAX_GRAPH_ROWS), decoder.hidden_size
        self._hidden = self._memory.allocate(hidden_shape, decoder.hidden_dtype)

    def record_ahead(self) -> bool:
        """Records one of the usual graphs, or gives False. Any other is recorded when a step first has its shape."""
        if shape := next(self._usual_graphs, None):
            self._state.reserve({}, shape)
            self._graph(shape)
            if self._drafter and self._drafter.has_layers:
                self._observing_graph(shape)
                for drafts in (n for n in DRAFT_LENGTHS if self._shapes.of_verifying_step(n + 1, 1, n) == shape):
                    self._drafting_graph(shape, drafts)
        return shape is not None

    def forward(self, batch: Batch) -> Hidden:
        entries, drafter = batch.entries.tolist(), self._drafter
        shape, rejected = self._shape_of(batch), drafter.verifier.rejected if drafter else None
        self._state.reserve({slot: rows for _, rows, slot, *_ in entries}, shape, batch.unverified_slots, rejected)
        if self._inputs.make_room_for(batch.adjustments):
            self._drafting_graphs.clear()
        sampled_rows, sample_rows = self._inputs.upload(batch, shape)
        tokens = self._draft(batch, shape) if batch.max_drafts else None
        if shape.rows <= MAX_GRAPH_ROWS:
            self._graph(shape)()
            states = self._hidden
        else:
            states = self._memory.scratch((shape.rows, self._decoder.hidden_size), self._decoder.hidden_dtype)
            self._launch(shape, states)
        if drafter:
            for slot, sequence in batch.new_sequences:
                drafter.start(slot, sequence)
        hidden = Hidden(states, shape, sampled_rows, sample_rows, tokens)
        if batch.num_masks:
            self._let_drafter_observe(hidden, batch)  # since a sequence may be copied or freed before it is sampled
        return hidden

    def sample(self, hidden: Hidden, batch: Batch, masks: Sequence[Mask | None] = ()) -> PendingSamples:
        """`masks` are those that the batch counts. None allows no token."""
        count, drafter = len(batch.sampled_rows), self._drafter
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
        if drafter and batch.max_drafts:
            drafter.verifier.accept(hidden.sample_rows, results)
        if drafter and count:
            drafter.look_ahead(hidden.sample_rows, results)
        on_host = self._memory.download_later(results)
        if not batch.num_masks:
            self._let_drafter_observe(hidden, batch)  # last, so that no token waits for it
        return lambda: on_host()[:count].view(SAMPLE)[:, 0]

    def write_logits(self, hidden: Hidden, first_row: int, out: Array) -> None:
        """Fills `out` with the logits of the rows from `first_row` on."""
        for done in range(0, len(out), MAX_HEAD_ROWS):
            own = out[done : done + MAX_HEAD_ROWS]
            rows = first_row + done + np.arange(self._shapes.of_head(len(own)), dtype=np.int32) % len(own)
            logits = self._decoder.logits(
                gather_rows(self._backend, hidden.states, self._memory.upload_to_scratch(rows))
            )
            self._memory.copy(own, logits[: len(own)])

    def _shape_of(self, batch: Batch) -> StepShape:
        rows, decodes = len(batch.tokens), batch.num_decodes
        if batch.max_drafts:
            return self._shapes.of_verifying_step(rows, decodes, batch.max_drafts)
        _, _, _, last_start, *_ = batch.entries[-1].tolist()
        return self._shapes.of_step(rows, decodes, len(batch.entries) - decodes, last_start)

    def _row_data(self, batch: Batch, masks: Sequence[Mask | None]) -> RowData:
        originals = self._memory.scratch((batch.num_originals,), np.float32) if batch.num_originals else None
        pieces = [mask or self._sampler.empty_mask for mask in masks]
        return RowData(self._inputs.adjustments, originals, self._memory.join_in_scratch(pieces) if pieces else None)

    def _draft(self, batch: Batch, shape: StepShape) -> Callable[[], npt.NDArray[np.int32]] | None:
        """Gives the `tokens` of `Hidden`."""
        assert self._drafter
        if self._drafter.has_layers:
            self._drafting_graph(shape, batch.max_drafts)()
        if not batch.num_masks:
            return None
        self._sampler.history.fill_in(tokens := self._inputs.tokens(shape), self._inputs.entries(shape))
        return self._memory.download_later(tokens)

    def _let_drafter_observe(self, hidden: Hidden, batch: Batch) -> None:
        if not (self._drafter and self._drafter.has_layers and batch.is_observed):
            return
        if hidden.shape.rows <= MAX_GRAPH_ROWS:
            self._observing_graph(hidden.shape)()
        else:
            self._observe(hidden.shape, hidden.states)

    def _graph(self, shape: StepShape) -> Graph:
        return self._recorded(self._graphs, shape, self._launch, shape, self._hidden)

    def _observing_graph(self, shape: StepShape) -> Graph:
        return self._recorded(self._observing_graphs, shape, self._observe, shape, self._hidden)

    def _drafting_graph(self, shape: StepShape, drafts: int) -> Graph:
        return self._recorded(self._drafting_graphs, (shape, drafts), self._propose, shape, drafts)

    def _recorded(self, graphs: dict[Any, Graph], key: object, launch: Callable[..., None], *arguments: Any) -> Graph:
        if key not in graphs:
            graphs[key] = self._recorder.record(functools.partial(launch, *arguments))
        return graphs[key]

    def _launch(self, shape: StepShape, hidden: Array) -> None:
        tokens, context = self._inputs.tokens(shape), self._context(shape)
        self._sampler.history.fill_in(tokens, context.entries)
        self._decoder.forward(tokens, context, hidden[: shape.rows])

    def _propose(self, shape: StepShape, drafts: int) -> None:
        assert self._drafter
        inputs, rows = self._inputs, self._inputs.drafting_rows(shape)[:drafts]
        self._drafter.propose(
            DraftStep(inputs.tokens(shape), self._context(shape), inputs.sample_rows(shape), inputs.adjustments, rows)
        )

    def _observe(self, shape: StepShape, hidden: Array) -> None:
        assert self._drafter
        self._drafter.observe(self._inputs.tokens(shape), hidden[: shape.rows], self._context(shape))

    def _context(self, shape: StepShape) -> ForwardContext:
        sees_own_rows = self.sees_own_rows and shape.prefills > 0
        return ForwardContext(self._inputs.entries(shape), self._state.kv_cache, sees_own_rows, self._state.recurrent)
