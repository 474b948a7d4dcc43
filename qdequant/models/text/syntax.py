"""How each family of models writes its reasoning and its calls. The parser and the grammars both follow these.

A form is literal text with fields. In parsing, white space in a form stands for any, or for none. A form that does not
begin with a marker counts only at the start of a reply, or right after another form.

    {name}        the name of a tool
    {id}          the id of a call
    {index}       the number of a call
    {arguments}   a JSON object
    {parameters}  the arguments as the family's elements, whose text is typed by the tool's schema
    {dict}        the arguments as JSON with bare keys, and with strings that lie unescaped between two DICT_QUOTEs
    {call}        a JSON object with the name and the arguments
    {calls}       a JSON list of such objects
    {word}        any one word, or none
    {again}       nothing, but the marker that the form began with must come next
"""

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

from qdequant.models.text.chat_formats import deepseek_marker

DICT_QUOTE = '<|"|>'
DICT_KEY = r"[^:,{}\[\]<\n]*"
"""The characters of a key that needs no quotes."""


@dataclass(frozen=True)
class ReasoningSyntax:
    start: str
    end: str
    before_answer: str = ""
    """What the model writes between the end and whatever comes next."""
    answer_start: str = ""
    """The header of the answer, where a reply is a series of messages."""
    dividers: tuple[str, ...] = ()
    """The forms that begin or end such a message, and are no part of its text."""
    may_resume: bool = False
    """Whether the start counts in the middle of an answer too."""


@dataclass(frozen=True)
class ElementSyntax:
    """One argument, whose value is bare text if it is a string, and else JSON."""

    key_start: str
    key_end: str
    value_start: str
    value_end: str
    call_end: str
    """What follows the last element."""
    margin: str = ""
    """What stands on either side of a value, and behind an element."""

    @property
    def before_value(self) -> str:
        return self.key_end + self.value_start + self.margin

    @property
    def after_value(self) -> str:
        return self.margin + self.value_end + self.margin


@dataclass(frozen=True)
class CallSyntax:
    family: str
    forms: tuple[str, ...]
    slips: tuple[str, ...] = ()
    """Further forms that are parsed, and that a grammar never asks for."""
    separator: str | None = ""
    """What stands between two calls. None if the model makes one at a time."""
    arguments_key: str = "arguments"
    elements: ElementSyntax | None = None
    opening: str = ""
    closing: str = ""
    """The markers around all the calls of a reply."""
    id_form: str = ""
    """The id of a call, where a template may write that in place of the name."""
    needs_listing: bool = False
    """Whether the family's templates may leave it to the system message to list the tools."""

    def enclosed(self, forms: tuple[str, ...]) -> tuple[str, ...]:
        """The forms as a call may come: as the only one, the first, the last, or between others."""
        if not self.opening:
            return forms
        starts, ends = (f"{self.opening} ", ""), (f" {self.closing}", "")
        return tuple(start + form + end for start in starts for form in forms for end in ends)


def _deepseek(family: str, head: str, tail: str, separator: str) -> CallSyntax:
    begin, middle, end = map(deepseek_marker, ("tool▁call▁begin", "tool▁sep", "tool▁call▁end"))
    return CallSyntax(
        family,
        (f"{begin}{head}{middle}{tail}{end}",),
        slips=(f"{begin}{head}{middle}{tail} {end}",),
        separator=separator,
        opening=deepseek_marker("tool▁calls▁begin"),
        closing=deepseek_marker("tool▁calls▁end"),
        needs_listing=True,
    )


THINK_TAGS = ReasoningSyntax("<think>", "</think>", before_answer="\n\n")
TIGHT_THINK_TAGS = ReasoningSyntax("<think>", "</think>")
"""GLM's, Kimi's and DeepSeek V3.1's, which only a rendered answer tells from the others."""
THOUGHT_CHANNEL = ReasoningSyntax("<|channel>thought", "<channel|>", dividers=("<channel|>",), may_resume=True)
CHANNELS = ReasoningSyntax(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    before_answer="<|start|>assistant",
    answer_start="<|channel|>final<|message|>",
    dividers=(
        *("<|start|>assistant", "<|end|>", "<|call|>", "<|return|>"),
        *("<|channel|>final {word}<|message|>", "<|channel|>final <|constrain|> {word}<|message|>"),
        "<|channel|>commentary <|message|>",
        *("<|channel|>commentary {again}", "<|channel|>commentary to=assistant {again}"),  # a header that is given up
        " <|message|>",  # a message without a channel
    ),
)
REASONING_SYNTAXES = (CHANNELS, THOUGHT_CHANNEL, ReasoningSyntax("[THINK]", "[/THINK]"), THINK_TAGS)

CALL_SYNTAXES = (
    CallSyntax("Qwen's JSON", ("<tool_call>\n{call}\n</tool_call>",), separator="\n"),
    CallSyntax(
        "Qwen's XML",
        ("<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>",),
        slips=("<function={name}>\n{parameters}</function>\n</tool_call>",),
        separator="\n",
        elements=ElementSyntax("<parameter=", ">", "", "</parameter>", "</function>", margin="\n"),
    ),
    CallSyntax(
        "Llama 3",
        ("{call}", "<|python_tag|>{call}"),
        slips=(";{call}",),
        separator=None,
        arguments_key="parameters",
    ),
    CallSyntax(
        "Mistral",
        (
            "[TOOL_CALLS]{name}[ARGS]{arguments}",
            "[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]{arguments}",
            "[TOOL_CALLS]{calls}",
        ),
    ),
    CallSyntax(
        "gpt-oss",
        (
            "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}",
            " to=functions.{name}<|channel|>commentary json<|message|>{arguments}",
        ),
        slips=(
            "<|channel|>{word} to=functions.{name} {word}<|message|>{arguments}",
            "<|channel|>{word} to=functions.{name} <|constrain|> {word}<|message|>{arguments}",
            "to=functions.{name} <|channel|>{word} {word}<|message|>{arguments}",
            "to=functions.{name} <|channel|>{word} <|constrain|> {word}<|message|>{arguments}",
        ),
        separator=None,
    ),
    CallSyntax(
        "Gemma 4",
        ("<|tool_call>call:{name}{dict}<tool_call|>",),
        slips=("<|tool_call> call:{name}{dict} <tool_call|>",),
    ),
    CallSyntax(
        "GLM",
        ("<tool_call>{name}{parameters}</tool_call>",),
        elements=ElementSyntax("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "</tool_call>"),
    ),
    CallSyntax(
        "Kimi K2",
        ("<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>",),
        slips=(
            "<|tool_call_begin|> functions.{name}:{index} <|tool_call_argument_begin|>{arguments} <|tool_call_end|>",
            "<|tool_call_begin|>{name}:{index} <|tool_call_argument_begin|>{arguments} <|tool_call_end|>",
        ),
        opening="<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
        id_form="functions.{name}:{index}",
    ),
    _deepseek("DeepSeek V3", "function", "{name}\n```json\n{arguments}\n```", separator="\n"),
    _deepseek("DeepSeek V3.1", "{name}", "{arguments}", separator=""),
)


class Piece(NamedTuple):
    """A part of a form: a field's name, or else literal text."""

    text: str
    is_field: bool


@functools.cache
def pieces_of(form: str) -> tuple[Piece, ...]:
    return tuple(Piece(text, i % 2 == 1) for i, text in enumerate(re.split(r"\{(\w+)\}", form)) if text)


def marker_of(form: str) -> str | None:
    """The marker that a form begins with, such as <tool_call>, or None."""
    found = re.match(r"<[^>{]*>?|\[\w*\]", form)
    return found[0] if found else None
