"""The live sequences: their lengths, slots and windows, over one pool of pages for each group."""

from collections.abc import Iterator, Mapping

from qdequant.arguments import integer
from qdequant.errors import CacheFullError
from qdequant.kvcache.layout import LONGEST_FETCH, MAX_ROLLBACK, CacheLayout
from qdequant.kvcache.page_lists import PageList
from qdequant.kvcache.pools import FixedShares, PageCopy, SharedPool
from qdequant.kvcache.sequences import Growth, SequenceExtent, SequenceHandle, SequenceState
from qdequant.kvcache.settings import MAX_LENGTH
from qdequant.kvcache.variant import SINK_TOKENS

_EMPTY = SequenceExtent(0, 0, 0)

Undo = list[tuple[SequenceState, int, int, list[PageList], tuple[int, ...]]]
"""What `undo` restores: sequences, each with its length, `recent_start`, pages and drafts."""


class Allocator:
    """Hands out slots and pages. A method that refuses has changed nothing. Only the widest window's pool can run out.

    `states` is the truth, and what is free follows from it. Ctrl-C can stop a change at any point, so each is made with
    `_is_torn` set, and the next call that finds it so counts again.
    """

    def __init__(self, layout: CacheLayout) -> None:
        self.layout = layout
        self.states: dict[SequenceHandle, SequenceState] = {}
        self.pools = [(FixedShares if group.share else SharedPool)(layout, i) for i, group in enumerate(layout.groups)]
        self._lagging: set[SequenceState] = set()
        """The sequences that may hold more than their windows and `MAX_ROLLBACK` positions."""
        self._recount()

    def state(self, sequence: SequenceHandle) -> SequenceState:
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

    @property
    def free_pages(self) -> int:
        """The first pool's free pages, with those that the next step will find behind the windows."""
        self._mend()
        return self.pools[0].free_pages(self.states.values(), self._passed_pages())

    def pages_needed(self, growth: Growth) -> int:
        return self.pools[0].pages_needed(growth)

    def check_room(self, growth: Growth) -> None:
        self.pools[0].check_room(growth, self._passed_pages())
        if self.layout.groups[0].window:  # so that pages set no limit
            integer(max((state.length + count for state, count in growth), default=0), "a length", 0, MAX_LENGTH)

    def check_room_to_add(self, length: int, floor: int) -> None:
        self._check_free_slot()
        if length > self.layout.max_length:
            raise CacheFullError(f"a sequence holds {self.layout.max_length} positions here, and this one has {length}")
        first, end = self.pools[0].indices(floor, length)
        if not self.pools[0].group.share and end - first > self.free_pages:
            raise CacheFullError(f"the sequence needs {end - first} pages, and {self.free_pages} are free")

    def earlier_length(self, state: SequenceState, length: object) -> int:
        """Returns `length`, after checking that the sequence can be rolled back to it."""
        length, window = integer(length, "length", 0, state.sure_length), self.layout.narrowest_window
        has_lost_positions = window is not None and state.floor > window
        if has_lost_positions and 0 < length < state.floor:
            raise ValueError(
                f"length must be 0 or from {state.floor} to {state.sure_length}, found {length}, "
                f"whose window of {window} positions is gone"
            )
        return length

    def add(self, sequence: SequenceHandle, extent: SequenceExtent = _EMPTY) -> SequenceState:
        """Adds a sequence whose pages the caller will fill. Unless it is empty, `check_room_to_add` comes first."""
        self._check_free_slot()
        self._is_torn = True
        state = SequenceState(self._free_slots.pop(), len(self.pools))
        state.length, state.recent_start, state.floor, state.marks_uncentered = extent
        self._fit_to_length(state)
        for pool in self.pools:
            pool.fill(state)
        self._adopt(sequence, state)
        self._is_torn = False
        return state

    def fork(self, sequence: SequenceHandle, parent: SequenceState, length: int) -> list[PageCopy]:
        self._check_free_slot()
        self._is_torn = True
        child = SequenceState(self._free_slots.pop(), len(self.pools))
        child.length, child.recent_start, child.floor, child.marks_uncentered = parent.extent._replace(length=length)
        self._fit_to_length(child)
        copies = [copy for pool in self.pools for copy in pool.inherit(parent, child)]
        self._adopt(sequence, child)
        self._is_torn = False
        return copies

    def slide_windows(self) -> None:
        """Lets go of the pages that no window needs any more. The step before must have ended."""
        self._is_torn = True
        for state in self._lagging:
            state.floor = max(state.floor, state.length - state.unverified - MAX_ROLLBACK)
            self._trim(state)
        self._lagging = set()
        self._is_torn = False

    def copies_from_overflow(self) -> list[PageCopy]:
        """The copies that would bring overflow pages back into their pools."""
        if not self.layout.narrowest_window:
            return []
        return [copy for pool in self.pools for copy in pool.copies_from_overflow()]

    def remap(self, copies: list[PageCopy]) -> None:
        """Points the owners of each copied page to its copy, once the caller has made the copies."""
        self._is_torn = True
        for index in {copy.group for copy in copies}:
            targets = {source: target for group, source, target, _ in copies if group == index}
            for state in self.states.values():
                if not targets.keys().isdisjoint((pages := state.pages[index]).ids):
                    state.pages[index] = PageList(pages.first, tuple(targets.get(page, page) for page in pages.ids))
            self.pools[index].recount(self.states.values())
        self._is_torn = False

    def grow(self, growth: Growth, has_drafts: bool) -> list[PageCopy]:
        """Lengthens the sequences, after `check_room` and `slide_windows`. Returns the copies to make.

        With `has_drafts`, all of a sequence's new rows but the first are unverified.
        """
        self._is_torn = True
        copies, ring_rows = [copy for pool in self.pools for copy in pool.grow(growth)], self.layout.ring_rows
        if has_drafts:
            for state, count in growth:
                state.drafts += (count - 1,)
                state.unverified += count - 1
        for state, count in growth:
            state.length = length = state.length + count
            if (recent_start := length - state.unverified - ring_rows) > state.recent_start:
                state.recent_start = recent_start
        if self.layout.narrowest_window:
            self._lagging.update(state for state, _ in growth)
        self._is_torn = False
        return copies

    def verify(self, state: SequenceState, num_rejected: int) -> None:
        """Settles the sequence's oldest unverified step."""
        self._is_torn = True
        room = -state.length % LONGEST_FETCH
        state.length -= num_rejected
        state.unverified, state.drafts = state.unverified - state.drafts[0], state.drafts[1:]
        state.recent_start = max(state.recent_start, state.sure_length - self.layout.ring_rows)
        if room + num_rejected >= LONGEST_FETCH:  # or else no page of any size has become empty
            self._trim(state)
        if self.layout.narrowest_window:
            self._lagging.add(state)
        self._is_torn = False

    def undo_of(self, growth: Growth) -> Undo:
        return [(state, state.length, state.recent_start, state.pages[:], state.drafts) for state, _ in growth]

    def undo(self, before: Undo) -> None:
        """Takes back all or part of a `grow`."""
        self._is_torn = True
        for state, length, recent_start, pages, drafts in before:
            state.length, state.recent_start, state.pages = length, recent_start, pages
            state.drafts, state.unverified = drafts, sum(drafts)
        self._recount()

    def truncate(self, state: SequenceState, length: int) -> None:
        self._is_torn = True
        state.length, state.drafts, state.unverified = length, (), 0
        self._trim(state)
        self._is_torn = False

    def free(self, sequence: SequenceHandle) -> None:
        """Releases the sequence's slot and pages, if it is live."""
        if sequence in self.states:
            self._mend()
            self._is_torn = True
            state = self.states.pop(sequence)
            self._free_slots.append(state.slot)
            self._lagging.discard(state)
            for pool, pages in zip(self.pools, state.pages, strict=True):
                pool.release(pages.ids)
            self._is_torn = False

    def _adopt(self, sequence: SequenceHandle, state: SequenceState) -> None:
        self.states[sequence] = state
        if self.layout.narrowest_window:
            self._lagging.add(state)

    def _passed_pages(self) -> Iterator[int]:
        """The pages that `slide_windows` would release in the first pool."""
        if (pool := self.pools[0]).group.window is not None:
            for state in self._lagging:
                yield from state.pages[0].between(*pool.indices(state.sure_length - MAX_ROLLBACK, state.length))[1]

    def _check_free_slot(self) -> None:
        self._mend()
        if not self._free_slots:
            raise CacheFullError(
                f"all {self.layout.settings.max_sequences} sequences are in use: free one or raise max_sequences"
            )

    def _trim(self, state: SequenceState) -> None:
        self._fit_to_length(state)
        for pool in self.pools:
            pool.release(pool.trim(state))

    def _fit_to_length(self, state: SequenceState) -> None:
        # `recent_start` never moves back over rows that the ring has overwritten.
        state.recent_start, state.floor = min(state.recent_start, state.length), min(state.floor, state.length)
        if state.length <= SINK_TOKENS:  # so no centred side has a scale of version 1
            state.marks_uncentered = True

    def _mend(self) -> None:
        if self._is_torn:
            self._recount()

    def _recount(self) -> None:
        self._is_torn = True
        states = self.states.values()
        for state in states:
            self._fit_to_length(state)
            for pool in self.pools:
                pool.trim(state)
        for pool in self.pools:
            pool.recount(states)
        taken = {state.slot for state in states}
        self._free_slots = [slot for slot in reversed(range(self.layout.settings.max_sequences)) if slot not in taken]
        self._lagging = set(states if self.layout.narrowest_window else ())
        self._is_torn = False
