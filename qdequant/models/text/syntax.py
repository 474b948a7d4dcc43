"""How each family of models writes its reasoning and its calls. The parser and the grammars both follow these.

A form is literal text with fields. In parsing, white space in a form stands for any, or for none. A form that does not
begin with a marker counts only at the start of a reply, or right after another form.

    {name}        the name of a tool
    {id}          the id of a call
    {arguments}   a JSON object
    {parameters}  the arguments as PARAMETER elements, whose text is typed by the tool's schema
    {call}        a JSON object with the name and the arguments
    {calls}       a JSON list of such objects
    {word}        any one word, or none
    {again}       nothing, but the marker that the form began with must come next
"""

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

PARAMETER_START, PARAMETER_END, PARAMETERS_END = "<parameter=", "</parameter>", "</function>"
VALUE_END = f"\n{PARAMETER_END}\n"
"""The end tag as templates write it, and as a grammar asks for it."""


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


@dataclass(frozen=True)
class CallSyntax:
    family: str
    forms: tuple[str, ...]
    slips: tuple[str, ...] = ()
    """Further forms that are parsed, and that a grammar never asks for."""
    separator: str | None = ""
    """What stands between two calls. None if the model makes one at a time."""
    arguments_key: str = "arguments"


THINK_TAGS = ReasoningSyntax("<think>", "</think>", before_answer="\n\n")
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
REASONING_SYNTAXES = (CHANNELS, ReasoningSyntax("[THINK]", "[/THINK]"), THINK_TAGS)

CALL_SYNTAXES = (
    CallSyntax("Qwen's JSON", ("<tool_call>\n{call}\n</tool_call>",), separator="\n"),
    CallSyntax(
        "Qwen's XML",
        ("<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>",),
        slips=("<function={name}>\n{parameters}</function>\n</tool_call>",),
        separator="\n",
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
