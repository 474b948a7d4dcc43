"""Scores a model on the second halves of a text's chunks, alone or beside a base."""

from collections.abc import Sequence

import numpy as np

from qdequant.device import Array
from qdequant.files.progress import progress_bar
from qdequant.models.layerwise.model import LayerwiseModel
from qdequant.models.layerwise.steps import even_parts
from qdequant.models.scoring.statistics import Scores, Statistics
from qdequant.models.scoring.token_scorer import TOKEN_SCORE, TokenScorer
from qdequant.ptx import WORD_BYTES


class Evaluation:
    """In each pass, some chunks go through one model and then the other. Logits exist only a slice at a time."""

    def __init__(self, model: LayerwiseModel, base: LayerwiseModel | None) -> None:
        """Both must have the same chunks."""
        if base and base.vocab_size != model.vocab_size:
            raise ValueError(
                f"the base {base.path} must have the vocabulary of {model.path}, "
                f"which has {model.vocab_size} tokens, found {base.vocab_size}"
            )
        self._models = [model, base] if base else [model]
        self._chunks, self._memory = model.chunks, model.backend.memory
        context = self._chunks.shape[1]
        self._scored = range(context // 2, context - 1)
        """The positions whose predictions count. The last one's target would lie in the next chunk."""
        self._scorer, self._statistics = TokenScorer(model.kernels, model.vocab_size), Statistics(base is not None)

    def run(self) -> Scores:
        most_chunks = min(each.most_chunks for each in self._models)
        passes, stages = list(even_parts(len(self._chunks), most_chunks)), sum(len(own.stages) for own in self._models)
        with progress_bar("eval", len(passes) * stages, self._models[0].progress, unit="block") as count_stages:
            for part in passes:
                chunks = self._chunks[part.start : part.stop]
                self._score(part, [each.hidden_states(chunks, self._scored, count_stages) for each in self._models])
        return self._statistics.scores()

    def _score(self, part: range, hidden_states: Sequence[Array]) -> None:
        following = self._chunks[part.start : part.stop, self._scored.start + 1 : self._scored.stop + 1]
        targets, head_rows = self._memory.upload_to_scratch(following.reshape(-1)), self._models[0].steps.head_rows
        words = self._memory.scratch((len(targets), TOKEN_SCORE.size // WORD_BYTES), np.int32)
        for first in range(0, len(targets), head_rows):
            rows = slice(first, first + head_rows)
            logits = (model.logits(hidden[rows]) for model, hidden in zip(self._models, hidden_states, strict=True))
            self._scorer(targets[rows], words[rows], *logits)
        scores = self._memory.download(words).view(TOKEN_SCORE.dtype).reshape(len(part), -1)
        for model, field in zip(self._models, ("nll", "base_nll"), strict=False):
            model.matrices.free_all()
            if len(failed := np.argwhere(~np.isfinite(scores[field]))):
                chunk, row = failed[0]
                raise FloatingPointError(
                    f"the logits of {model.description} must be finite, "
                    f"found NaN or Inf in chunk {part[chunk] + 1}, at position {self._scored[row]}"
                )
        self._statistics.add(scores)
