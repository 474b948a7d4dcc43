"""Matches one of `syntax.py`'s forms against a reply, and reads the calls that it holds."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from qdequant.models.text.call_json import json_items, json_type, typed_json
from qdequant.models.text.dict_reader import read_dict
from qdequant.models.text.scanner import Scan, Scanner
from qdequant.models.text.syntax import CallSyntax, ElementSyntax, Piece, marker_of, pieces_of
from qdequant.models.text.tools import Tool, branches_of, constants_of, parameters_of, properties_of, types_of

_WORD, _NAME_CHARACTER = re.compile(r"\w*"), re.compile(r"[\w.-]")
_UP_TO_A_TAG = re.compile(r"[^<]*")
_ARGUMENTS_KEYS = ({"arguments"}, {"parameters"}, set[str]())


class Call(NamedTuple):
    name: str
    arguments: str
    """A JSON object."""
    id: str | None
    """The id that the model gave it, if any."""


class _Mismatch(Exception):
    pass


class FormReader:
    def __init__(
        self, scanner: Scanner, syntax: CallSyntax | None, tools: Mapping[str, Tool], is_ruled: bool = False
    ) -> None:
        """If a grammar rules the calls, a value ends only where that grammar ends it."""
        self._scanner, self._tools, self._is_ruled = scanner, tools, is_ruled
        self._names, self._elements = sorted(tools, key=len, reverse=True), syntax.elements if syntax else None

    def read_any(self, forms: Sequence[str]) -> Scan[tuple[list[Call] | None, int]]:
        """The calls of the first form that matches, of which a divider has none.

        If no form matches, nothing is read, and it returns None and how far the closest one came.
        """
        reached = 0
        for form in forms:
            if (calls := (yield from self._read(form))) is not None:
                return calls, 0
            reached = max(reached, self._scanner.rewind())
        return None, reached

    def _read(self, form: str) -> Scan[list[Call] | None]:
        """None if the text departs from the form, where reading then stops."""
        fields: dict[str, str] = {}
        try:
            for text, is_field in _words_of(form):
                if is_field and text == "again":
                    _expect((yield from self._scanner.is_at(marker_of(form) or "")))
                elif is_field:
                    fields[text] = yield from self._read_field(text, fields)
                elif text.isspace():
                    yield from self._scanner.take_space()
                else:
                    _expect((yield from self._scanner.take(text)))
            return self._calls_of(fields)
        except _Mismatch:
            return None

    def _calls_of(self, fields: dict[str, str]) -> list[Call]:
        if "name" in fields:
            arguments = fields.get("arguments") or fields.get("dict") or fields["parameters"]
            return [_call(fields["name"], arguments, fields.get("id"))]
        if "calls" in fields:
            _expect(calls := [self._call_of_object(item) for item in json_items(fields["calls"])])
            return calls
        return [self._call_of_object(fields["call"])] if "call" in fields else []

    def _call_of_object(self, text: str) -> Call:
        """An object with any further key is no call, since that key's text would be lost."""
        _expect(text.startswith("{"))
        items = list(json_items(text))
        members = dict(zip(map(_string, items[::2]), items[1::2], strict=True))
        name, keys = _string(members.get("name", "")) or "", members.keys() - {"name", "id", "type"}
        _expect(name in self._tools and 2 * len(members) == len(items) and keys in _ARGUMENTS_KEYS)
        arguments = members[keys.pop()] if keys else "{}"
        return _call(name, _string(arguments) or arguments, _string(members.get("id", "")))

    def _read_field(self, field: str, earlier: dict[str, str]) -> Scan[str]:
        if field == "name":
            return (yield from self._read_name())
        yield from self._scanner.take_space()
        if field == "parameters":
            assert self._elements
            return (yield from self._read_parameters(self._elements, parameters_of(self._tools[earlier["name"]])))
        if field in ("id", "index", "word"):
            return (yield from self._scanner.take_run(_WORD))
        _expect((yield from self._scanner.is_at("[" if field == "calls" else "{")))
        reading = read_dict(self._scanner) if field == "dict" else self._scanner.take_json()
        _expect(json_type(text := (yield from reading) or ""))
        return text

    def _read_name(self) -> Scan[str]:
        yield from self._scanner.take_space()
        for name in self._names:
            if (yield from self._scanner.take(name)):
                _expect(not _NAME_CHARACTER.match((yield from self._scanner.peek())))
                return name
        raise _Mismatch

    def _read_parameters(self, syntax: ElementSyntax, schema: Mapping[str, Any]) -> Scan[str]:
        scanner, properties, arguments = self._scanner, properties_of(schema), dict[str, str]()
        is_repeated = False
        while (yield from scanner.take(syntax.key_start)):
            key = yield from scanner.take_run(re.compile(f"[^{syntax.key_end[0]}\n]*"))
            _expect((yield from scanner.take(syntax.key_end)))
            if syntax.value_start:
                yield from scanner.take_space()
                _expect((yield from scanner.take(syntax.value_start)))
            text = (yield from self._read_value(syntax)).removeprefix(syntax.margin).removesuffix(syntax.margin)
            is_repeated |= key in arguments
            own = properties.get(key, schema.get("additionalProperties"))
            is_listed = any(text in constants_of(branch) for branch in branches_of(own, schema))
            arguments[key] = typed_json(text, frozenset({"string"}) if is_listed else types_of(own, schema))
        _expect(not is_repeated)
        members = (f"{json.dumps(key, ensure_ascii=False)}: {value}" for key, value in arguments.items())
        return f"{{{', '.join(members)}}}"

    def _read_value(self, syntax: ElementSyntax) -> Scan[str]:
        """The end tag counts only where a parameter or the call's end follows, since a value may quote it."""
        scanner, pieces = self._scanner, list[str]()
        while (yield from scanner.peek()):
            if (yield from scanner.take(syntax.value_end)):
                space = yield from scanner.take_space()
                may_end = not self._is_ruled or syntax.after_value in "".join([*pieces[-1:], syntax.value_end, space])
                if may_end and (
                    (yield from scanner.is_at(syntax.key_start)) or (yield from scanner.is_at(syntax.call_end))
                ):
                    return "".join(pieces)
                pieces += syntax.value_end, space
            else:
                pieces.append(scanner.advance(1) + (yield from scanner.take_run(_UP_TO_A_TAG)))
        raise _Mismatch


@functools.cache
def _words_of(form: str) -> list[Piece]:
    """The form's pieces, with each run of white space as one of its own."""
    return [Piece(word, is_field) for text, is_field in pieces_of(form) for word in re.split(r"(\s+)", text) if word]


def _expect(condition: object) -> None:
    if not condition:
        raise _Mismatch


def _call(name: str, arguments: str, call_id: str | None) -> Call:
    _expect(json_type(arguments) == "object")
    return Call(name, arguments, call_id)


def _string(text: str) -> str | None:
    """The string that a valid JSON text stands for, if it is one."""
    return str(json.loads(text)) if text.startswith('"') else None
