"""Sorts a reply's text, as it comes, into reasoning, answer and calls. What does not parse is part of the answer."""

import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from qdequant.models.text.drafted_calls import DraftedCalls
from qdequant.models.text.forms import Call, FormReader
from qdequant.models.text.messages import CALL_ID, new_call_id
from qdequant.models.text.scanner import UP_TO_A_MARKER, Scan, Scanner
from qdequant.models.text.syntax import CallSyntax, ReasoningSyntax, marker_of
from qdequant.models.text.tools import Tool

_EVERYTHING = re.compile(r".*", re.DOTALL)
_BETWEEN_MESSAGES = "\n\n"


@dataclass(frozen=True)
class ReplyFormat:
    """What may follow one prompt."""

    reasoning: ReasoningSyntax | None = None
    calls: CallSyntax | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)
    """The tools that may be called, by name."""
    is_in_reasoning: bool = False
    """Whether the prompt has opened the reasoning."""
    is_after_reasoning: bool = False
    """Whether the prompt has closed it."""
    is_in_answer: bool = False
    """Whether the prompt has begun the answer."""
    has_fixed_answer: bool = False
    """Whether a schema or grammar rules the answer, which is then given exactly, with any markers in it."""
    needs_call: bool = False
    """Whether the reply must be calls, in place of an answer."""
    has_one_call: bool = False
    """Whether the reply ends with its first call."""
    used_ids: frozenset[str] = frozenset()
    """The ids of the chat's earlier calls."""

    @property
    def has_ruled_calls(self) -> bool:
        """Whether a grammar rules the calls, as it does where one is required or a tool is strict."""
        return self.needs_call or any(tool["function"].get("strict") for tool in self.tools.values())


class Parsed(NamedTuple):
    reasoning: str
    text: str
    tool_calls: list[dict[str, Any]]


class _Section:
    """The reasoning or the answer. White space beside a marker belongs to the syntax, so it waits for more text."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._space, self._has_text = "", False
        self._separator: str | None = None
        """Set from a marker until the next text."""

    def add(self, text: str) -> None:
        if not (words := text.rstrip()):
            self._space += text
            return
        lead = self._space + words[: len(words) - len(words.lstrip())]
        if self._separator is not None:  # blank lines go, and the indentation of a first line stays
            indentation = lead.rpartition("\n")[2] if "\n" in lead else ""
            lead = (self._separator or lead) if self._has_text else indentation
        self._pieces += lead, words.lstrip()
        self._space, self._has_text, self._separator = text[len(words) :], True, None

    def add_exactly(self, text: str) -> None:
        self._pieces.append(text)

    def meet_marker(self, separator: str = "") -> None:
        """The texts on either side are joined by the white space before the marker, else by `separator`."""
        self._separator, self._space = self._separator or self._space or separator, ""

    def finish(self) -> None:
        if self._separator is None:
            self._pieces.append(self._space)

    def take(self) -> str:
        text, self._pieces = "".join(self._pieces), []
        return text


class ReplyParser:
    """A call is given once it is whole, since no reader could take back one that turned out to be text."""

    def __init__(self, reply_format: ReplyFormat, seed: str = "") -> None:
        """The seed decides the ids of the calls."""
        self._format, self._random, self._used_ids = reply_format, random.Random(seed), set(reply_format.used_ids)
        self._scanner, self._reasoning, self._answer = Scanner(), _Section(), _Section()
        is_ruled = reply_format.has_ruled_calls or reply_format.has_fixed_answer
        calls, reasoning = reply_format.calls, reply_format.reasoning
        self._reader = FormReader(self._scanner, calls, reply_format.tools, is_ruled)
        self._new_calls: list[dict[str, Any]] = []
        self._call_forms = calls.enclosed(calls.forms if is_ruled else calls.forms + calls.slips) if calls else ()
        self._forms_in_reasoning = [] if is_ruled else list(filter(marker_of, self._call_forms))
        self._may_resume = bool(reasoning and reasoning.may_resume)
        self._dividers = reasoning.dividers if reasoning else ()
        self._marked_forms = [form for form in (*self._call_forms, *self._dividers) if marker_of(form)]
        self.is_in_reasoning, self._is_cut_off = reply_format.is_in_reasoning, False
        self.is_complete = False
        """Whether the reply has the only call that it may have, and so is to end."""
        self._parsing = self._read_fixed_reply() if reply_format.has_fixed_answer else self._read_free_reply()

    def add(self, text: str, is_last: bool = False, is_cut_off: bool = False) -> Parsed:
        """All that this text settles. A reply is cut off if anything but the model ended it."""
        self._is_cut_off = is_cut_off
        self._scanner.add(text, is_last)
        next(self._parsing, None)
        calls, self._new_calls = self._new_calls, []
        return Parsed(self._reasoning.take(), self._answer.take(), calls)

    def _read_fixed_reply(self) -> Scan[None]:
        """Follows the grammar of such a reply: reasoning or none, and then either calls or the answer."""
        scanner, reasoning = self._scanner, self._format.reasoning
        if reasoning and not self._format.is_after_reasoning and (yield from self._read_reasoning()):
            yield from scanner.take(reasoning.before_answer)
            scanner.commit()
        if (yield from self._read_one_of(self._call_forms)) is None:
            yield from self._read_messages(is_at_start=True)
            return
        yield from scanner.take(reasoning.answer_start if reasoning else "")
        scanner.commit()
        yield from scanner.pass_run(_EVERYTHING, self._answer.add_exactly)

    def _read_free_reply(self) -> Scan[None]:
        if self._format.is_after_reasoning and not self._format.is_in_answer:
            self._answer.meet_marker()
        if self.is_in_reasoning:
            yield from self._read_reasoning()
        yield from self._read_messages(is_at_start=not self._format.is_in_answer)

    def _read_messages(self, is_at_start: bool) -> Scan[None]:
        scanner = self._scanner
        while not self.is_complete:
            if is_at_start:
                yield from scanner.take_space()
                self._answer.add(scanner.commit())
            else:
                yield from scanner.pass_run(UP_TO_A_MARKER, self._answer.add)
            if not (yield from scanner.peek()):
                break
            if (is_at_start or self._may_resume) and (yield from self._read_reasoning()):
                is_at_start = True
                continue
            forms = (*self._call_forms, *self._dividers) if is_at_start else self._marked_forms
            reached = yield from self._read_one_of(forms)
            if not (is_at_start := reached is None):
                # All that a form has read is text, so a call that is quoted inside a broken one is not made.
                scanner.advance(reached or 1)
                self._answer.add(scanner.commit())
        self._answer.finish()

    def _read_reasoning(self) -> Scan[bool]:
        """False if none begins here."""
        scanner, syntax = self._scanner, self._format.reasoning
        if syntax is None or not ((yield from scanner.take(syntax.start)) or self.is_in_reasoning):
            return False
        self.is_in_reasoning = True
        self._reasoning.meet_marker(_BETWEEN_MESSAGES)
        scanner.commit()
        drafts = DraftedCalls(self._forms_in_reasoning, self._format.calls, self._format.tools, self._reasoning.add)
        while not (is_closed := (yield from scanner.take(syntax.end))) and (yield from scanner.peek()):
            scanner.advance(1)
            yield from scanner.pass_run(UP_TO_A_MARKER, drafts.add)
        scanner.commit()
        self._make(drafts.finish(are_meant=not (is_closed or self._is_cut_off)))  # Qwen3.5 may not close it
        self.is_in_reasoning = False
        self._answer.meet_marker()
        return True

    def _read_one_of(self, forms: Sequence[str]) -> Scan[int | None]:
        """None if a form matched. Otherwise nothing is read, and it returns how far the closest one came."""
        calls, reached = yield from self._reader.read_any(forms)
        if calls is None:
            return reached
        self._scanner.commit()
        self._answer.meet_marker("" if calls else _BETWEEN_MESSAGES)
        self._make(calls)
        return None

    def _make(self, calls: list[Call]) -> None:
        self.is_complete = bool(calls) and self._format.has_one_call
        self._new_calls += map(self._in_openai_form, calls[:1] if self.is_complete else calls)

    def _in_openai_form(self, call: Call) -> dict[str, Any]:
        """The model's own id is kept where it can be, so that the next prompt has the tokens that it wrote."""
        call_id = call.id if call.id and CALL_ID.fullmatch(call.id) else None
        while call_id is None or call_id in self._used_ids:
            call_id = new_call_id(self._random)
        self._used_ids.add(call_id)
        function = {"name": call.name, "arguments": call.arguments}
        return {"id": call_id, "type": "function", "function": function}
