"""Reads a text that is still arriving.

A method that may need more of the text is a generator, which yields until there is enough. So a parser is written as
if it had the whole text, with `yield from`, and its result cannot depend on how the text was cut.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

_Result = TypeVar("_Result")
Scan = Generator[None, None, _Result]

UP_TO_A_MARKER = re.compile(r"[^<\[]*")
_SPACE = re.compile(r"\s*")
_STRING_CHARACTERS = re.compile(r'[^"\\\x00-\x1f]*')
_BETWEEN_JSON_DELIMITERS = re.compile(r"[\s\w.,:+-]*")


class Scanner:
    def __init__(self) -> None:
        self._unread, self._has_ended = "", False
        self._taken: list[str] = []
        """What has been read since the last `commit`."""

    def add(self, text: str, is_last: bool) -> None:
        self._unread, self._has_ended = self._unread + text, is_last

    def commit(self) -> str:
        """What has been read since the last commit."""
        taken, self._taken = "".join(self._taken), []
        return taken

    def rewind(self) -> int:
        """Goes back to the last commit, and returns by how many characters."""
        self._unread = (taken := self.commit()) + self._unread
        return len(taken)

    def advance(self, count: int) -> str:
        """Reads so many of the characters that have arrived."""
        text, self._unread = self._unread[:count], self._unread[count:]
        self._taken.append(text)
        return text

    def peek(self) -> Scan[str]:
        """The next character, or "" at the end."""
        while not self._unread and not self._has_ended:
            yield
        return self._unread[:1]

    def is_at(self, literal: str) -> Scan[bool]:
        while len(self._unread) < len(literal) and literal.startswith(self._unread) and not self._has_ended:
            yield
        return self._unread.startswith(literal)

    def take(self, literal: str) -> Scan[bool]:
        """Reads the literal, if it comes next."""
        if is_next := (yield from self.is_at(literal)):
            self.advance(len(literal))
        return is_next

    def take_run(self, characters: re.Pattern[str]) -> Scan[str]:
        """Reads all that a pattern of the form [...]* matches."""
        pieces = [self._take_match(characters)]
        while not self._unread and not self._has_ended:
            yield
            pieces.append(self._take_match(characters))
        return "".join(pieces)

    def take_space(self) -> Scan[str]:
        return self.take_run(_SPACE)

    def pass_run(self, characters: re.Pattern[str], receive: Callable[[str], None]) -> Scan[None]:
        """As `take_run`, but commits the text and hands it on as it comes."""
        while True:
            self._take_match(characters)
            receive(self.commit())
            if self._unread or self._has_ended:
                return
            yield

    def take_json(self) -> Scan[str | None]:
        """Reads from an opening bracket to the one that closes it. None if it meets what JSON cannot have there."""
        first, depth = len(self._taken), 0
        while (character := (yield from self.peek())) and character in ('{}[]"' if depth else "{["):
            self.advance(1)
            if character != '"':
                depth += 1 if character in "{[" else -1
            elif not (yield from self._take_rest_of_string()):
                break
            if not depth:
                return "".join(self._taken[first:])
            yield from self.take_run(_BETWEEN_JSON_DELIMITERS)
        return None

    def take_json_string(self) -> Scan[str | None]:
        """Reads from a quote to the one that closes it. None if there is no such string."""
        first = len(self._taken)
        is_whole = (yield from self.take('"')) and (yield from self._take_rest_of_string())
        return "".join(self._taken[first:]) if is_whole else None

    def _take_rest_of_string(self) -> Scan[bool]:
        yield from self.take_run(_STRING_CHARACTERS)
        while (yield from self.take("\\")):
            self.advance(len((yield from self.peek())))
            yield from self.take_run(_STRING_CHARACTERS)
        return (yield from self.take('"'))

    def _take_match(self, characters: re.Pattern[str]) -> str:
        found = characters.match(self._unread)
        return self.advance(found.end() if found else 0)
