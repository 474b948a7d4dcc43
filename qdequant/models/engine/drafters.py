"""The three ways to guess a sequence's next tokens. Each leaves its drafts in the history, and none involves the host.

A drafter with layers keeps their state beside the target's, in the same slots and pages and under the same tables. So
it makes each draft by a pass over all of the step's rows, in which those after the drafts so far count for nothing:

    pass 1    token  ·        ·        ·       gives draft 1
    pass 2    token  draft 1  ·        ·       gives draft 2
    pass 3    token  draft 1  draft 2  ·       gives draft 3
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from qdequant.device import Array
from qdequant.kvcache.model_cache import MAX_DRAFTS
from qdequant.models.engine.history import HISTORY, History
from qdequant.models.engine.request import TokenArray
from qdequant.models.engine.sampler import Sampler, Verifier
from qdequant.models.engine.samples import MAX_LOGPROBS, SAMPLE_ROW
from qdequant.models.layers.context import ForwardContext
from qdequant.models.layers.decoder import Decoder
from qdequant.models.layers.delta_rule import ENTRY
from qdequant.models.layers.gather import gather_rows
from qdequant.models.layers.kernels import KernelFile, Kernels
from qdequant.models.layers.mtp import MtpBlock
from qdequant.ptx import LANES
from qdequant.structs import Struct, pointer

MAX_MATCH = 48
"""N-grams compare no more tokens than this."""

_NGRAM_PARAMETERS = Struct("NgramParameters", rows=pointer("const SampleRow"), history=HISTORY, results=pointer())
_PREVIOUS_PARAMETERS = Struct(
    "PreviousParameters",
    entries=pointer("const Entry"),
    hidden=pointer("const void"),  # null for zeros
    kept=pointer(),
    out=pointer(),
    num_entries=np.int32,
    keeps=np.uint32,
)
_MAX_NGRAM_THREADS, _THREAD_TOKENS = 1024, 16
_PREVIOUS_THREADS, _VECTOR_BYTES = 512, 8


class DraftStep(NamedTuple):
    """A verifying step on the device, before its drafts are made."""

    tokens: Array
    context: ForwardContext
    sample_rows: Array
    adjustments: Array
    drafting_rows: Array
    """(drafts, entries): the row whose logits give each draft, or -1 where an entry has fewer."""


class Drafter:
    """A step calls these in their order. `propose` and `observe` may be recorded in graphs."""

    has_layers = False
    """Without any, it has nothing to propose or observe."""

    def __init__(self, kernels: Kernels, history: History) -> None:
        self._backend, self._history, self.verifier = kernels.backend, history, Verifier(kernels, history)

    def propose(self, step: DraftStep) -> None:
        """Makes the drafts of a verifying step, ahead of the target's forward pass."""

    def start(self, slot: int, tokens: TokenArray) -> None:
        """The step is the first in which the slot has this sequence. It has no drafts there."""
        self._history.write(slot, tokens)

    def look_ahead(self, sample_rows: Array, results: Array) -> None:
        """Follows any step's sampling, and may add to its results."""

    def observe(self, tokens: Array, hidden: Array, context: ForwardContext) -> None:
        """Brings its layers' state up to a step's rows, whose final states in the target are `hidden`."""


class NgramDrafter(Drafter):
    """It drafts after every step, so the host hears how good a place it has found before it chooses to verify that."""

    def __init__(self, kernels: Kernels, history: History) -> None:
        super().__init__(kernels, history)
        threads = min(max(history.size // _THREAD_TOKENS, LANES), _MAX_NGRAM_THREADS)
        constants = {"THREADS": threads, "MAX_LOGPROBS": MAX_LOGPROBS, "MAX_DRAFTS": MAX_DRAFTS, "MAX_MATCH": MAX_MATCH}
        file = KernelFile("sample/ngram.cu", constants, (SAMPLE_ROW, HISTORY, _NGRAM_PARAMETERS))
        self._search = kernels.kernel(file, "draft_ngram", threads)

    def look_ahead(self, sample_rows: Array, results: Array) -> None:
        self._search((len(sample_rows), 1, 1), rows=sample_rows, history=self._history.fields, results=results)


class _DrafterWithLayers(Drafter, ABC):
    has_layers = True

    def __init__(self, kernels: Kernels, history: History, layers: Decoder | MtpBlock) -> None:
        super().__init__(kernels, history)
        self._logits, self._sampler = layers.logits, Sampler(kernels, layers.vocab_size, history)
        self._hidden_size, self._hidden_dtype = layers.hidden_size, layers.hidden_dtype

    def propose(self, step: DraftStep) -> None:
        context, hidden = step.context._replace(entries=step.context.entries._replace(keeps_first_row=False)), None
        for rows in step.drafting_rows:
            self._history.fill_in(step.tokens, context.entries)
            hidden = self._forward(step.tokens, hidden, context)
            logits = self._logits(gather_rows(self._backend, hidden, rows))
            self._sampler.draft(logits, step.sample_rows, rows, step.adjustments)

    @abstractmethod
    def _forward(self, tokens: Array, last_pass: Array, context: ForwardContext) -> Array:
        """One pass. It gives hidden states, and takes those of the pass before, or None."""

    def _new_hidden(self, tokens: Array) -> Array:
        return self._backend.memory.scratch((len(tokens), self._hidden_size), self._hidden_dtype)


class ModelDrafter(_DrafterWithLayers):
    def __init__(self, kernels: Kernels, history: History, model: Decoder) -> None:
        super().__init__(kernels, history, model)
        self._model = model

    def observe(self, tokens: Array, hidden: Array, context: ForwardContext) -> None:
        self._forward(tokens, None, context)

    def _forward(self, tokens: Array, last_pass: Array, context: ForwardContext) -> Array:
        self._model.forward(tokens, context, hidden := self._new_hidden(tokens))
        return hidden


class MtpDrafter(_DrafterWithLayers):
    """The first row after a cached prefix takes zeros for the state before it, as the first of a sequence does."""

    def __init__(self, kernels: Kernels, history: History, block: MtpBlock) -> None:
        super().__init__(kernels, history, block)
        self._block, memory, kept_rows = block, kernels.backend.memory, MAX_DRAFTS + 1
        zeros = np.zeros((kept_rows, block.hidden_size), block.hidden_dtype)
        self._zeros = memory.allocate(zeros.shape, zeros.dtype)
        self._kept = memory.allocate((history.num_slots, *zeros.shape), zeros.dtype)
        memory.write(self._zeros, zeros)
        vectors = zeros[0].nbytes // _VECTOR_BYTES
        constants = {"THREADS": _PREVIOUS_THREADS, "ROW_VECTORS": vectors, "KEPT_ROWS": kept_rows}
        file = KernelFile("previous_hidden.cu", constants, (ENTRY, _PREVIOUS_PARAMETERS))
        self._previous_hidden = kernels.kernel(file, "previous_hidden", _PREVIOUS_THREADS)

    def start(self, slot: int, tokens: TokenArray) -> None:
        super().start(slot, tokens)
        self._backend.memory.copy(self._kept[slot], self._zeros)

    def observe(self, tokens: Array, hidden: Array, context: ForwardContext) -> None:
        self._block.append(tokens, self._previous(tokens, hidden, context, keeps=True), context)

    def _forward(self, tokens: Array, last_pass: Array, context: ForwardContext) -> Array:
        states = self._previous(tokens, last_pass, context, keeps=False)
        self._block.forward(tokens, states, context, states)
        return states

    def _previous(self, tokens: Array, hidden: Array, context: ForwardContext, keeps: bool) -> Array:
        table, out = context.entries.table, self._new_hidden(tokens)
        arrays = {"entries": table, "hidden": hidden, "kept": self._kept, "out": out}
        self._previous_hidden((len(tokens), 1, 1), **arrays, num_entries=len(table), keeps=keeps)
        return out
