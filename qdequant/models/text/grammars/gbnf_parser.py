"""Reads llama.cpp's GBNF. llguidance's own reader gets `\\u00e9`, `.` and tokens wrong."""

import re
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

_MAX_DEPTH = 24
"""llguidance takes only a few levels more."""
_BLANK = r"(?:\s|\#[^\n]*+)*+"
_FIRST_RULE = re.compile(rf"{_BLANK}[\w-]++\s*+::=")
_PIECE = re.compile(
    rf"""{_BLANK}(?:
        (?P<rule>[\w-]++)[ \t]*+::= | (?P<name>[\w-]++) | "(?P<text>(?:\\.|[^"\\])*+)" | \[(?P<set>(?:\\.|[^]\\])*+)]
        | (?P<token>!?<[^>]++>) | (?P<repeat>[*+?]|\{{\s*+[0-9]++\s*+(?:,\s*+[0-9]*+\s*+)?}})
        | (?P<any>\.) | (?P<open>\() | (?P<close>\)) | (?P<or>\|) | (?P<end>\Z) | (?P<other>.)
    )""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_RANGE = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_IDS = re.compile(r"<\[([0-9,-]+)]>")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {character: character for character in '\\"[]-'}


class Item(NamedTuple):
    kind: str
    """One of characters, token, name and group."""
    text: str = ""
    """The name, or the token in Lark's syntax."""
    characters: tuple[str, ...] = ()
    """A regex for each."""
    choices: "tuple[tuple[Item, ...], ...]" = ()
    repeat: str = ""
    needs: frozenset[str] = frozenset()
    """The names and the tokens in it."""


def is_gbnf(text: str) -> bool:
    return bool(_FIRST_RULE.match(text))


def parse(text: str, special_ids: Mapping[str, int]) -> dict[str, Item]:
    """Each rule's group, by its name."""
    rules = _Parser(text, special_ids).rules()
    used = {"root", *(need for body in rules.values() for need in body.needs if not need.startswith("<"))}
    if missing := used - rules.keys():
        raise ValueError(f"the GBNF grammar must define the rule {min(missing)!r:.80}")
    return rules


class _Parser:
    def __init__(self, text: str, special_ids: Mapping[str, int]) -> None:
        self._text, self._special_ids, self._pieces = text, special_ids, _PIECE.finditer(text)
        self._piece = next(self._pieces)

    def rules(self) -> dict[str, Item]:
        rules = {}
        while self._piece.lastgroup != "end":
            name = self._take("rule", "a rule")
            rules[name] = self._group(depth=0)
        return rules

    def _group(self, depth: int) -> Item:
        choices: list[list[Item]] = [[]]
        while (kind := self._piece.lastgroup) not in ("rule", "close", "end"):
            if kind == "or":
                self._take("or")
                choices.append([])
            else:
                choices[-1].append(self._item(depth))
        needs = frozenset[str]().union(*(item.needs for choice in choices for item in choice))
        return Item("group", choices=tuple(map(tuple, choices)), needs=needs)

    def _item(self, depth: int) -> Item:
        item = self._atom(depth)
        while self._piece.lastgroup == "repeat":
            if item.repeat:
                self._fail("parentheses around what is repeated twice")
            item = item._replace(repeat="".join(self._take("repeat").split()))
        return item

    def _atom(self, depth: int) -> Item:
        kind = self._piece.lastgroup
        if kind == "open":
            if depth == _MAX_DEPTH:
                self._fail(f"at most {_MAX_DEPTH} levels of parentheses")
            self._take("open")
            group = self._group(depth + 1)
            self._take("close", "')'")
            return group
        if kind in ("name", "token"):
            text = self._take("name") if kind == "name" else self._token()
            return Item(kind, text, needs=frozenset([text]))
        if kind == "text":
            characters = list(map(self._escaped, re.findall(_CHARACTER, self._piece["text"], re.DOTALL)))
        elif kind == "set":
            negation, members = ("^", own[1:]) if (own := self._piece["set"]).startswith("^") else ("", own)
            ranges = ("-".join(map(self._escaped, filter(None, ends))) for ends in _RANGE.findall(members))
            characters = [f"[{negation}{''.join(ranges)}]"]
        else:
            kind, characters = "any", ["(?s:.)"]
        self._take(kind, "a text, a set of characters, a token, a name or '('")
        return Item("characters", characters=tuple(characters))

    def _token(self) -> str:
        """By its ids, since Lark cannot negate a name."""
        spelling = self._piece["token"].removeprefix("!")
        ids = match[1] if (match := _IDS.fullmatch(spelling)) else self._special_ids.get(spelling)
        if ids is None:
            self._fail("a special token of the model, or ids as in <[5]>")
        return f"<[{'^' * self._take('token').startswith('!')}{ids}]>"

    def _escaped(self, spelling: str) -> str:
        """One of GBNF's characters, as a regex spells it."""
        if len(spelling) == 2 and spelling[1] not in _ESCAPES:
            self._fail(f"a known escape in place of {spelling}")
        character = _ESCAPES[spelling[1]] if len(spelling) == 2 else spelling
        if character.isalnum():
            return character
        return f"\\x{{{ord(character) if len(character) == 1 else int(character[2:], 16):x}}}"

    def _take(self, kind: str, expected: str = "") -> str:
        if self._piece.lastgroup != kind:
            self._fail(expected)
        piece, self._piece = self._piece, next(self._pieces)
        return piece[kind]

    def _fail(self, expected: str) -> NoReturn:
        start = self._piece.start(self._piece.lastgroup or 0)
        line, found = self._text.count("\n", 0, start) + 1, self._text[start : start + 20]
        raise ValueError(f"line {line} of the GBNF grammar must have {expected}, found {found or 'its end'!r}")
