"""Which of one group's pages are taken. Plain host code: it asks for copies, and never makes one."""

import collections
import heapq
import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from qdequant.errors import CacheFullError
from qdequant.kvcache.layout import CacheLayout
from qdequant.kvcache.page_lists import PageList
from qdequant.kvcache.sequences import Growth, SequenceState
from qdequant.sizes import ceil_div


class PageCopy(NamedTuple):
    group: int
    source: int
    target: int
    pages: int = 1


class Pool(ABC):
    def __init__(self, layout: CacheLayout, index: int) -> None:
        self.layout, self.index, self.group = layout, index, layout.groups[index]

    def indices(self, floor: int, length: int) -> tuple[int, int]:
        """The range of page indices, as (first, end), that a sequence of this floor and length holds."""
        return self.group.window_start(floor) // self.group.page_size, ceil_div(length, self.group.page_size)

    def trim(self, state: SequenceState) -> Sequence[int]:
        """Fits the sequence's pages to its floor and length, and returns those that it loses."""
        state.pages[self.index], lost = state.pages[self.index].between(*self.indices(state.floor, state.length))
        return lost

    @abstractmethod
    def free_pages(self, states: Iterable[SequenceState], leaving: Iterable[int]) -> int:
        """How many pages are free once each page in `leaving` has lost an owner."""

    @abstractmethod
    def pages_needed(self, growth: Growth) -> int: ...

    @abstractmethod
    def check_room(self, growth: Growth, leaving: Iterable[int]) -> None: ...

    @abstractmethod
    def grow(self, growth: Growth) -> list[PageCopy]:
        """Gives the sequences pages of their own for their next positions. Their lengths stay."""

    @abstractmethod
    def fill(self, state: SequenceState) -> None:
        """Gives a sequence with no pages all that its floor and length need."""

    @abstractmethod
    def inherit(self, parent: SequenceState, child: SequenceState) -> list[PageCopy]: ...

    @abstractmethod
    def release(self, pages: Sequence[int]) -> None: ...

    @abstractmethod
    def recount(self, states: Iterable[SequenceState]) -> None: ...

    def overflow_pages(self) -> int:
        """How many pages must exist past `pool_pages`."""
        return 0

    def copies_from_overflow(self) -> list[PageCopy]:
        return []


class SharedPool(Pool):
    """Pages that are shared by reference count, and copied before a write. The lowest free id is taken first."""

    def free_pages(self, states: Iterable[SequenceState], leaving: Iterable[int]) -> int:
        settings, taken = self.layout.settings, len(self._owners) - len(self._free)
        if self.group.window is not None:
            taken -= sum(owners == self._owners[page] for page, owners in collections.Counter(leaving).items())
        return settings.capacity // settings.page_size - taken

    def pages_needed(self, growth: Growth) -> int:
        copying, extending = self._demand(growth)
        return len(copying) + sum(pages for _, pages in extending)

    def check_room(self, growth: Growth, leaving: Iterable[int]) -> None:
        free, rows = self.free_pages((), leaving), sum([count for _, count in growth])
        at_most = 2 * len(growth) + rows // self.group.page_size  # spares most steps the exact count
        if at_most > free and (needed := self.pages_needed(growth)) > free:
            raise CacheFullError(f"the step needs {needed} pages, and {free} are free")

    def grow(self, growth: Growth) -> list[PageCopy]:
        (copying, extending), copies = self._demand(growth), []
        for state in copying:
            pages = state.pages[self.index]
            at = state.sure_length // self.group.page_size - pages.first
            copies.append(copy := PageCopy(self.index, pages.ids[at], self._take()))
            state.pages[self.index] = PageList(pages.first, (*pages.ids[:at], copy.target, *pages.ids[at + 1 :]))
            self.release([copy.source])
        for state, count in extending:
            pages = state.pages[self.index]
            state.pages[self.index] = PageList(pages.first, (*pages.ids, *[self._take() for _ in range(count)]))
        return copies

    def fill(self, state: SequenceState) -> None:
        first, end = self.indices(state.floor, state.length)
        state.pages[self.index] = PageList(first, tuple([self._take() for _ in range(first, end)]))

    def inherit(self, parent: SequenceState, child: SequenceState) -> list[PageCopy]:
        child.pages[self.index] = parent.pages[self.index]
        self.trim(child)
        for page in child.pages[self.index].ids:
            self._owners[page] += 1
        return []

    def release(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._owners[page] -= 1
            if not self._owners[page]:
                heapq.heappush(self._free, page)

    def recount(self, states: Iterable[SequenceState]) -> None:
        owners = collections.Counter(page for state in states for page in state.pages[self.index].ids)
        self._owners = [owners[page] for page in range(max(owners, default=-1) + 1)]
        self._free = [page for page, count in enumerate(self._owners) if not count]

    def overflow_pages(self) -> int:
        return max(self._in_overflow(), default=self.group.pool_pages - 1) + 1 - self.group.pool_pages

    def copies_from_overflow(self) -> list[PageCopy]:
        """Copies to free pages of the pool. What survives a long step would otherwise keep overflow pages allocated."""
        if not (sources := self._in_overflow()[::-1]):
            return []
        targets = [page for page in heapq.nsmallest(len(sources), self._free) if page < self.group.pool_pages]
        return [PageCopy(self.index, source, target) for source, target in zip(sources, targets, strict=False)]

    def _in_overflow(self) -> list[int]:
        first = self.group.pool_pages
        return list(itertools.compress(itertools.count(first), self._owners[first:]))

    def _demand(self, growth: Growth) -> tuple[Collection[SequenceState], Growth]:
        """The sequences that must copy a page; and those that need new ones, with how many.

        A step may write from the sure length on. No fork is longer than that, so no later page is shared.
        """
        size, owners, index = self.group.page_size, self._owners, self.index
        leaving: dict[int, int] = {}
        copying, extending = [], []
        for state, count in growth:
            room = -state.length % size
            behind = room + state.unverified  # from the sure length to the end of the last page
            if behind % size and owners[page := state.pages[index].ids[-1 if behind < size else -2]] > 1:
                leaving[page] = leaving.get(page, 0) + 1
                if leaving[page] < owners[page]:  # the last owner keeps the page
                    copying.append(state)
            if count > room:
                extending.append((state, ceil_div(count - room, size)))
        return copying, extending

    def _take(self) -> int:
        if self._free:
            self._owners[page := heapq.heappop(self._free)] = 1
            return page
        self._owners.append(1)
        return len(self._owners) - 1


class FixedShares(Pool):
    """The same consecutive pages for each slot. Pages of `page_size` are only a unit of account."""

    def free_pages(self, states: Iterable[SequenceState], leaving: Iterable[int]) -> int:
        total = self.layout.settings.max_sequences * self._counted(self.layout.max_length)
        return total - sum(self._counted(state.length) for state in states)

    def pages_needed(self, growth: Growth) -> int:
        return sum(self._counted(state.length + count) - self._counted(state.length) for state, count in growth)

    def check_room(self, growth: Growth, leaving: Iterable[int]) -> None:
        longest = max((state.length + count for state, count in growth), default=0)
        if longest > self.layout.max_length:
            raise CacheFullError(
                f"with paged=False a sequence holds {self.layout.max_length} positions, and the step needs {longest}"
            )

    def grow(self, growth: Growth) -> list[PageCopy]:
        for state, count in growth:
            if count > -state.length % self.group.page_size:
                self._cover(state, state.length + count)
        return []

    def fill(self, state: SequenceState) -> None:
        self._cover(state, state.length)

    def inherit(self, parent: SequenceState, child: SequenceState) -> list[PageCopy]:
        self.fill(child)
        share = self.group.share
        return [PageCopy(self.index, parent.slot * share, child.slot * share, len(child.pages[self.index].ids))]

    def release(self, pages: Sequence[int]) -> None:
        """Does nothing: pages stay with their slot."""

    def recount(self, states: Iterable[SequenceState]) -> None:
        """Does nothing: these pages have no reference counts."""

    def _counted(self, length: int) -> int:
        return ceil_div(length, self.layout.settings.page_size)

    def _cover(self, state: SequenceState, length: int) -> None:
        first = state.slot * self.group.share
        state.pages[self.index] = PageList(0, tuple(range(first, first + ceil_div(length, self.group.page_size))))
