"""Keeps the special tokens in a message from being found in the prompt that a template makes of it.

A mark goes inside each of them, and comes out once the template's own are found. A message with none stays as it is,
so the template sees the real text, and tokens merge across its borders.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from qdequant.models.text.specials import Specials
from qdequant.models.text.tokenizer import check_text

_MARK = "\udfff"
"""The mark is a lone surrogate, which no message can hold since it is not valid Unicode."""
_ESCAPED_MARK = r"\udfff"
"""What a template makes of the mark by printing a list, or JSON in ASCII."""
_MAX_DEPTH = 128
_LAST_OPENING = re.compile(r"[<\[][^<\[]*\Z")


def escape_special_tokens(value: Any, specials: Collection[str], name: str) -> Any:
    """A copy of JSON-like data in whose strings no special token will be found."""
    # A vocabulary may have a thousand special tokens and a list of tools as many strings, most with no such character.
    openings = {special[0] for special in (*specials, _ESCAPED_MARK)}

    def escape(value: Any, place: str, depth: int) -> Any:
        if isinstance(value, str):
            check_text(value, place)
            value = _mark(value, specials) if any(opening in value for opening in openings) else value
            # Qwen3-Coder's template makes a tag of each key in a schema, which would turn |im_end| into a token.
            is_tag = value.startswith("|") and f"<{value}>".startswith(tuple(specials))
            return _MARK + value if is_tag else value
        if value is None or isinstance(value, int | float):
            return value
        if depth == _MAX_DEPTH:
            raise ValueError(f"{name} must be nested at most {_MAX_DEPTH} deep, found more")
        if isinstance(value, Mapping):
            return {
                escape(key, place, depth + 1): escape(item, f"{place}[{key!r:.80}]", depth + 1)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [escape(item, f"{place}[{i}]", depth + 1) for i, item in enumerate(value)]
        raise TypeError(f"{place} must be a str, number, list, dict or None, found {type(value).__name__}")

    return escape(value, name, 0)


def disguised(text: str) -> str:
    """A text that a template does not recognize, and that the prompt has unchanged."""
    return text + _MARK


def split_escaped(prompt: str, specials: Specials) -> list[str | int]:
    """Splits a prompt at the special tokens that were not escaped, and takes the marks out of the rest."""
    parts = specials.split(prompt.replace(_ESCAPED_MARK, _MARK))
    unmarked = (part.replace(_MARK, "") if isinstance(part, str) else part for part in parts)
    return [part for part in unmarked if part != ""]


def _mark(text: str, specials: Collection[str]) -> str:
    present = [special for special in (*specials, _ESCAPED_MARK) if special in text]
    # A template may trim the parts of a message and join them, so the start of a token at the end of one counts too.
    if (tail := _LAST_OPENING.search(text.rstrip())) and any(special.startswith(tail[0]) for special in specials):
        text = text[: tail.start() + 1] + _MARK + text[tail.start() + 1 :]
    if present:
        text = re.sub(f"(?s)(?={'|'.join(map(re.escape, present))}).", lambda first: first[0] + _MARK, text)
    return text
