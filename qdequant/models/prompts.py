"""Checks a call's prompts against a model's limits, and makes the engine's requests of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from qdequant.arguments import integer
from qdequant.errors import PromptTooLongError
from qdequant.models.engine.request import Call, EngineRequest, SamplingParams, token_array
from qdequant.models.options import checked_ids
from qdequant.models.text import Text
from qdequant.models.text.tokenizer import check_text

Tokens = Sequence[int] | npt.NDArray[np.integer[Any]]
Prompt = str | Tokens


@dataclass(frozen=True)
class Prompts:
    text: Text
    vocab_size: int
    context_length: int
    capacity: int

    @property
    def _longest(self) -> int:
        return min(self.context_length, self.capacity)

    def sampling_requests(
        self, prompts: Mapping[str, Prompt], params: SamplingParams, max_tokens: int | None
    ) -> list[EngineRequest]:
        call, requests = Call(), []
        most = self._longest if max_tokens is None else integer(max_tokens, "max_tokens", 0)
        for index, (name, prompt) in enumerate(prompts.items()):
            if not (ids := self._ids_of(prompt, name)):
                raise ValueError(f"{name} must have a token, found none")
            self.check_length(len(ids), name, spare=1)
            end = min(len(ids) + most, self._longest) - 1  # the reply's last token is not computed
            requests.append(EngineRequest(token_array(ids), params, len(ids) - 1, end, call, index))
        return requests

    def scoring_request(self, pair: Any, params: SamplingParams, index: int, call: Call) -> EngineRequest:
        if isinstance(pair, str | bytes) or not isinstance(pair, Sequence) or len(pair) != 2:
            raise TypeError(f"pair {index} must be a context and a continuation, found {pair!r:.80}")
        (context, continuation), name = pair, f"the context of pair {index}"
        self.refuse_hopeless([check_text(part, f"pair {index}") for part in pair if isinstance(part, str)], "a pair")
        if not (isinstance(context, str) and isinstance(continuation, str)):
            context = self._ids_of(context, name)
        if isinstance(continuation, str):
            context, continuation = self.text.encode_pair(context, continuation)
        context = checked_ids(context, name, self.vocab_size)
        continuation = checked_ids(continuation, f"the continuation of pair {index}", self.vocab_size)
        if not context:
            raise ValueError(f"{name} must have a token, found none")
        self.check_length(len(context) + len(continuation), f"pair {index}", spare=0)
        tokens = token_array(context + continuation)[:-1]
        return EngineRequest(tokens, params, len(context) - 1, len(tokens), call, index, targets=continuation)

    def check_length(self, length: int, name: str, spare: int, *, is_estimate: bool = False) -> None:
        for limit, what in (self.context_length, "context length"), (self.capacity, "capacity"):
            if length + spare > limit:
                found = f"about {length}" if is_estimate else length
                raise PromptTooLongError(
                    f"{name} must have at most {limit - spare} tokens for the model's {what} of {limit}, found {found}",
                    length=length,
                    limit=self._longest - spare,
                    context=self._longest,
                )

    def refuse_hopeless(self, parts: Sequence[str | int], name: str = "prompt") -> None:
        """Refuses texts and special tokens that are far too long, without the time and memory of encoding them all."""
        if length := self.text.estimate_excess(parts, self._longest):
            self.check_length(length, name, spare=1, is_estimate=True)

    def _ids_of(self, prompt: Prompt, name: str) -> list[int]:
        if isinstance(prompt, str):
            self.refuse_hopeless([check_text(prompt, name)], name)
            prompt = self.text.encode(prompt)
        return checked_ids(prompt, name, self.vocab_size)


def named(prompts: Iterable[Prompt]) -> dict[str, Prompt]:
    """The prompts by what an error calls them."""
    if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
        raise TypeError(f"prompts must be a list of texts or of lists of ids, found {type(prompts).__name__}")
    return {f"prompt {index}": prompt for index, prompt in enumerate(prompts)}
