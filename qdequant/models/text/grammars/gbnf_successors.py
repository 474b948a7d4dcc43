"""Finds the characters that may follow each lexeme of a grammar: the FOLLOW sets of the textbooks."""

import re

from qdequant.models.text.grammars.gbnf_parser import Item

_MAX_PASSES = 32
_EMPTY = ""
"""Among the characters that an item may begin with, this says that it may have none."""
_OPTIONAL = re.compile(r"[*?]|\{0+[,}]")


class Successors:
    """Characters are regexes. It goes over all rules until no set grows any more."""

    def __init__(self, rules: dict[str, Item], lexemes: set[str]) -> None:
        self._rules, self._lexemes = rules, lexemes
        self._first = {name: set[str]() for name in rules}
        self._follow = {name: set[str]() for name in rules}

    def find(self) -> dict[str, set[str]] | None:
        """By lexeme, or None if that takes too many passes."""
        size = None
        for _ in range(_MAX_PASSES):
            for name, body in reversed(self._rules.items()):
                self._first[name] |= self._visit(body, None if name in self._lexemes else self._follow[name])
            before, size = size, sum(map(len, [*self._first.values(), *self._follow.values()]))
            if size == before:
                return {name: own for name, own in self._follow.items() if name in self._lexemes}
        return None

    def _visit(self, item: Item, after: set[str] | None) -> set[str]:
        """Gives what the item may begin with. Unless `after` is None, it notes that those characters may follow it."""
        if item.kind == "characters":
            first = {item.characters[0] if item.characters else _EMPTY}
        elif item.kind == "token":
            first = set()
        else:
            if after is not None and item.repeat not in ("", "?"):
                after = after | self._visit(item, None) - {_EMPTY}
            first = self._visit_name(item.text, after) if item.kind == "name" else self._visit_group(item, after)
        return first | {_EMPTY} if _OPTIONAL.match(item.repeat) else first

    def _visit_name(self, name: str, after: set[str] | None) -> set[str]:
        self._follow[name] |= after or set()
        return self._first[name]

    def _visit_group(self, group: Item, after: set[str] | None) -> set[str]:
        first = set[str]()
        for choice in group.choices:
            rest = {_EMPTY}
            for item in reversed(choice):
                own = self._visit(item, None if after is None else _joined(rest, after))
                rest = _joined(own, rest)
            first |= rest
        return first


def _joined(first: set[str], second: set[str]) -> set[str]:
    """What two things in a row may begin with."""
    return first - {_EMPTY} | second if _EMPTY in first else first
