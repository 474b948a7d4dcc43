"""Indented JSON, a piece at a time, so that no array has to be in memory whole."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from qdequant.files.metadata import Items

_INDENT = "  "


class Members(NamedTuple):
    """An object whose values are read as they are written."""

    pairs: Iterable[tuple[str, Any]]


def json_pieces(value: Any, newline: str = "\n") -> Iterator[str]:
    """`newline` also holds the indentation of the line that `value` starts on."""
    inner = newline + _INDENT
    if isinstance(value, Members):
        parts = (_member(key, member, inner) for key, member in value.pairs)
        yield from _enclosed("{}", parts, newline)
    elif isinstance(value, Items):
        yield from _enclosed("[]", (_run(run, inner) for run in value.runs), newline)
    else:
        yield json.dumps(_named_if_not_finite(value), indent=_INDENT).replace("\n", newline)


def _member(key: str, value: Any, newline: str) -> Iterator[str]:
    yield f"{json.dumps(key)}: "
    yield from json_pieces(value, newline)


def _run(items: list[Any], newline: str) -> Iterator[str]:
    if isinstance(items[0], Items):
        yield from json_pieces(items[0], newline)
        return
    if isinstance(items[0], float) and not math.isfinite(sum(items)):
        items = list(map(_named_if_not_finite, items))
    yield json.dumps(items, separators=("," + newline, ": "))[1:-1]  # `indent=` would leave the fast encoder


def _enclosed(brackets: str, parts: Iterable[Iterator[str]], newline: str) -> Iterator[str]:
    yield brackets[0]
    comma = ""
    for part in parts:
        yield comma + newline + _INDENT
        yield from part
        comma = ","
    yield (newline if comma else "") + brackets[1]


def _named_if_not_finite(value: Any) -> Any:
    """JSON has no numbers for NaN and the infinities, so their names go in strings."""
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
