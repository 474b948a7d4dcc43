"""Runs a drafter around the target's steps, in graphs where it has layers."""

import functools
from collections.abc import Callable

from qdequant.device import Array
from qdequant.device.driver import Recorder
from qdequant.models.engine.batch import Batch
from qdequant.models.engine.drafters import Drafter, DraftStep
from qdequant.models.engine.inputs import Inputs
from qdequant.models.engine.shapes import DRAFT_LENGTHS, MAX_GRAPH_ROWS, StepShape

Graph = Callable[[], object]


class Drafting:
    def __init__(self, drafter: Drafter, recorder: Recorder, inputs: Inputs) -> None:
        self.rejected = drafter.verifier.rejected
        self._drafter, self._recorder, self._inputs = drafter, recorder, inputs
        self._observing, self._proposing = dict[StepShape, Graph](), dict[tuple[StepShape, int], Graph]()
        self._adjustments = inputs.adjustments
        """The array that the proposing graphs read."""

    def record_ahead(self, shape: StepShape, hidden: Array) -> None:
        if self._drafter.has_layers:
            self._observing_graph(shape, hidden)
            for drafts in (length for length in DRAFT_LENGTHS if shape.drafts // 2 < length <= shape.drafts):
                self._proposing_graph(shape, drafts)

    def propose(self, batch: Batch, shape: StepShape) -> None:
        if self._drafter.has_layers:
            self._proposing_graph(shape, next(length for length in DRAFT_LENGTHS if length >= batch.max_drafts))()

    def start_sequences(self, batch: Batch) -> None:
        for slot, tokens in batch.new_sequences:
            self._drafter.start(slot, tokens)

    def follow_sampling(self, batch: Batch, sample_rows: Array, results: Array) -> None:
        if batch.max_drafts:
            self._drafter.verifier.accept(sample_rows, results)
        if len(sample_rows):
            self._drafter.look_ahead(sample_rows, results)

    def observe(self, batch: Batch, shape: StepShape, hidden: Array) -> None:
        """All steps that are short enough for a graph have their hidden states in the same array."""
        if not (self._drafter.has_layers and batch.is_observed):
            return
        if shape.rows <= MAX_GRAPH_ROWS:
            self._observing_graph(shape, hidden)()
        else:
            self._observer(shape, hidden)()

    def _observing_graph(self, shape: StepShape, hidden: Array) -> Graph:
        if shape not in self._observing:
            self._observing[shape] = self._recorder.record(self._observer(shape, hidden))
        return self._observing[shape]

    def _observer(self, shape: StepShape, hidden: Array) -> Callable[[], None]:
        tokens = self._inputs.tokens(shape)
        return functools.partial(self._drafter.observe, tokens, hidden[: shape.rows], self._inputs.context(shape))

    def _proposing_graph(self, shape: StepShape, drafts: int) -> Graph:
        inputs = self._inputs
        if self._adjustments is not inputs.adjustments:
            self._proposing, self._adjustments = {}, inputs.adjustments
        if (shape, drafts) not in self._proposing:
            arrays = inputs.sample_rows(shape), inputs.adjustments, inputs.drafting_rows(shape)[:drafts]
            step = DraftStep(inputs.tokens(shape), inputs.context(shape), *arrays)
            self._proposing[shape, drafts] = self._recorder.record(functools.partial(self._drafter.propose, step))
        return self._proposing[shape, drafts]
