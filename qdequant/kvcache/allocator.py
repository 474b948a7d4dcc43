"""Which sequence owns which page and ring. Plain host code: it asks for copies, and never makes one."""

import itertools
from abc import ABC, abstractmethod
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from qdequant.arguments import integer
from qdequant.errors import CacheFullError
from qdequant.kvcache.layout import CacheLayout
from qdequant.sizes import ceil_div


class SequenceHandle:
    """What `KVCache.new_sequence` and `fork` return. It is hashable, and has no public parts."""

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


class State:
    __slots__ = ("length", "pages", "recent_start", "slot")

    def __init__(self, slot: int) -> None:
        self.slot = slot
        self.length = 0
        self.recent_start = 0
        self.pages = array("H")


class Copy(NamedTuple):
    source: int
    target: int
    pages: int = 1


Growth = list[tuple[State, int]]
"""Sequences, each with the positions that it gains."""
Snapshot = list[tuple[State, int, int, "array[int]"]]
"""Sequences, each with its length, `recent_start` and pages."""


class Allocator(ABC):
    """Sequences, their lengths and their rings. A method that refuses has changed nothing.

    `states` is the truth, and what is free follows from it. Ctrl-C can stop a change at any point, so each is made with
    `_is_torn` set, and the next call that finds it so counts again.
    """

    def __init__(self, layout: CacheLayout) -> None:
        self.layout = layout
        self.states: dict[SequenceHandle, State] = {}
        self._recount()

    def state(self, sequence: SequenceHandle) -> State:
        self._mend()
        if not isinstance(sequence, SequenceHandle):
            raise TypeError(f"expected a sequence from new_sequence or fork, found {sequence!r}")
        if sequence not in self.states:
            raise ValueError(f"expected a live sequence of this cache, found {sequence}, which is freed or foreign")
        return self.states[sequence]

    def growth(self, counts: Mapping[SequenceHandle, int]) -> Growth:
        if not isinstance(counts, Mapping):
            raise TypeError(f"counts must map sequences to numbers of rows, found {type(counts).__name__}")
        self._mend()
        find = self.states.get  # a step has many sequences, so the full checks run only on what looks wrong
        return [
            (find(sequence) or self.state(sequence), n if type(n) is int and n > 0 else integer(n, "a row count", 1))
            for sequence, n in counts.items()
        ]

    def add(self, sequence: SequenceHandle) -> None:
        self._check_free_slot()
        self._is_torn = True
        self.states[sequence] = State(self._free_slots.pop())
        self._is_torn = False

    def grow(self, growth: Growth) -> list[Copy]:
        """Grows the sequences, and returns the copies that the caller must make."""
        copies, ring_rows = self._reserve(growth), self.layout.ring_rows
        self._is_torn = True
        for state, count in growth:
            state.length = length = state.length + count
            if length - ring_rows > state.recent_start:
                state.recent_start = length - ring_rows
        self._is_torn = False
        return copies

    def snapshot(self, growth: Growth) -> Snapshot:
        return [(state, state.length, state.recent_start, state.pages[:]) for state, _ in growth]

    def restore(self, snapshot: Snapshot) -> bool:
        """Takes back all or part of a `grow`, and says whether there was any. A scheduler may be refused often."""
        if not self._is_torn and all(state.length == length for state, length, _, _ in snapshot):
            return False
        for state, length, recent_start, pages in snapshot:
            state.length, state.recent_start, state.pages = length, recent_start, pages
        self._recount()
        return True

    def fork(self, sequence: SequenceHandle, parent: State, length: int) -> list[Copy]:
        self._check_free_slot()
        self._is_torn = True
        child = State(self._free_slots.pop())
        child.length, child.recent_start = length, min(parent.recent_start, length)
        copies = self._inherit(parent, child)
        self.states[sequence] = child
        self._is_torn = False
        return copies

    def truncate(self, state: State, length: int) -> None:
        self._is_torn = True
        state.length = length
        self._release(self._trim(state))
        self._is_torn = False

    def free(self, sequence: SequenceHandle) -> None:
        """Does nothing if the sequence is not live."""
        if sequence in self.states:
            self._mend()
            self._is_torn = True
            state = self.states.pop(sequence)
            self._free_slots.append(state.slot)
            self._release(state.pages)
            self._is_torn = False

    def pages_for(self, length: int) -> int:
        return ceil_div(length, self.layout.page_size)

    @property
    def free_pages(self) -> int:
        self._mend()
        return self._count_free_pages()

    def _check_free_slot(self) -> None:
        self._mend()
        if not self._free_slots:
            raise CacheFullError(
                f"all {self.layout.max_sequences} sequences are in use: free one or raise max_sequences"
            )

    def _trim(self, state: State) -> Sequence[int]:
        """Fits the rest of `state` to its length, and returns the pages that it loses."""
        # `recent_start` never moves back over rows that the ring has overwritten.
        state.recent_start = min(state.recent_start, state.length)
        kept = self.pages_for(state.length)
        state.pages, lost = state.pages[:kept], state.pages[kept:]
        return lost

    def _mend(self) -> None:
        if self._is_torn:
            self._recount()

    def _recount(self) -> None:
        self._is_torn = True
        for state in self.states.values():
            self._trim(state)
        taken = {state.slot for state in self.states.values()}
        self._free_slots = [slot for slot in reversed(range(self.layout.max_sequences)) if slot not in taken]
        self._recount_pages()
        self._is_torn = False

    @abstractmethod
    def _count_free_pages(self) -> int: ...

    @abstractmethod
    def pages_needed(self, growth: Growth) -> int: ...

    @abstractmethod
    def check_room(self, growth: Growth) -> None: ...

    @abstractmethod
    def _reserve(self, growth: Growth) -> list[Copy]: ...

    @abstractmethod
    def _release(self, pages: Sequence[int]) -> None: ...

    @abstractmethod
    def _recount_pages(self) -> None: ...

    @abstractmethod
    def _inherit(self, parent: State, child: State) -> list[Copy]: ...


class PagedAllocator(Allocator):
    """Pages from one pool, shared by reference count and copied before a write."""

    def _count_free_pages(self) -> int:
        return len(self._free)

    def pages_needed(self, growth: Growth) -> int:
        return self._demand(growth)[0]

    def check_room(self, growth: Growth) -> None:
        self._check_free(self.pages_needed(growth))

    def _demand(self, growth: Growth) -> tuple[int, list[State], Growth]:
        """The pages needed; the sequences that must copy their last page; and those that need new ones, how many."""
        size, owners = self.layout.page_size, self._owners
        leaving: dict[int, int] = {}
        copying, extending = [], []
        for state, count in growth:
            room = -state.length % size
            if room and owners[last := state.pages[-1]] > 1:
                leaving[last] = leaving.get(last, 0) + 1
                if leaving[last] < owners[last]:  # the last owner keeps the page
                    copying.append(state)
            if count > room:
                extending.append((state, ceil_div(count - room, size)))
        return len(copying) + sum(pages for _, pages in extending), copying, extending

    def _reserve(self, growth: Growth) -> list[Copy]:
        needed, copying, extending = self._demand(growth)
        self._check_free(needed)
        self._is_torn = True
        copies = []
        for state in copying:
            shared, state.pages[-1] = state.pages[-1], self._take()
            self._release([shared])
            copies.append(Copy(shared, state.pages[-1]))
        for state, pages in extending:
            for _ in range(pages):
                state.pages.append(self._take())
        return copies

    def _recount_pages(self) -> None:
        self._owners = [0] * self.layout.stored_pages
        for state in self.states.values():
            for page in state.pages:
                self._owners[page] += 1
        self._free = [page for page in reversed(range(self.layout.stored_pages)) if not self._owners[page]]

    def _inherit(self, parent: State, child: State) -> list[Copy]:
        child.pages = parent.pages[: self.pages_for(child.length)]
        for page in child.pages:
            self._owners[page] += 1
        return []

    def _check_free(self, needed: int) -> None:
        if needed > len(self._free):
            raise CacheFullError(f"the step needs {needed} pages, and {len(self._free)} are free")

    def _take(self) -> int:
        page = self._free.pop()
        self._owners[page] = 1
        return page

    def _release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):
            self._owners[page] -= 1
            if not self._owners[page]:
                self._free.append(page)


class ContiguousAllocator(Allocator):
    """A fixed share of the pool for each sequence. Pages are only a unit of account."""

    def _count_free_pages(self) -> int:
        total = self.layout.max_sequences * self.pages_for(self.layout.max_length)
        return total - sum(self.pages_for(state.length) for state in self.states.values())

    def pages_needed(self, growth: Growth) -> int:
        return sum(self.pages_for(state.length + count) - self.pages_for(state.length) for state, count in growth)

    def check_room(self, growth: Growth) -> None:
        longest = max((state.length + count for state, count in growth), default=0)
        if longest > self.layout.max_length:
            raise CacheFullError(
                f"with paged=False a sequence holds {self.layout.max_length} positions, and the step needs {longest}"
            )

    def _reserve(self, growth: Growth) -> list[Copy]:
        self.check_room(growth)
        return []

    def _release(self, pages: Sequence[int]) -> None:
        """A sequence has no list of pages."""

    def _recount_pages(self) -> None:
        """There are no counts."""

    def _inherit(self, parent: State, child: State) -> list[Copy]:
        share = self.layout.pages_per_slot
        return [Copy(parent.slot * share, child.slot * share, ceil_div(child.length, self.layout.stored_page_size))]
