"""Gathers a request's outputs on the engine's thread, and hands them to readers in other threads and event loops."""

import collections
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from qdequant.models.engine.request import FinishReason, Output
from qdequant.models.text import Detokenizer
from qdequant.models.text.reply_parser import Parsed, ReplyParser
from qdequant.models.text.stop_texts import StopTexts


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
        drafted_tokens, accepted_tokens: Of speculative decoding, and 0 without it.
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


class Signal:
    """Wakes those who wait for a condition. It takes no lock, so no reader can hold the engine up.

    A reader first adds itself, then tests the condition again, and only then sleeps.
    """

    def __init__(self) -> None:
        self.waiters = collections.deque[Callable[[], object]]()

    def wake_all(self) -> None:
        for _ in range(len(self.waiters)):  # one that is woken may be back before the loop ends
            with contextlib.suppress(RuntimeError):  # the waiter's event loop is closed
                self.waiters.popleft()()


class _HeldOutput(NamedTuple):
    output: Output
    text: str
    is_inside_character: bool


class Reply:
    """A `Listener`. It holds tokens back for as long as their text might be the beginning of a stop text."""

    def __init__(
        self,
        detokenizer: Detokenizer | None,
        stop_texts: Sequence[str],
        has_logprobs: bool,
        parser: ReplyParser | None = None,
    ) -> None:
        self._detokenizer, self._has_logprobs, self._parser = detokenizer, has_logprobs, parser
        self._stop_texts = StopTexts(stop_texts) if stop_texts else None
        self._held: list[_HeldOutput] = []
        self._num_given_characters = self._num_reasoning_tokens = 0
        self._deltas: list[Delta] = []
        self.unread = collections.deque[Delta]()
        self.has_news, self.has_ended = Signal(), Signal()
        self.last: Output | None = None
        """The output that ended the request. It is set after the last delta is added."""

    def __call__(self, output: Output) -> bool:
        piece = "" if output.token is None or self._detokenizer is None else self._detokenizer.add(output.token)
        if output.finish_reason and self._detokenizer:
            piece += self._detokenizer.finish()
        self._held.append(_HeldOutput(output, piece, bool(self._detokenizer and self._detokenizer.is_inside_character)))
        if self._stop_texts and self._stop_texts.add(piece):
            output = output._replace(finish_reason="stop")
            self._give(self._stop_texts.num_safe_characters, is_last=True, is_cut_off=True)
        else:
            end = self._stop_texts.num_safe_characters if self._stop_texts and not output.is_last else None
            self._give(end, output.is_last, is_cut_off=output.is_last and output.finish_reason != "stop")
        if self._parser and self._parser.is_complete:
            output = output._replace(finish_reason="stop")
        if output.is_last:
            self._held, self.last = [], output
            self.has_ended.wake_all()
        self.has_news.wake_all()
        return output.is_last

    def completion(self) -> Completion:
        """The whole reply, once it has ended. Raises the error that ended it, if one did."""
        assert self.last
        if self.last.error:
            raise self.last.error
        assert self.last.finish_reason

        def joined(name: str) -> list[Any]:
            return [item for delta in self._deltas for item in getattr(delta, name)]

        calls = joined("tool_calls")
        return Completion(
            joined("tokens"),
            "".join(delta.text or "" for delta in self._deltas) if self._detokenizer else None,
            "tool_calls" if calls and self.last.finish_reason == "stop" else self.last.finish_reason,
            self.last.request.first_output_row + 1,
            self.last.request.num_cached_tokens or 0,
            joined("logprobs") if self._has_logprobs else None,
            joined("top_logprobs") if self._has_logprobs else None,
            reasoning="".join(delta.reasoning or "" for delta in self._deltas) or None,
            tool_calls=calls,
            reasoning_tokens=self._num_reasoning_tokens,
            stop_text=self._stop_texts.found if self._stop_texts else None,
        )

    def _give(self, end: int | None, is_last: bool, is_cut_off: bool) -> None:
        """Makes a delta of the held tokens whose text ends by that character of the reply, or of all if it is None."""
        text, count = "".join(held.text for held in self._held), len(self._held)
        if end is not None:
            room, count, length, reached = end - self._num_given_characters, 0, 0, 0
            for number, (_, piece, is_inside_character) in enumerate(self._held, 1):
                if (reached := reached + len(piece)) > room:
                    break
                if not is_inside_character:  # which may be the first of a stop text
                    count, length = number, reached
            text = text[: room if is_last else length]
        outputs = [held.output for held in self._held[:count] if held.output.token is not None]
        del self._held[:count]
        self._num_given_characters += len(text)
        parsed = self._parse(text, len(outputs), is_last, is_cut_off)
        if outputs or any(parsed):
            self._deltas.append(delta := self._delta(outputs, parsed))
            self.unread.append(delta)

    def _parse(self, text: str, num_tokens: int, is_last: bool, is_cut_off: bool) -> Parsed:
        if self._parser is None:
            return Parsed("", text, [])
        was_in_reasoning, parsed = self._parser.is_in_reasoning, self._parser.add(text, is_last, is_cut_off)
        if was_in_reasoning or self._parser.is_in_reasoning or parsed.reasoning:
            self._num_reasoning_tokens += num_tokens
        return parsed

    def _delta(self, outputs: list[Any], parsed: Parsed) -> Delta:
        return Delta(
            [output.token for output in outputs],
            parsed.text if self._detokenizer else None,
            [output.logprob for output in outputs] if self._has_logprobs else None,
            [output.top_logprobs for output in outputs] if self._has_logprobs else None,
            parsed.reasoning if self._parser else None,
            parsed.tool_calls,
        )
