"""A sequence's pages in one group, and their compact form in a step's tables.

The directory of a sequence has a word for each chunk of 32 pages, so a kernel finds any page in two look-ups at most:

    odd word     a run of consecutive ids    page `index` has the id `index + (word >> 1)`
    even word    any other ids               page `index` has its id at byte `word + 4 * index` of the tables

Sequences that share a chunk share its list of ids.
"""

from array import array
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

CHUNK_PAGES = 32
WORD_BYTES = 4


@dataclass(frozen=True)
class PageList:
    first: int = 0
    """The index of the first page that is still held."""
    ids: tuple[int, ...] = ()

    @property
    def end(self) -> int:
        return self.first + len(self.ids)

    def between(self, first: int, end: int) -> tuple["PageList", tuple[int, ...]]:
        """The pages with indices from `first` to `end`, and the ids of the others."""
        start, stop = max(first - self.first, 0), max(end - self.first, 0)
        if not start and stop >= len(self.ids) and first == self.first:
            return self, ()
        return PageList(first, self.ids[start:stop]), self.ids[:start] + self.ids[stop:]

    @cached_property
    def directory(self) -> tuple[bytes, list[tuple[int, bytes]]]:
        """The directory's words as if every list began at byte 0; and for each list, its word's index and its ids."""
        words, lists = array("i"), []
        for chunk_start in range(self.first - self.first % CHUNK_PAGES, self.end, CHUNK_PAGES):
            index = max(chunk_start, self.first)
            ids = self.ids[index - self.first : chunk_start + CHUNK_PAGES - self.first]
            if ids == tuple(range(ids[0], ids[0] + len(ids))):
                words.append(2 * (ids[0] - index) + 1)
            else:
                lists.append((len(words), array("I", ids).tobytes()))
                words.append(-WORD_BYTES * index)
        return words.tobytes(), lists


class Directories(NamedTuple):
    """The pages of a step's sequences, laid out from byte `start` of the tables on."""

    start: int
    sequences: list[PageList]
    data: bytes
    places: list[int]
    """Where each directory would start if it had the sequence's earlier chunks too."""

    @classmethod
    def of(cls, start: int, sequences: list[PageList]) -> "Directories":
        words, places = array("i"), []
        list_places: dict[bytes, int] = {}
        for pages in sequences:
            first_word, (directory, lists) = len(words), pages.directory
            places.append(start + WORD_BYTES * (first_word - pages.first // CHUNK_PAGES))
            words.frombytes(directory)
            for chunk, ids in lists:
                if ids not in list_places:
                    list_places[ids] = start + WORD_BYTES * len(words)
                    words.frombytes(ids)
                words[first_word + chunk] += list_places[ids]
        return cls(start, sequences, words.tobytes(), places)
