"""Writes the C++ that finds the best entry of a code book.

An entry's cost is a sum with one term for each position, which depends only on the level there. So entries that end
alike can share work. The book becomes the smallest graph whose paths spell its entries, and the best entry is the
shortest path: one addition and one minimum an edge, where trying each entry would take a sum of four or eight terms.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

_Endings = tuple[tuple[int, ...], ...]
"""A node of the graph: the rest of all the entries that pass through it, sorted."""


class Trellis:
    def __init__(self, book: npt.NDArray[np.uint8]) -> None:
        self.levels, digits = np.unique(book, return_inverse=True)
        self._book, self._digits = book, digits.reshape(book.shape)
        self._numbers = len(self.levels) ** book.shape[1]
        """How many numbers the digits of an entry could spell."""

    def declarations(self) -> Iterator[str]:
        entry_of_digits = np.zeros(self._numbers, int)
        entry_of_digits[self._digits @ len(self.levels) ** np.arange(self._book.shape[1])] = range(len(self._book))
        yield f"constexpr int RUN_VALUES = {self._book.shape[1]}, LEVELS = {len(self.levels)};"
        yield f"constexpr int DIGIT_BITS = {(self._numbers - 1).bit_length()};"
        yield _array("unsigned short", "ENTRY_OF_DIGITS", entry_of_digits.tolist())
        yield _array("unsigned int", "CODE_BOOK", self._book.reshape(-1).view("<u4").tolist())
        yield self._cheapest_entry()

    def _cheapest_entry(self) -> str:
        width, statements = self._book.shape[1], []
        names: dict[_Endings, str] = {}

        def cheapest(endings: _Endings) -> str:
            if endings not in names:
                position, paths = width - len(endings[0]), []
                for digit, alike in itertools.groupby(endings, key=lambda ending: ending[0]):
                    key, rests = f"keys[{position}][{digit}]", tuple(ending[1:] for ending in alike)
                    paths.append(f"{key} + {cheapest(rests)}" if rests[0] else key)
                name = names[endings] = f"node{len(names)}"
                statements.append(f"unsigned int {name} = {paths[0]};")
                statements.extend(f"{name} = min({name}, {path});" for path in paths[1:])
            return names[endings]

        root = cheapest(tuple(sorted(tuple(map(int, entry)) for entry in self._digits)))
        head = f"__forceinline__ unsigned int cheapest_entry(const unsigned int (&keys)[{width}][{len(self.levels)}])"
        return "\n".join([f"{head} {{", *statements, f"return {root};", "}"])


def _array(kind: str, name: str, numbers: list[int]) -> str:
    return f"__device__ const {kind} {name}[] = {{{str(numbers)[1:-1]}}};"
