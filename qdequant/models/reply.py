"""Gathers a request's outputs on the engine's thread, and hands them to readers in other threads and event loops."""

import collections
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from qdequant.models.engine.request import FinishReason, Output
from qdequant.models.text import Detokenizer
from qdequant.models.text.stop_texts import StopTexts


@dataclass(frozen=True)
class Delta:
    """The next part of a reply. The parts add up to its `Completion`, whose fields these are."""

    tokens: list[int]
    text: str | None
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None


@dataclass(frozen=True)
class Completion:
    """A whole reply.

    Attributes:
        tokens: The reply without its stop. After a stop text it ends with the last token that lies wholly before
            that text and ends a character.
        text: The reply up to its stop, or None for a file whose vocabulary is absent or cannot be read.
        finish_reason: "stop", "length" or "cancelled".
        prompt_tokens: The prompt's length.
        cached_tokens: How much of the prompt was not computed again.
        logprobs: With the option `logprobs`, each token's log-probability.
        top_logprobs: With that option, the log-probabilities of the likeliest tokens in each one's place, by id.
        drafted_tokens, accepted_tokens: Of speculative decoding, and 0 without it.
    """

    tokens: list[int]
    text: str | None
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    drafted_tokens: int = 0
    accepted_tokens: int = 0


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

    def __init__(self, detokenizer: Detokenizer | None, stop_texts: Sequence[str], has_logprobs: bool) -> None:
        self._detokenizer, self._has_logprobs = detokenizer, has_logprobs
        self._stop_texts = StopTexts(stop_texts) if stop_texts else None
        self._held: list[_HeldOutput] = []
        self._num_given_characters = 0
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
            self._give(self._stop_texts.num_safe_characters, cuts_token=True)
            output = output._replace(finish_reason="stop")
        else:
            self._give(self._stop_texts.num_safe_characters if self._stop_texts and not output.is_last else None)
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

        def joined(field: str) -> list[Any]:
            return [item for delta in self._deltas for item in getattr(delta, field)]

        return Completion(
            joined("tokens"),
            "".join(delta.text or "" for delta in self._deltas) if self._detokenizer else None,
            self.last.finish_reason,
            self.last.request.first_output_row + 1,
            self.last.request.num_cached_tokens or 0,
            joined("logprobs") if self._has_logprobs else None,
            joined("top_logprobs") if self._has_logprobs else None,
        )

    def _give(self, end: int | None, cuts_token: bool = False) -> None:
        """Makes a delta of the held tokens whose text ends by that character of the reply, or of all if it is None."""
        text, count = "".join(held.text for held in self._held), len(self._held)
        if end is not None:
            room, count, length, reached = end - self._num_given_characters, 0, 0, 0
            for number, (_, piece, is_inside_character) in enumerate(self._held, 1):
                if (reached := reached + len(piece)) > room:
                    break
                if not is_inside_character:  # which may be the first of a stop text
                    count, length = number, reached
            text = text[: room if cuts_token else length]
        outputs = [held.output for held in self._held[:count] if held.output.token is not None]
        del self._held[:count]
        self._num_given_characters += len(text)
        if outputs or text:
            self._deltas.append(delta := self._delta(outputs, text))
            self.unread.append(delta)

    def _delta(self, outputs: list[Any], text: str) -> Delta:
        return Delta(
            [output.token for output in outputs],
            text if self._detokenizer else None,
            [output.logprob for output in outputs] if self._has_logprobs else None,
            [output.top_logprobs for output in outputs] if self._has_logprobs else None,
        )
