"""A sequence as the caller and the allocator know it."""

import itertools
from typing import NamedTuple, Self

from qdequant.kvcache.page_lists import PageList


class SequenceHandle:
    """What `KVCache.new_sequence`, `fork` and `restore` return. It is hashable, and has no public parts."""

    __slots__ = ("_number",)
    _numbers = itertools.count()

    def __init__(self) -> None:
        self._number = next(self._numbers)

    def __repr__(self) -> str:
        return f"<sequence {self._number}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


class SequenceExtent(NamedTuple):
    """The numbers that decide which of a sequence's positions are stored, and how."""

    length: int
    recent_start: int
    floor: int
    marks_uncentered: bool = True


class SequenceState:
    __slots__ = ("drafts", "floor", "length", "marks_uncentered", "pages", "recent_start", "slot", "unverified")

    def __init__(self, slot: int, groups: int) -> None:
        self.slot = slot
        self.length = 0
        self.recent_start = 0
        self.floor = 0
        """The least length whose windows are still held."""
        self.marks_uncentered = True
        """Whether a scale's lowest bit marks a group that is not centred. Version 1 of the export has no such marks."""
        self.pages = [PageList()] * groups
        self.drafts: tuple[int, ...] = ()
        """How many drafts it had in each step whose outcome is still unknown, oldest first."""
        self.unverified = 0
        """Their sum, by which `length` may yet shrink."""

    @property
    def sure_length(self) -> int:
        """The positions that hold accepted rows, whatever the outcomes."""
        return self.length - self.unverified

    @property
    def extent(self) -> SequenceExtent:
        return SequenceExtent(self.length, self.recent_start, self.floor, self.marks_uncentered)


Growth = list[tuple[SequenceState, int]]
"""Sequences, each with the positions that it gains."""
