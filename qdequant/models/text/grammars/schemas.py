"""Checks a JSON schema, and restates it so that llguidance enforces all of it or refuses it.

llguidance refuses by name the keywords that it lacks. This deals with those that it would get wrong without a word.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from qdequant.models.text.json_pointer import target_of

MAX_CHARACTERS = 2**20
"""Of all the schemas and grammars of a request."""
MAX_DEPTH = 64
WHITESPACE = r" |\n[ \t]{0,20}"
"""What may lie between two of JSON's tokens."""

_LARGEST_NUMBER = 2**53
"""llguidance reads numbers as float64."""
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_TYPES = ["object", "array", "string", "number", "boolean", "null"]
_SUBSCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_IDLE_KEYWORDS: dict[str, list[Any]] = {
    "uniqueItems": [False],
    "propertyNames": [{"type": "string"}],
    "format": ["binary", "password", "path", "file-path", "directory-path"],
}
"""With these values they say nothing, and generators of schemas write them."""


def restated(schema: object, name: str) -> dict[str, Any]:
    if not isinstance(schema, Mapping | bool):
        raise TypeError(f"{name} must be a dict, found {type(schema).__name__}")
    root = {"allOf": [schema]} if isinstance(schema, bool) else _Copier(name).copy(schema)
    escapes = 'nrbtf\\"u'
    for each in _schemas_in(root):
        _refuse_unsound(each, name)
        _restate(each)
        if each.keys() & {"properties", "patternProperties"} and each.get("additionalProperties") is not False:
            escapes = escapes.removesuffix("u")  # or "\u0061" would pass for a further key beside "a"
    return root | {"x-guidance": {"whitespace_pattern": WHITESPACE, "json_allowed_escapes": escapes}}


class _Copier:
    """Copies JSON data, and stops as soon as it passes a limit, since one dict may lie in it any number of times."""

    def __init__(self, name: str) -> None:
        self._name, self._size = name, 0

    def copy(self, value: object, depth: int = 0) -> Any:
        self._size += 1 + (len(value) if isinstance(value, str) else 0)
        if self._size > MAX_CHARACTERS:
            raise ValueError(f"{self._name} must have at most {MAX_CHARACTERS:,} characters, found more")
        if isinstance(value, Mapping | list | tuple) and depth == MAX_DEPTH:
            raise ValueError(f"{self._name} must be nested at most {MAX_DEPTH} levels deep, found more")
        if isinstance(value, Mapping):
            if strange := [key for key in value if not isinstance(key, str)]:
                raise TypeError(f"the keys in {self._name} must be str, found {type(strange[0]).__name__}")
            return {self.copy(key): self.copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.copy(item, depth + 1) for item in value]
        if value is not None and not isinstance(value, str | int | float):
            raise TypeError(f"{self._name} must hold only what JSON can, found {type(value).__name__}")
        if isinstance(value, float) and value - value != 0:
            raise ValueError(f"{self._name} must hold only finite numbers, found {value}")
        return value


def _schemas_in(root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each schema once. A property may be named like a keyword, and a `$ref` may point to where no keyword leads."""
    unseen, seen = list[Any]([root]), set[int]()
    while unseen:
        if isinstance(schema := unseen.pop(), list) and id(schema) not in seen:
            unseen += schema
        elif isinstance(schema, dict) and id(schema) not in seen:
            yield schema
            unseen += [schema.get(keyword) for keyword in _SUBSCHEMAS]
            unseen += [
                each for key in _NAMED_SUBSCHEMAS if type(schema.get(key)) is dict for each in schema[key].values()
            ]
            unseen.append(target_of(schema.get("$ref"), root))  # llguidance reports those that are broken
        else:
            continue
        seen.add(id(schema))


def _refuse_unsound(schema: dict[str, Any], name: str) -> None:
    if not str(reference := schema.get("$ref", "#")).startswith("#"):
        raise ValueError(f"a $ref in {name} must start with #, since nothing is fetched, found {reference!r:.200}")
    if "x-guidance" in schema:
        raise ValueError(f"{name} must not have x-guidance, whose options could turn checks off")
    numbers = [(keyword, number) for keyword in ("const", "enum") for number in _numbers_in(schema.get(keyword))]
    for keyword, side in _BOUNDS.items():
        numbers += [(keyword, number) for number in _numbers_in(schema.get(keyword)) if number * side < 0]
    for keyword, number in numbers:
        if abs(number) > _LARGEST_NUMBER:
            raise ValueError(f"{keyword} in {name} can be enforced only within ±2**53, found {json.dumps(number):.40}")
    least, required = schema.get("minProperties"), schema.get("required")
    most = 1 + (len(required) if isinstance(required, list) else 0)
    if isinstance(least, int) and least > most:  # a key could be written twice
        raise ValueError(
            f"minProperties in {name} can be enforced only up to {most}, one more than are required, found {least}"
        )


def _numbers_in(value: object) -> Iterator[float]:
    if isinstance(value, int | float):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _numbers_in(item)


def _restate(schema: dict[str, Any]) -> None:
    schema.pop("$schema", None)  # under an old draft's name, llguidance would skip the later keywords
    for keyword, idle in _IDLE_KEYWORDS.items():
        if schema.get(keyword) in idle:
            del schema[keyword]
    for keyword in _BOUNDS:
        if isinstance(bound := schema.get(keyword), int | float) and abs(bound) > _LARGEST_NUMBER:
            schema[keyword] = _BOUNDS[keyword] * _LARGEST_NUMBER
    if "oneOf" in schema:
        # After a `type`, llguidance looks behind each `$ref`, and so sees that the choices of a tagged union differ.
        rest = dict(schema)
        schema.clear()
        schema.update({"type": _TYPES} | rest)
