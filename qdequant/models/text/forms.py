"""Matches one of `syntax.py`'s forms against a reply, and reads the calls that it holds."""

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from qdequant.models.text.scanner import Scan, Scanner
from qdequant.models.text.syntax import PARAMETER_END, PARAMETER_START, PARAMETERS_END, Piece, pieces_of
from qdequant.models.text.tools import Tool, parameters_of, properties_of, read_json, typed_value, types_of

_WORD, _NAME_CHARACTER = re.compile(r"\w*"), re.compile(r"[\w.-]")
_KEY, _UP_TO_A_TAG = re.compile(r"[^>\n]*"), re.compile(r"[^<]*")
_ARGUMENTS_KEYS = ("arguments", "parameters")


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: object = None
    """The id that the model gave it, if any."""


class _Mismatch(Exception):
    pass


class FormReader:
    def __init__(self, scanner: Scanner, tools: Mapping[str, Tool]) -> None:
        self._scanner, self._tools = scanner, tools
        self._names = sorted(tools, key=len, reverse=True)

    def read(self, form: str) -> Scan[list[Call] | None]:
        """The form's calls, of which a divider has none. None if the text departs from it, where reading then stops."""
        fields: dict[str, Any] = {}
        try:
            for text, is_field in _words_of(form):
                if is_field:
                    fields[text] = yield from self._read_field(text, fields)
                elif text.isspace():
                    yield from self._scanner.take_space()
                else:
                    _expect((yield from self._scanner.take(text)))
            return self._calls_of(fields)
        except _Mismatch:
            return None

    def _calls_of(self, fields: dict[str, Any]) -> list[Call]:
        if "name" in fields:
            return [_call(fields["name"], fields.get("arguments", fields.get("parameters")), fields.get("id"))]
        if "calls" in fields:
            _expect(isinstance(fields["calls"], list) and fields["calls"])
            return [self._call_of_object(each) for each in fields["calls"]]
        return [self._call_of_object(fields["call"])] if "call" in fields else []

    def _call_of_object(self, written: Any) -> Call:
        """An object with any further key is no call, since that key's text would be lost."""
        _expect(isinstance(written, dict) and written.get("name") in self._names)
        keys = written.keys() - {"name", "id", "type"}
        _expect(len(keys) <= 1 and keys <= set(_ARGUMENTS_KEYS))
        arguments = written[keys.pop()] if keys else {}
        return _call(written["name"], _json(arguments) if isinstance(arguments, str) else arguments, written.get("id"))

    def _read_field(self, field: str, earlier: dict[str, Any]) -> Scan[Any]:
        if field == "name":
            return (yield from self._read_name())
        if field == "parameters":
            return (yield from self._read_parameters(parameters_of(self._tools[earlier["name"]])))
        yield from self._scanner.take_space()
        if field in ("id", "word"):
            return (yield from self._scanner.take_run(_WORD))
        _expect((yield from self._scanner.is_at("[" if field == "calls" else "{")))
        return _json((yield from self._scanner.take_json()) or "")

    def _read_name(self) -> Scan[str]:
        yield from self._scanner.take_space()
        for name in self._names:
            if (yield from self._scanner.take(name)):
                _expect(not _NAME_CHARACTER.match((yield from self._scanner.peek())))
                return name
        raise _Mismatch

    def _read_parameters(self, schema: Mapping[str, Any]) -> Scan[dict[str, Any]]:
        scanner, properties, arguments = self._scanner, properties_of(schema), dict[str, Any]()
        is_repeated = False
        while (yield from scanner.take(PARAMETER_START)):
            key = yield from scanner.take_run(_KEY)
            _expect((yield from scanner.take(">")))
            text = (yield from self._read_value()).removeprefix("\n").removesuffix("\n")
            is_repeated |= key in arguments
            types = types_of(properties.get(key, schema.get("additionalProperties")), schema)
            arguments[key] = typed_value(text, types)
        _expect(not is_repeated)
        return arguments

    def _read_value(self) -> Scan[str]:
        """The end tag counts only where a parameter or the call's end follows, since a value may quote it."""
        scanner, pieces = self._scanner, list[str]()
        while (yield from scanner.peek()):
            if (yield from scanner.take(PARAMETER_END)):
                space = yield from scanner.take_space()
                if (yield from scanner.is_at(PARAMETER_START)) or (yield from scanner.is_at(PARAMETERS_END)):
                    return "".join(pieces)
                pieces += PARAMETER_END, space
            else:
                pieces += scanner.advance(1), (yield from scanner.take_run(_UP_TO_A_TAG))
        raise _Mismatch


@functools.cache
def _words_of(form: str) -> list[Piece]:
    """The form's pieces, with each run of white space as one of its own."""
    return [Piece(word, is_field) for text, is_field in pieces_of(form) for word in re.split(r"(\s+)", text) if word]


def _expect(condition: object) -> None:
    if not condition:
        raise _Mismatch


def _json(text: str) -> Any:
    try:
        return read_json(text)
    except ValueError:
        raise _Mismatch from None


def _call(name: str, arguments: Any, call_id: object) -> Call:
    _expect(isinstance(arguments, dict))
    return Call(name, arguments, call_id)
