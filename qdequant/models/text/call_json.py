"""The JSON in a call, which is checked and handed on as it was written, so that no number is rounded."""

import ast
import json
import re
from collections.abc import Iterator
from typing import NoReturn

from qdequant.models.text.tools import TYPE_NAMES

_SEPARATORS = re.compile(r"[\s,:]*")
PYTHON_SPELLINGS = {"True": "true", "False": "false", "None": "null"}
"""Templates print a parameter as Python does, so models have learnt to."""


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")


_CHECKER = json.JSONDecoder(parse_int=lambda digits: 0, parse_float=lambda digits: 0.0, parse_constant=_refuse)


def json_type(text: str) -> str | None:
    """The type of the value, by its name in a schema. None if the text is not JSON."""
    try:
        text.encode()  # a string that holds JSON may also hold a lone surrogate
        return TYPE_NAMES[type(_CHECKER.decode(text))]
    except (ValueError, RecursionError):
        return None


def json_items(text: str) -> Iterator[str]:
    """The texts of a valid array's items, or of an object's keys and values in turn."""
    end = 1
    while (gap := _SEPARATORS.match(text, end)) and gap.end() < len(text) - 1:
        end = _CHECKER.raw_decode(text, gap.end())[1]
        yield text[gap.end() : end]


def typed_json(text: str, types: frozenset[str]) -> str:
    """The JSON of a parameter that is written as bare text, and may have those types. By default it is a string."""
    value = PYTHON_SPELLINGS.get(text.strip(), text.strip())
    if (found := json_type(value)) and ("string" not in types or found in types - {"string"}):
        return value
    if "string" not in types and value.startswith(("[", "{")) and (converted := _from_python(value)):
        return converted
    return json.dumps(text, ensure_ascii=False)


def _from_python(text: str) -> str | None:
    """The JSON of a list or a dict as Python prints it. None for any other text, and so for any that would change."""
    try:
        value = ast.literal_eval(text)
        converted = json.dumps(value, ensure_ascii=False)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None
    is_exact = json_type(converted) and "".join(repr(json.loads(converted)).split()) == "".join(text.split())
    return converted if is_exact else None
