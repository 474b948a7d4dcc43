"""The grammar of the field {dict} of `syntax.py`.

A value whose schema says more than this can write is left to llguidance as JSON, which `dict_reader.py` also reads. So
every keyword is enforced or refused as in any other schema.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from qdequant.arguments import integer
from qdequant.models.text.grammars import GrammarBuilder
from qdequant.models.text.grammars.schemas import restated
from qdequant.models.text.json_pointer import target_of
from qdequant.models.text.string_grammar import bare_string
from qdequant.models.text.syntax import DICT_KEY, DICT_QUOTE
from qdequant.models.text.tokenizer import check_text
from qdequant.models.text.tools import TYPE_NAMES, as_list, constants_of, types_of, with_references

_ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "nullable"}
    | {"$comment", "$defs", "definitions"}
)
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_KEYWORDS: dict[str, Any] = {
    "type": str | list,
    "properties": dict,
    "required": list,
    "pattern": str,
    **dict.fromkeys(["additionalProperties", "items"], dict | bool),
    **dict.fromkeys(["minItems", "maxItems", "minLength", "maxLength"], int),
    **dict.fromkeys(_NUMBER_KEYWORDS, int | float),
}
"""Those that are written here in any combination, each with the types that its value must have for that."""
_TYPES = list(TYPE_NAMES.values())
_BARE_KEY = rf"[\w$@]{DICT_KEY}"
_MAX_DEPTH = 32
"""References may chain further than Python's stack."""


def dict_grammar(builder: GrammarBuilder, parameters: Mapping[str, Any], name: str) -> str:
    """`name` is for errors."""
    root = restated(parameters, name)
    del root["x-guidance"]
    return _Writer(builder, root, name).value(root, 0)


class _Writer:
    def __init__(self, builder: GrammarBuilder, root: dict[str, Any], name: str) -> None:
        self._builder, self._root, self._name = builder, root, name
        self._rules: dict[int, str] = {}
        """By the identity of a schema within the root, so that references may share it, or lead back to it."""
        self._parts: dict[str, str] = {}

    def value(self, schema: Any, depth: int) -> str:
        def write(rule: str) -> str:
            self._rules[id(schema)] = rule
            return " | ".join(self._choices(schema, depth + 1)) or self._as_json(schema)

        return self._rules.get(id(schema)) or self._builder.recursive_rule(write)

    def _choices(self, schema: Any, depth: int) -> Iterator[str]:
        """None if the value is left to JSON."""
        if not (schema is True or (isinstance(schema, dict) and depth <= _MAX_DEPTH)):
            return
        own = {} if schema is True else {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
        if not all(kind in _TYPES for kind in as_list(own.get("type", []))) or own.get("type") == []:
            return
        if own.keys() == {"$ref"} and (target := target_of(own["$ref"], self._root)):
            yield self.value(target, depth)
        elif own.keys() == {"anyOf"} and isinstance(own["anyOf"], list):
            yield from (self.value(choice, depth) for choice in own["anyOf"] if choice is not False)
        elif own.keys() - {"type"} in ({"const"}, {"enum"}) and isinstance(own.get("enum", []), list):
            types = types_of({"type": own.get("type", [])}, {})
            yield from (self._constant(value) for value in constants_of(own) if TYPE_NAMES.get(type(value)) in types)
        elif all(key in _KEYWORDS and isinstance(value, _KEYWORDS[key]) for key, value in own.items()):
            yield from self._by_type(own, depth)

    def _by_type(self, schema: dict[str, Any], depth: int) -> Iterator[str]:
        builder, types = self._builder, types_of(schema, {})
        if "string" in types:
            yield f"{builder.marker(DICT_QUOTE)} {bare_string(builder, schema, DICT_QUOTE, self._name)}"
        if "integer" in types:
            bounds = {key: schema[key] for key in _NUMBER_KEYWORDS if key in schema}
            yield self._as_json({"type": "number" if "number" in types else "integer", **bounds})
        if "boolean" in types:
            yield '"true" | "false"'
        if "null" in types:
            yield '"null"'
        if "array" in types:
            yield f'"[" {self._items(schema, depth)} "]"'
        if "object" in types:
            yield f'"{{" {self._members(schema, depth)} "}}"'

    def _items(self, schema: dict[str, Any], depth: int) -> str:
        least = integer(schema.get("minItems", 0), f"minItems in {self._name}", 0)
        most = integer(schema["maxItems"], f"maxItems in {self._name}", least) if "maxItems" in schema else None
        if most == 0 or (schema.get("items") is False and not least):
            return ""
        item = self.value(schema.get("items", True), depth)
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
        return f"({item} {more}){'' if least else '?'}"

    def _members(self, schema: dict[str, Any], depth: int) -> str:
        """The named properties, sorted as templates write them. Only an object that names none has any others."""
        builder, further = self._builder, schema.get("additionalProperties", True)
        required = {check_text(key, f"a required key in {self._name}") for key in schema.get("required", [])}
        properties = dict.fromkeys(sorted(required), further) | schema.get("properties", {})
        if not properties and further is not False:
            member = builder.rule(f"/{_BARE_KEY}:/ {self.value(further, depth)}")
            return f'({member} ("," {member})*)?'
        beginnings, rest = list[str](), ""
        for key in sorted(properties, key=str.lower)[::-1]:
            if key in required or properties[key] is not False:
                member = f"{self._key(key)} {self.value(properties[key], depth)}"
                beginnings = [f"{member} {rest}", *([] if key in required else beginnings)]
                rest = builder.rule(f'("," {member}){"" if key in required else "?"} {rest}')
        return f"({' | '.join(beginnings)}){'' if required else '?'}" if beginnings else ""

    def _key(self, key: str) -> str:
        is_bare = re.fullmatch(_BARE_KEY, key) and key == key.rstrip()
        return self._builder.text(f"{key}:") if is_bare else f'{self._constant(key)} ":"'

    def _constant(self, value: object) -> str:
        if isinstance(value, str) and DICT_QUOTE not in value:
            return self._builder.between(DICT_QUOTE, value, DICT_QUOTE)
        return self._builder.text(json.dumps(value, ensure_ascii=False, separators=(",", ":")))

    def _as_json(self, schema: Any) -> str:
        if (text := json.dumps(schema)) not in self._parts:
            self._parts[text] = self._builder.schema(with_references(schema, self._root), self._name)
        return self._parts[text]
