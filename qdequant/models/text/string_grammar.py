"""The grammar of a string that is written as bare text, up to a marker."""

import re
from collections.abc import Mapping
from typing import Any

from qdequant.arguments import integer
from qdequant.models.text.grammars import GrammarBuilder
from qdequant.models.text.tokenizer import check_text

STRING_LIMITS = frozenset({"minLength", "maxLength", "pattern"})

_ANY = "(?s:.*)"
_ANY_BYTES = r"~/[^\s\S]/"
"""With characters in place of bytes, llguidance would count up to a maxLength to see that the end is a dead end."""


def bare_string(builder: GrammarBuilder, schema: Mapping[str, Any], end: str, name: str) -> str:
    """A string within the schema's STRING_LIMITS, and the end. `name` is for errors."""
    if not schema.keys() & STRING_LIMITS:
        return builder.until(end)
    least = integer(schema.get("minLength", 0), f"minLength in {name}", 0)
    most = integer(schema["maxLength"], f"maxLength in {name}", least) if "maxLength" in schema else ""
    conditions = [f"/(?s:.){{{least},{most}}}/", f"~({_ANY_BYTES} {builder.text(end.strip())} {_ANY_BYTES})"]
    if "pattern" in schema:  # which matches anywhere in the string, unless it is anchored
        pattern = check_text(schema["pattern"], f"a pattern in {name}")
        parts = re.fullmatch(r"(\^?)((?:\\.|[^\\])*?)(\$?)", pattern, re.DOTALL)
        if parts is None:
            raise ValueError(f"a pattern in {name} must be a regular expression, found {pattern!r:.80}")
        conditions.append(_regex(f"{'' if parts[1] else _ANY}(?:{parts[2]}){'' if parts[3] else _ANY}"))
    return builder.lexeme_before(f"({' & '.join(conditions)})", end)


def _regex(pattern: str) -> str:
    """The pattern as Lark writes one."""
    escapes = {"/": r"\/", "\n": r"\n"}
    return "/" + re.sub(r"\\.|[/\n]", lambda found: escapes.get(found[0], found[0]), pattern) + "/"
