"""Composes the grammar of a reply from schemas, users' grammars, markers and free text."""

import contextlib
import functools
import itertools
import json
import threading
from collections.abc import Callable, Mapping
from typing import Any

from qdequant.models.text.grammars.gbnf import to_lark
from qdequant.models.text.grammars.gbnf_parser import is_gbnf
from qdequant.models.text.grammars.matching import Grammar, reason_of
from qdequant.models.text.grammars.schemas import MAX_CHARACTERS, restated
from qdequant.models.text.grammars.trial import try_compiling
from qdequant.models.text.grammars.vocabulary import Vocabulary
from qdequant.models.text.tokenizer import check_text

_OPTIONS = '%llguidance {"no_forcing": true}'
"""The model chooses the tokens of a fixed text too. Else a mask would call our tokenizer, for a text of any length."""
_ANY_TEXT = "/(?s:.*)/"
_KEPT_GRAMMARS = 16


class Grammars:
    """The grammars of one model, for any thread. Nothing is read from `metadata` until it is needed."""

    def __init__(self, metadata: Mapping[str, Any], vocab_size: int) -> None:
        self._new_vocabulary = functools.cache(functools.partial(Vocabulary, metadata, vocab_size))
        self._lock = threading.Lock()
        self._compile = functools.lru_cache(_KEPT_GRAMMARS)(_compile)

    def prepare(self) -> Vocabulary:
        """Builds the tables that all grammars share, once. With a large vocabulary that holds the GIL for a second."""
        with self._lock:
            return self._new_vocabulary()

    def builder(self) -> "GrammarBuilder":
        return GrammarBuilder(self.prepare(), self._compile)


class GrammarBuilder:
    """Its methods give expressions in Lark's syntax, which the caller joins with spaces and `( ) | ? * +`."""

    def __init__(self, vocabulary: Vocabulary, compile: Callable[..., Grammar]) -> None:
        self._vocabulary, self._compile = vocabulary, compile
        self._rules: list[str] = []
        self._parts: list[str] = []
        """The grammars with names of their own, as JSON."""
        self._part_names: dict[str, str] = {}
        """What an error calls each of those."""
        self._size, self._has_users_rules = 0, False

    def schema(self, schema: object, name: str = "schema") -> str:
        """JSON that fits the schema, without whitespace around it. `name` is for errors."""
        return self._part({"json_schema": restated(schema, name)}, name)

    def grammar(self, text: object, name: str = "grammar") -> str:
        """A grammar in Lark's syntax or in GBNF."""
        text = check_text(text, name)
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"{name} must have at most {MAX_CHARACTERS:,} characters, found {len(text):,}")
        self._has_users_rules = True
        lark = to_lark(text, self._vocabulary.special_ids, self._is_empty) if is_gbnf(text) else text
        return self._part({"lark_grammar": lark}, name)

    def text(self, text: str) -> str:
        """Exactly this text, even where it spells a special token."""
        return json.dumps(check_text(text, "a grammar's text"), ensure_ascii=False).replace("\x7f", "\\u007f")

    def marker(self, text: str) -> str:
        """A template's text, whose special tokens are their ids."""
        return f"({self._joined(self._vocabulary.split(text))})"

    def between(self, start: str, text: str, end: str) -> str:
        """Exactly this text between two markers, in as few lexemes as their special tokens allow."""
        runs = itertools.groupby([*self._vocabulary.split(start), text, *self._vocabulary.split(end)], type)
        parts = [part for kind, run in runs for part in (["".join(map(str, run))] if kind is str else run)]
        return f"({self._joined([part for part in parts if part != ''])})"

    def until(self, marker: str) -> str:
        """Free text up to the first marker, and the marker, whether as special tokens or spelled out."""
        spelled = self._define("rule", f"{_ANY_TEXT} {self.text(marker)}", "[lazy]")
        if self._vocabulary.split(marker) == [marker]:
            return spelled
        return f"({spelled} | {self.lexeme_before(_ANY_TEXT, marker)})"

    def lexeme_before(self, expression: str, marker: str) -> str:
        """A lexeme and a marker. A lexeme never gives back characters, so it takes in the marker's leading text."""
        parts = self._vocabulary.split(marker)
        head = str(parts.pop(0)) if isinstance(parts[0], str) else ""
        lexeme = self.lexeme(f"{expression} {self.text(head)}")
        return f"{lexeme} {self._joined(parts)}" if parts else lexeme

    def free_text(self) -> str:
        """Any text without special tokens. Only one of those, or the reply's end, can follow it."""
        return _ANY_TEXT

    def rule(self, expression: str) -> str:
        """A name for the expression."""
        return self._define("rule", expression)

    def recursive_rule(self, write: Callable[[str], str]) -> str:
        """A name for the expression that `write` makes once it knows that name."""
        place, name = len(self._rules), self.rule("")
        expression = write(name)
        self._rules[place] += expression
        return name

    def lexeme(self, expression: str) -> str:
        """A name for an expression of texts and regexes, as one lexeme. It may also have `&` and `~`."""
        return self._define("TEXT", expression)

    def compile(self, expression: str) -> Grammar:
        """The grammar of a reply that is the expression. This may take seconds, within `trial.py`'s limits."""
        top = json.dumps({"lark_grammar": "\n".join([_OPTIONS, f"start: {expression}", *self._rules])})
        source = f'{{"grammars": [{", ".join([top, *self._parts])}]}}'
        return self._compile(self._vocabulary, source, tuple(self._part_names.items()), not self._has_users_rules)

    def _is_empty(self, lark: str) -> bool:
        """Whether the grammar is known to have no text but the empty one."""
        source = json.dumps({"grammars": [{"lark_grammar": f"{_OPTIONS}\n{lark}"}]})
        with contextlib.suppress(ValueError):
            return self._compile(self._vocabulary, source, (), False).constraint(()).mask_after([]) is None
        return False

    def _joined(self, parts: list[str | int]) -> str:
        return " ".join(f"<[{part}]>" if isinstance(part, int) else self.text(part) for part in parts) or '""'

    def _define(self, stem: str, expression: str, attributes: str = "") -> str:
        """A stem in capitals makes the expression one lexeme."""
        name = f"{stem}_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {expression}")
        return name

    def _part(self, fields: dict[str, Any], name: str) -> str:
        key = f"part_{len(self._parts)}"
        part = check_text(json.dumps({"name": key, **fields}, ensure_ascii=False, separators=(",", ":")), name)
        self._size += len(part)
        if self._size > MAX_CHARACTERS:
            raise ValueError(
                f"a request's schemas and grammars must have at most {MAX_CHARACTERS:,} characters, "
                f"found {self._size:,} with {name}"
            )
        self._parts.append(part)
        self._part_names[key] = name
        return f"@{key}"


def _compile(
    vocabulary: Vocabulary, source: str, part_names: tuple[tuple[str, str], ...], has_steady_masks: bool
) -> Grammar:
    subject = part_names[0][1] if len(part_names) == 1 else "the reply's grammar"
    try_compiling(vocabulary, source, subject, dict(part_names))
    matcher = (grammar := Grammar(vocabulary, source, has_steady_masks)).new_matcher()
    matcher.compute_bitmask()  # so that a grammar that cannot even begin is refused at the call
    if matcher.is_error():
        raise ValueError(f"{subject} cannot be used: {reason_of(matcher.get_error())}")
    return grammar
