"""Translates GBNF into llguidance's Lark, with exactly the same texts.

GBNF has no lexer. llguidance has one, which makes its masks quick, but which never gives a character back: with the
lexemes `[a-z]+` and `"s"`, one after the other, no text could end. A grammar without recursion or tokens is
one lexeme. Any other is cut into the longest lexemes of which none can overrun into the next: runs of regular items, or
those items, or at worst single characters, with which a mask takes some milliseconds.
"""

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping

from qdequant.models.text.grammars.gbnf_parser import Item, parse
from qdequant.models.text.grammars.gbnf_successors import Successors

_MAX_ANALYZED_CHARACTERS = 2**14
_NOTHING = '""'


def to_lark(text: str, special_ids: Mapping[str, int], is_empty: Callable[[str], bool]) -> str:
    """`is_empty` says whether a Lark grammar is known to have no text but the empty one."""
    rules = parse(text, special_ids)
    regular = _regular_rules(rules)
    if "root" in regular:
        return _Writer(rules, regular).lark()
    for joins_runs in (True, False) if len(text) <= _MAX_ANALYZED_CHARACTERS else ():
        cutter = _Cutter(regular, joins_runs)
        cut = {name: body if name in regular else cutter.cut(body) for name, body in rules.items()}
        lexemes = {name: lexeme for lexeme, name in cutter.lexemes.items()}
        writer, successors = _Writer(cut | lexemes, regular | {*lexemes}), Successors(cut | lexemes, {*lexemes}).find()
        if successors is not None and is_empty(writer.overruns(successors)):
            return writer.lark()
    return _Writer(rules, set()).lark()


def _regular_rules(rules: dict[str, Item]) -> set[str]:
    """Those that reach neither a token nor any recursion."""
    unknown, users = {name: set(body.needs) for name, body in rules.items()}, collections.defaultdict(list)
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


class _Cutter:
    """Puts the name of a lexeme in place of each regular item, or of each run of those."""

    def __init__(self, regular: set[str], joins_runs: bool) -> None:
        self._regular, self._joins_runs = regular, joins_runs
        self.lexemes: dict[Item, str] = {}

    def cut(self, item: Item) -> Item:
        return item._replace(choices=tuple(tuple(self._cut_choice(choice)) for choice in item.choices))

    def _cut_choice(self, choice: tuple[Item, ...]) -> Iterator[Item]:
        for is_regular, run in itertools.groupby(choice, lambda item: item.needs <= self._regular):
            if not is_regular:
                yield from map(self.cut, run)
                continue
            for items in [tuple(run)] if self._joins_runs else [(item,) for item in run]:
                lexeme = Item("group", choices=(items,))
                yield Item("name", self.lexemes.setdefault(lexeme, f"lexeme {len(self.lexemes)}"))


class _Writer:
    def __init__(self, rules: dict[str, Item], terminals: set[str]) -> None:
        """Outside the rules that are `terminals`, each character is a lexeme."""
        self._names = {name: f"{'RULE' if name in terminals else 'rule'}_{i}" for i, name in enumerate(rules)}
        self._lines = [f"{self._names[name]}: {self._item(body, name in terminals)}" for name, body in rules.items()]

    def lark(self) -> str:
        return "\n".join([f"start: {self._names['root']}", *self._lines])

    def overruns(self, successors: dict[str, set[str]]) -> str:
        """A grammar of the lexemes' texts that begin with a whole lexeme and a character that may follow that."""
        lexemes = " | ".join(self._names[name] for name in successors) or _NOTHING
        cuts = [f"({self._names[name]} & SOME) /{'|'.join(sorted(own))}/" for name, own in successors.items() if own]
        overrun = f"({lexemes}) & ({' | '.join(cuts)}) SOME?" if cuts else _NOTHING
        return "\n".join(["start: OVERRUN?", f"OVERRUN: {overrun}", "SOME: /(?s:.+)/", *self._lines])

    def _item(self, item: Item, in_terminal: bool) -> str:
        if item.kind == "group":
            choices = (" ".join(self._item(each, in_terminal) for each in choice) for choice in item.choices)
            text = f"({' | '.join(choice or _NOTHING for choice in choices)})"
        elif item.kind == "characters":
            text = f"/{('' if in_terminal else '/ /').join(item.characters)}/" if item.characters else _NOTHING
            text = f"({text})" if item.repeat else text
        else:
            text = self._names[item.text] if item.kind == "name" else item.text
        return text + item.repeat
