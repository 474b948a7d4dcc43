"""A step's batch on the device. Where each part lies depends only on the step's shape, so graphs can find it."""

import functools
from typing import NamedTuple

import numpy as np

from qdequant.device import Array
from qdequant.device.memory import DeviceMemory
from qdequant.kvcache.model_cache import MAX_DRAFTS
from qdequant.models.engine.batch import Batch
from qdequant.models.engine.samples import SAMPLE_ROW
from qdequant.models.engine.shapes import MAX_HEAD_ROWS, StepShape
from qdequant.models.engine.state import StateStore
from qdequant.models.layers.context import ForwardContext
from qdequant.models.layers.delta_rule import ENTRY_FIELDS, Entries
from qdequant.ptx import VECTOR_BYTES, WORD_BYTES
from qdequant.sizes import round_up

_ROW_WORDS, _SECTION_WORDS = SAMPLE_ROW.size // WORD_BYTES, VECTOR_BYTES // WORD_BYTES
_FIRST_ADJUSTMENT_BYTES = 1 << 18


class _Sections(NamedTuple):
    """Those that the shape fixes. The samples' two come after them."""

    tokens: slice
    entries: slice
    drafting_rows: slice

    def of_samples(self, count: int) -> tuple[slice, slice]:
        """Where the `sample_rows` and the `sampled_rows` lie."""
        records = _after(self.drafting_rows, count * _ROW_WORDS)
        return records, _after(records, count + MAX_HEAD_ROWS)


class Inputs:
    def __init__(self, memory: DeviceMemory, state: StateStore, most_rows: int) -> None:
        largest = _sections(StepShape(most_rows, most_rows, most_rows, drafts=MAX_DRAFTS))
        most_words = largest.of_samples(most_rows)[-1].stop
        self._memory, self._words = memory, memory.allocate((most_words,), np.int32)
        self.adjustments = memory.allocate((_FIRST_ADJUSTMENT_BYTES,), np.uint8)
        """It is replaced when a batch outgrows it."""
        self._state, self.sees_own_rows = state, True
        """If false, a prefill sees its own keys and values as decoding would, which shows the cache's error."""

    def tokens(self, shape: StepShape) -> Array:
        return self._words[_sections(shape).tokens]

    def context(self, shape: StepShape) -> ForwardContext:
        table = self._words[_sections(shape).entries].reshape(-1, len(ENTRY_FIELDS))
        entries = Entries(table, shape.decodes, shape.drafts + 1)
        sees_own_rows = self.sees_own_rows and shape.prefills > 0
        return ForwardContext(entries, self._state.kv_cache, sees_own_rows, self._state.recurrent, shape.exact_rows)

    def drafting_rows(self, shape: StepShape) -> Array:
        """As in `DraftStep`."""
        return self._words[_sections(shape).drafting_rows].reshape(shape.drafts, shape.decodes)

    def sample_rows(self, shape: StepShape) -> Array:
        return self._words[_sections(shape).of_samples(shape.rows)[0]]

    def upload(self, batch: Batch, shape: StepShape) -> tuple[Array, Array]:
        """Gives the batch's `sampled_rows`, followed by zeros, and its `sample_rows`."""
        count, decodes = len(batch.sampled_rows), batch.num_decodes
        tokens, entries, drafting = sections = _sections(shape)
        records, sampled = sections.of_samples(count)
        words = np.zeros(sampled.stop, np.int32)
        words[tokens][: len(batch.tokens)] = batch.tokens
        table = words[entries].reshape(-1, len(ENTRY_FIELDS))
        table[:, 0] = len(batch.tokens)  # padding begins where the rows end, so that the prefills stay in order
        table[:decodes] = batch.entries[:decodes]
        table[shape.decodes :][: len(batch.entries) - decodes] = batch.entries[decodes:]
        if shape.drafts:
            (first_rows, rows), draft = table.T[:2], np.arange(shape.drafts)[:, None]
            words[drafting] = np.where(draft + 1 < rows, first_rows + draft, -1).reshape(-1)
        words[records], words[sampled][:count] = np.frombuffer(batch.sample_rows, np.int32), batch.sampled_rows
        self._memory.write(self._words[: len(words)], words)
        if len(batch.adjustments) > len(self.adjustments):
            self.adjustments = self._memory.allocate((2 * len(batch.adjustments),), np.uint8)
        if batch.adjustments:
            self._memory.write(self.adjustments[: len(batch.adjustments)], np.frombuffer(batch.adjustments, np.uint8))
        return self._words[sampled], self._words[records].reshape(count, _ROW_WORDS)


@functools.lru_cache(maxsize=1024)
def _sections(shape: StepShape) -> _Sections:
    tokens = slice(0, shape.rows)
    entries = _after(tokens, (shape.decodes + shape.prefills) * len(ENTRY_FIELDS))
    return _Sections(tokens, entries, _after(entries, shape.drafts * shape.decodes))


def _after(section: slice, size: int) -> slice:
    start = round_up(section.stop, _SECTION_WORDS)
    return slice(start, start + size)
