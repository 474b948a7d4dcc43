"""What OpenAI's two APIs with a list of choices share."""

import functools
import time
from collections.abc import Callable
from typing import Any

from pydantic import AliasChoices, Field

from qdequant.models.completion import Completion
from qdequant.models.model import Model
from qdequant.server.errors import ApiError
from qdequant.server.exchange import Exchange, Served
from qdequant.server.fields import PLAIN_TEXT, Count, Fields, Format, Sampling
from qdequant.server.wire import data_event, new_id, to_json

Speller = Callable[[int], tuple[str, bytes]]
"""Gives a token's name in log-probabilities, and its bytes."""
_LEAST_LOGPROB = -9999.0
"""JSON has no infinity."""


class _StreamOptions(Fields):
    include_usage: bool = False


class ChoicesBody(Sampling):
    n: Count = Field(1, validation_alias=AliasChoices("n", "n_cmpl"))
    stream_options: _StreamOptions = _StreamOptions()
    response_format: Format = PLAIN_TEXT


class ChoicesExchange(Exchange):
    def _set_up(self, body: ChoicesBody, served: Served, id_prefix: str, chunk_object: str) -> None:
        self.is_streamed, self.choices_per_prompt, self._served = body.stream, body.n, served
        self._spell: Speller = functools.cache(functools.partial(_spell, served.model))
        self._includes_usage = body.stream_options.include_usage
        self._head = {"id": new_id(id_prefix), "created": int(time.time()), "model": body.model or served.name}
        usage = {"usage": None} if self._includes_usage else {}
        self._chunk_head = self._head | {"object": chunk_object} | usage
        self._chunk_start = f'data: {to_json(self._chunk_head)[:-1]},"choices":['

    def finish(self, completions: list[Completion]) -> str:
        usage = data_event(self._chunk_head | {"choices": [], "usage": self._usage(completions)})
        return f"{usage if self._includes_usage else ''}data: [DONE]\n\n"

    def fail(self, error: ApiError) -> str:
        return data_event(error.for_openai())

    def _chunk(self, choice: dict[str, Any]) -> str:
        return f"{self._chunk_start}{to_json(choice)}]}}\n\n"

    def _usage(self, completions: list[Completion]) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        firsts = completions[:: self.choices_per_prompt]
        prompt, generated = sum(each.prompt_tokens for each in firsts), sum(len(each.tokens) for each in completions)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(each.reasoning_tokens for each in completions)},
        }


def finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)


def _spell(model: Model, token: int) -> tuple[str, bytes]:
    """Parts of characters are named as OpenAI does, which keeps them apart."""
    spelling = model.token_bytes(token)
    try:
        return spelling.decode(), spelling
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling), spelling
