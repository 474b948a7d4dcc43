"""Reads the field {dict} of `syntax.py` as JSON. Any part of it may be JSON already."""

import json
import re

from qdequant.models.text.call_json import PYTHON_SPELLINGS
from qdequant.models.text.scanner import UP_TO_A_MARKER, Scan, Scanner
from qdequant.models.text.syntax import DICT_KEY, DICT_QUOTE

_KEY, _WORD = re.compile(DICT_KEY), re.compile(r"[\w.+-]*")
_BEFORE_AN_ITEM = ("{", "[", ", ", ": ")


def read_dict(scanner: Scanner) -> Scan[str | None]:
    """From a brace to the bracket that closes it, or None. The caller checks that it is valid JSON."""
    pieces, open_brackets = [scanner.advance(1)], ["{"]
    while open_brackets:
        yield from scanner.take_space()
        if not (character := (yield from scanner.peek())):
            return None
        if character in ",:":
            pieces.append(scanner.advance(1) + " ")
        elif character in "}]":
            open_brackets.pop()
            pieces.append(scanner.advance(1))
        elif pieces[-1] not in _BEFORE_AN_ITEM:
            return None
        elif character in "{[":
            open_brackets.append(character)
            pieces.append(scanner.advance(1))
        elif scalar := (yield from _read_scalar(scanner, is_key=open_brackets[-1] == "{" and pieces[-1] != ": ")):
            pieces.append(scalar)
        else:
            return None
    return "".join(pieces)


def _read_scalar(scanner: Scanner, is_key: bool) -> Scan[str | None]:
    if (yield from scanner.take(DICT_QUOTE)):
        return (yield from _read_rest_of_string(scanner))
    if (yield from scanner.is_at('"')):
        return (yield from scanner.take_json_string())
    if not is_key:
        word = yield from scanner.take_run(_WORD)
        return PYTHON_SPELLINGS.get(word, word)
    key = (yield from scanner.take_run(_KEY)).rstrip()
    return json.dumps(re.sub(r"\A'(.*)'\Z", r"\1", key), ensure_ascii=False) if key else None


def _read_rest_of_string(scanner: Scanner) -> Scan[str | None]:
    pieces: list[str] = []
    while not (yield from scanner.take(DICT_QUOTE)):
        if not (yield from scanner.peek()):
            return None
        pieces.append(scanner.advance(1) + (yield from scanner.take_run(UP_TO_A_MARKER)))
    return json.dumps("".join(pieces), ensure_ascii=False)
