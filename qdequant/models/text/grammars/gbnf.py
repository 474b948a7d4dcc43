"""Translates llama.cpp's GBNF into llguidance's Lark.

llguidance's own translator misreads `\\u00e9`, `.` and tokens. It also cuts a grammar into more lexemes than it must,
and a lexeme never gives a character back, so that `[a-z]+ "s"` could never end. Here all that is regular, side by side,
becomes one lexeme: in a grammar without recursion or tokens, the whole of it.
"""

import collections
import itertools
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


class _Item(NamedTuple):
    kind: str
    """One of regex, token, name and group."""
    text: str = ""
    choices: "tuple[list[_Item], ...]" = ()
    repeat: str = ""
    needs: frozenset[str] = frozenset()
    """The names and the tokens in it."""


def is_gbnf(text: str) -> bool:
    return bool(_FIRST_RULE.match(text))


def to_lark(text: str, special_ids: Mapping[str, int]) -> str:
    return _Writer(_Parser(text, special_ids).rules()).lark()


class _Parser:
    def __init__(self, text: str, special_ids: Mapping[str, int]) -> None:
        self._text, self._special_ids, self._pieces = text, special_ids, _PIECE.finditer(text)
        self._piece = next(self._pieces)

    def rules(self) -> dict[str, _Item]:
        rules = {}
        while self._piece.lastgroup != "end":
            name = self._take("rule", "a rule")
            rules[name] = self._group(depth=0)
        return rules

    def _group(self, depth: int) -> _Item:
        choices: list[list[_Item]] = [[]]
        while (kind := self._piece.lastgroup) not in ("rule", "close", "end"):
            if kind == "or":
                self._take("or")
                choices.append([])
            else:
                choices[-1].append(self._item(depth))
        needs = frozenset[str]().union(*(item.needs for choice in choices for item in choice))
        return _Item("group", choices=tuple(choices), needs=needs)

    def _item(self, depth: int) -> _Item:
        item = self._atom(depth)
        while self._piece.lastgroup == "repeat":
            if item.repeat:
                self._fail("parentheses around what is repeated twice")
            item = item._replace(repeat="".join(self._take("repeat").split()))
        return item

    def _atom(self, depth: int) -> _Item:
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
            return _Item(kind, text, needs=frozenset([text]))
        if kind == "text":
            regex = "".join(map(self._escaped, re.findall(_CHARACTER, self._piece["text"], re.DOTALL)))
        elif kind == "set":
            negation, members = ("^", own[1:]) if (own := self._piece["set"]).startswith("^") else ("", own)
            ranges = ("-".join(map(self._escaped, filter(None, ends))) for ends in _RANGE.findall(members))
            regex = f"[{negation}{''.join(ranges)}]"
        else:
            kind, regex = "any", "(?s:.)"
        self._take(kind, "a text, a set of characters, a token, a name or '('")
        return _Item("regex", regex)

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


class _Writer:
    def __init__(self, rules: dict[str, _Item]) -> None:
        self._rules, self._lexemes = rules, dict[str, str]()
        used = {"root", *(need for body in rules.values() for need in body.needs if not need.startswith("<"))}
        if missing := used - rules.keys():
            raise ValueError(f"the GBNF grammar must define the rule {min(missing)!r:.80}")
        self._regular = self._regular_rules()
        self._names = {name: f"{'RULE' if name in self._regular else 'rule'}_{i}" for i, name in enumerate(rules)}

    def lark(self) -> str:
        lines = [f"start: {self._names['root']}"]
        for name, body in self._rules.items():
            lines.append(f"{self._names[name]}: {self._item(body, in_lexeme=name in self._regular)}")
        return "\n".join([*lines, *(f"{name}: {body}" for body, name in self._lexemes.items())])

    def _regular_rules(self) -> set[str]:
        """Those that reach neither a token nor any recursion."""
        unknown = {name: set(body.needs) for name, body in self._rules.items()}
        users = collections.defaultdict(list)
        for name, needs in unknown.items():
            for need in needs:
                users[need].append(name)
        regular = [name for name, needs in unknown.items() if not needs]
        for name in regular:  # which grows meanwhile
            for user in users[name]:
                unknown[user].remove(name)
                if not unknown[user]:
                    regular.append(user)
        return set(regular)

    def _item(self, item: _Item, in_lexeme: bool) -> str:
        if item.kind == "group":
            text = f"({' | '.join(self._sequence(choice, in_lexeme) for choice in item.choices)})"
        elif item.kind == "regex":
            text = f"/{item.text}/" if item.text else '""'
        else:
            text = self._names[item.text] if item.kind == "name" else item.text
        return text + item.repeat

    def _sequence(self, items: list[_Item], in_lexeme: bool) -> str:
        if in_lexeme:
            return " ".join(self._item(item, True) for item in items) or '""'
        parts = []
        for is_regular, run in itertools.groupby(items, lambda item: item.needs <= self._regular):
            if is_regular:
                parts.append(self._lexemes.setdefault(self._sequence(list(run), True), f"RUN_{len(self._lexemes)}"))
            else:
                parts += [self._item(item, False) for item in run]
        return " ".join(parts) or '""'
