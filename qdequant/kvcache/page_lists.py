"""A sequence's pages in one group, and their compact form in a step's tables.

The directory of a sequence has a word for each chunk of 32 pages, so a kernel finds any page in two look-ups at most:

    odd word     a run of consecutive ids    page `index` has the id `index + (word >> 1)`
    even word    any other ids               page `index` has its id at byte `word + 4 * index` of the tables

Sequences that share a chunk share its list of ids.
"""

from array import array
from dataclasses import dataclass
from functools import cached_property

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
        """The pages with those indices, and the ids of the others."""
        start, stop = max(first - self.first, 0), max(end - self.first, 0)
        if not start and stop >= len(self.ids) and first == self.first:
            return self, ()
        return PageList(first, self.ids[start:stop]), self.ids[:start] + self.ids[stop:]

    @cached_property
    def chunks(self) -> list[tuple[int, bytes]]:
        """For each, its word but for the place of its list; and the list, which is empty for a run."""
        chunks = []
        for chunk_start in range(self.first - self.first % CHUNK_PAGES, self.end, CHUNK_PAGES):
            index = max(chunk_start, self.first)
            ids = self.ids[index - self.first : chunk_start + CHUNK_PAGES - self.first]
            if ids == tuple(range(ids[0], ids[0] + len(ids))):
                chunks.append((2 * (ids[0] - index) + 1, b""))
            else:
                chunks.append((-WORD_BYTES * index, array("I", ids).tobytes()))
        return chunks


class Directories:
    """Lays out the pages of a step's sequences, from byte `start` of the tables on."""

    def __init__(self, start: int) -> None:
        self._start = start
        self._words = array("i")
        self._lists: dict[bytes, int] = {}

    def add(self, pages: PageList) -> int:
        """Where the directory would start if it had the sequence's earlier chunks too."""
        words, directory = self._words, []
        for word, ids in pages.chunks:
            if ids and ids not in self._lists:
                self._lists[ids] = self._start + WORD_BYTES * len(words)
                words.frombytes(ids)
            directory.append(word + self._lists[ids] if ids else word)
        start = self._start + WORD_BYTES * (len(words) - pages.first // CHUNK_PAGES)
        words.extend(directory)
        return start

    def __bytes__(self) -> bytes:
        return self._words.tobytes()
