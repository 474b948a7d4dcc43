"""Scores a model on the second halves of a text's chunks, alone or beside a base."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from qdequant.device import Array, Backend
from qdequant.files.progress import progress_bar
from qdequant.models.layers.decoder import Decoder
from qdequant.models.layers.kernels import Kernels
from qdequant.models.scoring.chunk_model import ChunkModel
from qdequant.models.scoring.chunk_runner import ChunkRunner
from qdequant.models.scoring.statistics import Scores, Statistics
from qdequant.models.scoring.steps import Chunks, even_parts
from qdequant.models.scoring.token_scorer import TOKEN_SCORE, TokenScorer
from qdequant.models.text.keys import has_vocabulary
from qdequant.models.text.same_vocabulary import first_difference
from qdequant.ptx import WORD_BYTES

_BATCH_BYTES, _TURN_BYTES = 2**29, 2**31
"""The most of one model's hidden states, counted in float32: on the GPU, and on the host when the models take turns."""


def check_same_vocabulary(model: ChunkModel, base: ChunkModel) -> None:
    refusal = f"the base {base.path} must have the vocabulary of {model.path}"
    for each in model, base:
        if not has_vocabulary(each.metadata):
            raise ValueError(f"{refusal}, found none in {each.path}")
    if difference := first_difference(model.metadata, base.metadata):
        token, *texts = difference
        expected, found = ("absent" if text is None else repr(text) for text in texts)
        raise ValueError(f"{refusal}, in which token {token} is {expected}, found {found}")
    if base.vocab_size != model.vocab_size:
        raise ValueError(f"{refusal}, which has {model.vocab_size} tokens, found {base.vocab_size}")


class _Pending(NamedTuple):
    batch: range
    wait: Callable[[], npt.NDArray[np.int32]]
    """Gives the words of a `TOKEN_SCORE` for each scored token."""


class Evaluation:
    """Goes through the chunks in batches, of which it keeps the hidden states. Logits exist only a slice at a time."""

    def __init__(
        self, backend: Backend, model: ChunkModel, base: ChunkModel | None, chunks: Chunks, progress: bool = False
    ) -> None:
        if (highest := int(chunks.max())) >= model.vocab_size:
            raise ValueError(f"{model.path} must embed the text's token {highest}, found {model.vocab_size} embeddings")
        self._backend, self._memory, self._progress = backend, backend.memory, progress
        self._model, self._base, self._chunks = model, base, chunks
        self._models, context = [model, base] if base else [model], chunks.shape[1]
        self._scored = range(context // 2, context - 1)
        """The positions whose predictions count. The last one's target would lie in the next chunk."""
        self._chunk_bytes = len(self._scored) * max(each.hidden_size for each in self._models) * WORD_BYTES
        most_chunks = min(model.chunks_in_step, max(_BATCH_BYTES // self._chunk_bytes, 1))
        self._batches = list(even_parts(len(chunks), most_chunks))
        self._batch_sizes = set(map(len, self._batches))
        self._hidden_bytes = len(self._models) * max(self._batch_sizes) * self._chunk_bytes
        self._scorer = TokenScorer(Kernels(backend), model.vocab_size)
        self._statistics = Statistics(has_base=base is not None)

    def run(self) -> Scores:
        largest = max(self._batch_sizes)
        if not self._base:
            self._score(self._batches, self._load(self._model))
        elif sum(each.usual_bytes(largest) for each in self._models) <= self._free_bytes():
            self._score_together(self._base, reserved=self._model.usual_bytes(largest))
        else:
            for turn in even_parts(len(self._batches), max(_TURN_BYTES // (largest * self._chunk_bytes), 1)):
                self._score_in_turn(self._base, self._batches[turn.start : turn.stop])
                self._release_dropped()
        return self._statistics.scores()

    def _score_together(self, base: ChunkModel, reserved: int) -> None:
        runner = self._load(base, reserved)
        states = (self._hidden_states(runner, batch) for batch in self._batches)
        self._score(self._batches, self._load(self._model), runner.decoder, states)

    def _score_in_turn(self, base: ChunkModel, batches: Sequence[range]) -> None:
        """The base runs first, and leaves the GPU but for its head. Its hidden states wait on the host."""
        runner = self._load(base)
        on_host = [self._memory.download(self._hidden_states(runner, batch)) for batch in self._shown("base", batches)]
        (head := runner.decoder).drop_blocks()
        del runner
        self._release_dropped()
        self._score(batches, self._load(self._model), head, map(self._memory.upload_to_scratch, on_host))

    def _score(
        self,
        batches: Sequence[range],
        runner: ChunkRunner,
        base_head: Decoder | None = None,
        base_states: Iterable[Array] = (),
    ) -> None:
        """Reads a batch's scores only once the next is launched, so that the GPU never waits for the host."""
        pending, base_states = None, iter(base_states)
        for batch in self._shown("eval", batches):
            earlier, pending = pending, self._launch(batch, runner, base_head, next(base_states, None))
            if earlier:
                self._collect(earlier)
        assert pending
        self._collect(pending)

    def _launch(self, batch: range, runner: ChunkRunner, base_head: Decoder | None, base_states: Array) -> _Pending:
        heads = [
            (runner.decoder, self._hidden_states(runner, batch)),
            *([(base_head, base_states)] if base_head else []),
        ]
        following = self._chunks[batch.start : batch.stop, self._scored.start + 1 : self._scored.stop + 1]
        targets = self._memory.upload_to_scratch(following.reshape(-1))
        scores = self._memory.scratch((len(targets), TOKEN_SCORE.size // WORD_BYTES), np.int32)
        for first in range(0, len(targets), runner.head_rows):
            rows = slice(first, first + runner.head_rows)
            self._scorer(targets[rows], scores[rows], *(head.logits(states[rows]) for head, states in heads))
        return _Pending(batch, self._memory.download_later(scores))

    def _collect(self, pending: _Pending) -> None:
        scores = pending.wait().view(TOKEN_SCORE.dtype).reshape(len(pending.batch), -1)
        for model, field in zip(self._models, ("nll", "base_nll"), strict=False):
            if len(failed := np.argwhere(~np.isfinite(scores[field]))):
                chunk, row = failed[0]
                raise FloatingPointError(
                    f"the logits of {model.description} must be finite, "
                    f"found NaN or Inf in chunk {pending.batch[chunk] + 1}, at position {self._scored[row]}"
                )
        self._statistics.add(scores)

    def _hidden_states(self, runner: ChunkRunner, batch: range) -> Array:
        return runner.hidden_states(self._chunks[batch.start : batch.stop], self._scored)

    def _load(self, model: ChunkModel, reserved: int = 0) -> ChunkRunner:
        try:
            return model.load(self._backend, self._batch_sizes, self._free_bytes() - reserved, self._progress)
        except MemoryError as error:
            raise MemoryError(f"{model.path} does not fit: {error}") from None

    def _free_bytes(self) -> int:
        return self._memory.free_bytes() - self._hidden_bytes

    def _release_dropped(self) -> None:
        self._backend.driver.synchronize()
        gc.collect()  # cycles of references would keep a dropped model's arrays
        self._memory.release_unused()

    def _shown(self, label: str, batches: Sequence[range]) -> Iterator[range]:
        with progress_bar(label, sum(map(len, batches)), self._progress, unit="chunk") as advance:
            for batch in batches:
                yield batch
                advance(len(batch))
