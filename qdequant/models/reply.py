"""Gathers a request's outputs on the engine's thread, and hands them to readers in other threads and event loops."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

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
        tokens: The reply without its stop. A token in which a stop text begins is left out.
        text: The reply up to its stop, or None for a file whose vocabulary is absent or cannot be read.
        finish_reason: "stop", "length" or "cancelled".
        prompt_tokens: The prompt's length.
        cached_tokens: How much of the prompt was not computed again.
        logprobs: With the option `logprobs`, each token's log-probability.
        top_logprobs: With that option, the log-probabilities of the likeliest tokens in each one's place, by id.
    """

    tokens: list[int]
    text: str | None
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None


class Signal:
    """Wakes those who wait for a condition. It takes no lock, so no reader can hold the engine up.

    A reader first adds itself, then tests the condition again, and only then sleeps.
    """

    def __init__(self) -> None:
        self.waiters: list[Callable[[], object]] = []

    def wake_all(self) -> None:
        while self.waiters:
            with contextlib.suppress(RuntimeError):  # the waiter's event loop is closed
                self.waiters.pop()()


class Reply:
    """A `Listener`. It holds tokens back for as long as their text might be the beginning of a stop text."""

    def __init__(self, detokenizer: Detokenizer | None, stop_texts: Sequence[str], has_logprobs: bool) -> None:
        self._detokenizer, self._has_logprobs = detokenizer, has_logprobs
        self._stop_texts = StopTexts(stop_texts) if stop_texts else None
        self._held: list[tuple[Output, str]] = []
        self._num_given_characters = 0
        self.deltas: list[Delta] = []
        self.has_news, self.has_ended = Signal(), Signal()
        self.last: Output | None = None
        """The output that ended the request. It is set after the last delta is added."""

    def __call__(self, output: Output) -> bool:
        piece = "" if output.token is None or self._detokenizer is None else self._detokenizer.add(output.token)
        if output.finish_reason and self._detokenizer:
            piece += self._detokenizer.finish()
        self._held.append((output, piece))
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
            return [item for delta in self.deltas for item in getattr(delta, field)]

        return Completion(
            joined("tokens"),
            "".join(delta.text or "" for delta in self.deltas) if self._detokenizer else None,
            self.last.finish_reason,
            self.last.request.first_output_row + 1,
            self.last.request.num_cached_tokens or 0,
            joined("logprobs") if self._has_logprobs else None,
            joined("top_logprobs") if self._has_logprobs else None,
        )

    def _give(self, end: int | None, cuts_token: bool = False) -> None:
        """Makes a delta of the held tokens whose text ends by that character of the reply, or of all if it is None."""
        text, count = "".join(piece for _, piece in self._held), len(self._held)
        if end is not None:
            room, count, length = end - self._num_given_characters, 0, 0
            for number, (_, piece) in enumerate(self._held, 1):
                if length + len(piece) > room:
                    break
                if piece:  # a token with no text holds part of a later character
                    count, length = number, length + len(piece)
            text = text[: room if cuts_token else length]
        outputs = [output for output, _ in self._held[:count] if output.token is not None]
        del self._held[:count]
        self._num_given_characters += len(text)
        if outputs or text:
            self.deltas.append(self._delta(outputs, text))

    def _delta(self, outputs: list[Any], text: str) -> Delta:
        return Delta(
            [output.token for output in outputs],
            text if self._detokenizer else None,
            [output.logprob for output in outputs] if self._has_logprobs else None,
            [output.top_logprobs for output in outputs] if self._has_logprobs else None,
        )
