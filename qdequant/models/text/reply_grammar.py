"""Writes the grammar of a reply from its format: free reasoning, and then the calls or the answer that is asked for."""

import functools

from qdequant.models.text.dict_grammar import dict_grammar
from qdequant.models.text.element_grammar import any_elements, elements
from qdequant.models.text.grammars import Grammar, GrammarBuilder, Grammars
from qdequant.models.text.messages import CALL_ID
from qdequant.models.text.reply_parser import ReplyFormat
from qdequant.models.text.syntax import CallSyntax, marker_of, pieces_of
from qdequant.models.text.tools import parameters_of, with_references

_ANY_OBJECT = {"type": "object"}
_NO_BARE_CALL = r"/\s{0,4}[^{\s](?s:.*)/"


def reply_grammar(grammars: Grammars, reply_format: ReplyFormat, schema: object, grammar: object) -> Grammar | None:
    """None if the reply is free."""
    if schema is not None and grammar is not None:
        raise ValueError("a reply takes either a schema or a grammar, found both")
    if schema is None and grammar is None and not reply_format.has_ruled_calls:
        return None
    builder, reasoning = grammars.builder(), reply_format.reasoning
    calls = _Calls(builder, reply_format, reply_format.calls) if reply_format.calls else None
    answer_start = builder.marker(reasoning.answer_start) if reasoning and reasoning.answer_start else ""
    if calls and reply_format.needs_call:
        body = calls.alone()
    elif calls and schema is None and grammar is None:
        body = calls.or_free_text(answer_start)
    else:
        body = f"{answer_start} {builder.grammar(grammar) if schema is None else builder.schema(schema)}"
        body = f"{body} | {calls.alone()}" if calls else body
    return builder.compile(f"{_reasoning(builder, reply_format)} ({body})")


def _reasoning(builder: GrammarBuilder, reply_format: ReplyFormat) -> str:
    syntax = reply_format.reasoning
    if syntax is None or reply_format.is_after_reasoning:
        return ""
    rest = f"{builder.until(syntax.end)} {builder.marker(syntax.before_answer)}"
    return rest if reply_format.is_in_reasoning else f"({builder.marker(syntax.start)} {rest})?"


class _Calls:
    """Expressions for the calls of one reply. Each tool's arguments are compiled once, for all the forms."""

    def __init__(self, builder: GrammarBuilder, reply_format: ReplyFormat, syntax: CallSyntax) -> None:
        self._builder, self._syntax, self._has_one_call = builder, syntax, reply_format.has_one_call
        self._schemas = {
            name: parameters_of(tool) if reply_format.needs_call or tool["function"].get("strict") else None
            for name, tool in reply_format.tools.items()
        }
        """None for a tool whose arguments are free."""
        self._arguments = functools.cache(self._new_arguments)

    def alone(self) -> str:
        """One call or more, and nothing else."""
        opening = self._syntax.opening
        return f"{self._builder.marker(opening)} {self._after_opening()}" if opening else self._after_opening()

    def or_free_text(self, answer_start: str) -> str:
        """Any reply whose calls are right."""
        builder, forms = self._builder, self._syntax.forms
        if answer_start:
            return f"{self.alone()} | {answer_start} {builder.free_text()}"
        if (marker := marker_of(forms[0])) is None:
            return f"{self.alone()} | {_NO_BARE_CALL}"
        rest = " | ".join(self._form(form.removeprefix(marker)) for form in forms)
        calls = f"{builder.until(marker)} ({rest})"
        if self._syntax.opening:  # and the parser also takes a call without it
            calls = f"{builder.until(self._syntax.opening)} {self._after_opening()} | {calls}"
        return f"({calls})* {builder.free_text()}"

    def _after_opening(self) -> str:
        builder, syntax = self._builder, self._syntax
        calls = call = builder.rule(" | ".join(map(self._form, syntax.forms)))
        if not self._has_one_call and syntax.separator is not None:
            calls = f"{call} ({builder.marker(syntax.separator)} {call})*"
        return f"{calls} {builder.marker(syntax.closing)}" if syntax.closing else calls

    def _form(self, form: str) -> str:
        def written(name: str) -> str:
            return " ".join(
                self._field(text, name) if is_field else self._builder.marker(text)
                for text, is_field in pieces_of(form)
            )

        return " | ".join(map(written, self._schemas)) if "{name}" in form else written("")

    def _field(self, field: str, name: str) -> str:
        if field == "name":
            return self._builder.text(name)
        if field == "id":
            return f"/{CALL_ID.pattern}/"
        if field == "index":
            return "/[0-9]{1,6}/"
        if field in ("arguments", "parameters", "dict"):
            return self._arguments(name)
        call = self._any_call_object
        if field == "call":
            return call
        more = "" if self._has_one_call else f'(", " {call})*'
        return f'" "? "[" {call} {more} "]"'

    def _new_arguments(self, name: str) -> str:
        builder, schema = self._builder, self._schemas[name]
        if syntax := self._syntax.elements:
            written = elements(builder, syntax, schema, _subject(name)) if schema else any_elements(builder, syntax)
            return builder.rule(written)
        if "{dict}" in self._syntax.forms[0]:
            return dict_grammar(builder, schema or _ANY_OBJECT, _subject(name))
        return builder.schema(schema or _ANY_OBJECT, _subject(name))

    @functools.cached_property
    def _any_call_object(self) -> str:
        return self._builder.rule(" | ".join(map(self._call_object, self._schemas)))

    def _call_object(self, name: str) -> str:
        """All of it is a schema, since llguidance follows two choices that begin with a brace only if both are."""
        schema = self._schemas[name] or _ANY_OBJECT
        fields = {"name": {"const": name}, self._syntax.arguments_key: schema}
        whole = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        return self._builder.schema(with_references(whole, schema), _subject(name))


def _subject(name: str) -> str:
    return f"the parameters of the tool {name!r:.80}"
