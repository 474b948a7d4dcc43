"""Runs batches on the device, and never waits for it."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from qdequant.device import Array, Backend
from qdequant.formats import find_format
from qdequant.models.engine.batch import Batch
from qdequant.models.engine.request import Mask
from qdequant.models.engine.sampler import SAMPLE, SAMPLE_ROW, Sampler
from qdequant.models.engine.shapes import MAX_GRAPH_ROWS, MAX_HEAD_ROWS, Shapes, StepShape
from qdequant.models.engine.state import StateStore
from qdequant.models.layers.context import ForwardContext
from qdequant.models.layers.decoder import Decoder
from qdequant.models.layers.delta_rule import ENTRY_FIELDS, Entries
from qdequant.ops.dequantize.launch import launch_dequantize
from qdequant.ptx import VECTOR_BYTES, WORD_BYTES
from qdequant.sizes import round_up
from qdequant.tensor.layout import layout_of
from qdequant.tensor.packed import BYTE, PackedData

PendingSamples = Callable[[], npt.NDArray[np.void]]
"""Waits for a step to end, and gives a `SAMPLE` for each of its sampled rows."""

_ROW_WORDS, _SAMPLE_WORDS = SAMPLE_ROW.size // WORD_BYTES, SAMPLE.itemsize // WORD_BYTES
_SECTION_WORDS = VECTOR_BYTES // WORD_BYTES


class Hidden(NamedTuple):
    """A step's last hidden states, and what sampling needs beside them on the device. They last until the next step."""

    states: Array
    sampled_rows: Array
    """Followed by zeros, for the rows that pad the head's product."""
    sample_rows: Array
    adjustments: Array


class Runner:
    def __init__(self, backend: Backend, decoder: Decoder, sampler: Sampler, state: StateStore, shapes: Shapes) -> None:
        self._backend, self._memory = backend, backend.memory
        self._decoder, self._sampler, self._state, self._shapes = decoder, sampler, state, shapes
        self.sees_own_rows = True
        """If false, a prefill sees its own keys and values as decoding would, which shows the cache's error."""
        self._recorder, self._graphs = backend.driver.recorder(), dict[StepShape, Callable[[], object]]()
        self._usual_graphs = iter(shapes.usual_graphs())
        # Graphs find their inputs and leave their results in these two.
        most_rows = shapes.row_sizes[-1]
        most_words = most_rows * (2 * len(ENTRY_FIELDS) + _ROW_WORDS + 2) + MAX_HEAD_ROWS + 4 * _SECTION_WORDS
        self._inputs = self._memory.allocate((most_words,), np.int32)
        hidden_shape = min(most_rows, MAX_GRAPH_ROWS), decoder.hidden_size
        self._hidden = self._memory.allocate(hidden_shape, decoder.hidden_dtype)

    def record_ahead(self) -> bool:
        """Records one of the usual graphs, or gives False. Any other is recorded when a step first has its shape."""
        if shape := next(self._usual_graphs, None):
            self._state.reserve({}, shape)
            self._graph(shape)
        return shape is not None

    def forward(self, batch: Batch) -> Hidden:
        entries = batch.entries.tolist()
        _, _, _, last_start, *_ = entries[-1]
        shape = self._shapes.of_step(len(batch.tokens), batch.num_decodes, len(entries) - batch.num_decodes, last_start)
        self._state.reserve({slot: rows for _, rows, slot, *_ in entries}, shape)
        sampled, records = self._upload(batch, shape)
        adjustments = None
        if batch.adjustments:
            adjustments = self._memory.upload_to_scratch(np.frombuffer(batch.adjustments, np.int32))
        if shape.rows <= MAX_GRAPH_ROWS:
            self._graph(shape)()
            states = self._hidden
        else:
            states = self._memory.scratch((shape.rows, self._decoder.hidden_size), self._decoder.hidden_dtype)
            self._launch(shape, states)
        return Hidden(
            states,
            self._inputs[sampled],
            self._inputs[records].reshape(len(batch.sampled_rows), _ROW_WORDS),
            adjustments,
        )

    def sample(self, hidden: Hidden, batch: Batch, masks: Sequence[Mask | None] = ()) -> PendingSamples:
        """`masks` are those that the batch counts. None allows every token."""
        on_device = None
        if masks:
            on_device = self._memory.join_in_scratch([mask or self._sampler.full_mask for mask in masks])
        count = len(batch.sampled_rows)
        results = self._memory.scratch((max(count, 1), _SAMPLE_WORDS), np.int32)  # never empty, to mark the step's end
        for first in range(0, count, MAX_HEAD_ROWS):
            own = slice(first, min(first + MAX_HEAD_ROWS, count))
            size = self._shapes.of_head(own.stop - first)
            if count == len(batch.tokens) and first + size <= len(hidden.states):
                states = hidden.states[first : first + size]
            else:
                states = self._gather(hidden.states, hidden.sampled_rows[first : first + size])
            logits = self._decoder.logits(states)
            self._sampler.sample(logits, hidden.sample_rows[own], hidden.adjustments, results[own], on_device)
        on_host = self._memory.download_later(results)
        return lambda: on_host()[:count].view(SAMPLE)[:, 0]

    def write_logits(self, hidden: Hidden, first_row: int, out: Array) -> None:
        """Fills `out` with the logits of the rows from `first_row` on."""
        for done in range(0, len(out), MAX_HEAD_ROWS):
            own = out[done : done + MAX_HEAD_ROWS]
            rows = first_row + done + np.arange(self._shapes.of_head(len(own)), dtype=np.int32) % len(own)
            logits = self._decoder.logits(self._gather(hidden.states, self._memory.upload_to_scratch(rows)))
            self._memory.copy(own, logits[: len(own)])

    def _graph(self, shape: StepShape) -> Callable[[], object]:
        if shape not in self._graphs:
            self._graphs[shape] = self._recorder.record(functools.partial(self._launch, shape, self._hidden))
        return self._graphs[shape]

    def _launch(self, shape: StepShape, hidden: Array) -> None:
        tokens, entries = (self._inputs[section] for section in _sections(shape))
        context = ForwardContext(
            Entries(entries.reshape(-1, len(ENTRY_FIELDS)), shape.decodes),
            self._state.kv_cache,
            self.sees_own_rows and shape.prefills > 0,
            self._state.recurrent,
        )
        self._sampler.fill_in(tokens)
        self._decoder.forward(tokens, context, hidden[: shape.rows])

    def _upload(self, batch: Batch, shape: StepShape) -> tuple[slice, slice]:
        """Brings the batch to the device in one copy, and says where its sampled rows and their records are."""
        count, decodes = len(batch.sampled_rows), batch.num_decodes
        tokens, entries, records, sampled = _sections(shape, count * _ROW_WORDS, count + MAX_HEAD_ROWS)
        words = np.zeros(sampled.stop, np.int32)
        words[tokens][: len(batch.tokens)] = batch.tokens
        table = words[entries].reshape(-1, len(ENTRY_FIELDS))
        table[:, 0] = len(batch.tokens)  # padding begins where the rows end, so that the prefills stay in order
        table[:decodes] = batch.entries[:decodes]
        table[shape.decodes :][: len(batch.entries) - decodes] = batch.entries[decodes:]
        words[records], words[sampled][:count] = np.frombuffer(batch.sample_rows, np.int32), batch.sampled_rows
        self._memory.write(self._inputs[: len(words)], words)
        return sampled, records

    def _gather(self, states: Array, rows: Array) -> Array:
        out = self._memory.scratch((len(rows), states.shape[1]), states.dtype)
        layout = layout_of(find_format(hidden_format(self._decoder)), states.shape, states.nbytes)
        launch_dequantize(self._backend, PackedData(states.reshape(-1).view(BYTE), layout), out, rows)
        return out


def hidden_format(decoder: Decoder) -> str:
    """The ggml type of the hidden states, by whose `dequantize` their rows are picked."""
    return "F16" if decoder.hidden_dtype == "float16" else "F32"


def _sections(shape: StepShape, *more_sizes: int) -> list[slice]:
    """Where a step's tokens and entries lie among the inputs, and then any further sections."""
    sections, start = [], 0
    for size in shape.rows, (shape.decodes + shape.prefills) * len(ENTRY_FIELDS), *more_sizes:
        sections.append(slice(start, start + size))
        start += round_up(size, _SECTION_WORDS)
    return sections
