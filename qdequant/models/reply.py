"""Gathers a request's outputs on the engine's thread, and hands them to readers in other threads and event loops."""

import collections
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from qdequant.models.completion import Completion, Delta
from qdequant.models.engine.request import Output
from qdequant.models.text import Detokenizer
from qdequant.models.text.reply_parser import Parsed, ReplyParser
from qdequant.models.text.stop_texts import StopTexts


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


_Part = tuple[str, str, int, int, int, int]
"""A delta's text and reasoning, and where its tokens and its calls start and stop among the reply's."""


class Reply:
    """A `Listener`. It holds tokens back for as long as their text might be the beginning of a stop text.

    It keeps flat lists and plain tuples, and makes a `Delta` only for a reader. Objects that last for each token would
    bring on full garbage collections, during which the GPU stands still.
    """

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
        self._tokens, self._logprobs, self._top_logprobs = list[Any](), list[Any](), list[Any]()
        self._calls, self._parts = list[dict[str, Any]](), list[_Part]()
        self._unread = collections.deque[_Part]()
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

    @property
    def has_unread(self) -> bool:
        return bool(self._unread)

    def take_delta(self) -> Delta | None:
        """The oldest that is unread, if any. Each goes to one reader, however many threads there are."""
        try:
            text, reasoning, start, stop, first_call, end_of_calls = self._unread.popleft()
        except IndexError:
            return None
        return Delta(
            self._tokens[start:stop],
            text if self._detokenizer else None,
            self._logprobs[start:stop] if self._has_logprobs else None,
            self._top_logprobs[start:stop] if self._has_logprobs else None,
            reasoning if self._parser else None,
            self._calls[first_call:end_of_calls],
        )

    def completion(self) -> Completion:
        """The whole reply, once it has ended. Raises the error that ended it, if one did."""
        assert self.last
        if self.last.error:
            raise self.last.error
        assert self.last.finish_reason
        return Completion(
            self._tokens.copy(),
            "".join(part[0] for part in self._parts) if self._detokenizer else None,
            "tool_calls" if self._calls and self.last.finish_reason == "stop" else self.last.finish_reason,
            self.last.request.num_prompt_tokens,
            self.last.request.num_cached_tokens or 0,
            self._logprobs.copy() if self._has_logprobs else None,
            self._top_logprobs.copy() if self._has_logprobs else None,
            self.last.request.drafts.num_drafted,
            self.last.request.drafts.num_accepted,
            reasoning="".join(part[1] for part in self._parts) or None,
            tool_calls=self._calls.copy(),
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
            self._add_delta(outputs, parsed)

    def _parse(self, text: str, num_tokens: int, is_last: bool, is_cut_off: bool) -> Parsed:
        if self._parser is None:
            return Parsed("", text, [])
        was_in_reasoning, parsed = self._parser.is_in_reasoning, self._parser.add(text, is_last, is_cut_off)
        if was_in_reasoning or self._parser.is_in_reasoning or parsed.reasoning:
            self._num_reasoning_tokens += num_tokens
        return parsed

    def _add_delta(self, outputs: list[Output], parsed: Parsed) -> None:
        start, first_call = len(self._tokens), len(self._calls)
        for output in outputs:
            self._tokens.append(output.token)
            if self._has_logprobs:
                self._logprobs.append(output.logprob)
                self._top_logprobs.append(output.top_logprobs)
        self._calls += parsed.tool_calls
        self._parts.append((parsed.text, parsed.reasoning, start, len(self._tokens), first_call, len(self._calls)))
        self._unread.append(self._parts[-1])
