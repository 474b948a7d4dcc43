"""What a caller gets of a reply: `Delta`s as it grows, and a `Completion` at its end."""

from dataclasses import dataclass, field
from typing import Any, Literal

from qdequant.models.engine.request import FinishReason


@dataclass(frozen=True)
class Delta:
    """The next part of a reply. The parts add up to its `Completion`, whose fields these are."""

    tokens: list[int]
    text: str | None
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    reasoning: str | None = None
    """In a chat it is a text, which may be empty. It comes before `text`, and that before `tool_calls`."""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """The calls that have just become whole."""


@dataclass(frozen=True)
class Completion:
    """A whole reply.

    Attributes:
        tokens: The reply without its stop. After a stop text it ends with the last token that lies wholly before
            that text and ends a character.
        text: The reply up to its stop, or None for a file whose vocabulary is absent or cannot be read. In a chat
            it is the answer alone.
        finish_reason: "stop", "length", "cancelled", or "tool_calls" for a reply that stopped and has calls.
        prompt_tokens: The prompt's length.
        cached_tokens: How much of the prompt was not computed again.
        logprobs: With the option `logprobs`, each token's log-probability.
        top_logprobs: With that option, the log-probabilities of the likeliest tokens in each one's place, by id.
        drafted_tokens, accepted_tokens: How many drafts the model has verified, and how many of those it kept.
        reasoning: In a chat, what the model reasoned, or None.
        tool_calls: In a chat, the calls in OpenAI's form.
        reasoning_tokens: How many of `tokens` went to reasoning.
        stop_text: The stop text that ended the reply, or None.
    """

    tokens: list[int]
    text: str | None
    finish_reason: FinishReason | Literal["tool_calls"]
    prompt_tokens: int
    cached_tokens: int
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    reasoning_tokens: int = 0
    stop_text: str | None = None
