"""Random histories of a small cache, against the NumPy model."""

import collections

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from qdequant import CacheFullError
from tests.kvcache.model import Mirror
from tests.kvcache.variants import UNPAGED, UNROTATED, USUAL
from tests.support import ON_GPU

PAGE_SIZE, PAGES, MAX_SEQUENCES = 64, 7, 4

has_sequences = precondition(lambda self: self.mirror.histories)


class CacheMachine(RuleBasedStateMachine):
    @initialize(
        options=st.sampled_from([USUAL, UNROTATED[1], UNPAGED]),
        recent=st.sampled_from([40, 0, 1, 64]),
        length=st.integers(0, 100),
    )
    def start(self, options, recent, length):
        sizes = {"capacity": PAGES * PAGE_SIZE, "page_size": PAGE_SIZE, "max_sequences": MAX_SEQUENCES}
        self.mirror = Mirror(2, 1, **options, **sizes, recent=recent)
        self.cache, self.states = self.mirror.cache, self.mirror.cache._allocator.states
        self.pages = self.cache.free_pages
        self.mirror.new(length)

    def sequences(self):
        return st.sampled_from(list(self.mirror.histories))

    def owners(self):
        return collections.Counter(page for state in self.states.values() for page in state.pages)

    def create(self, call):
        if len(self.mirror.histories) < MAX_SEQUENCES:
            call()
        else:
            with pytest.raises(CacheFullError):
                call()

    @rule()
    def new(self):
        self.create(self.mirror.new)

    @has_sequences
    @rule(data=st.data())
    def fork(self, data):
        seq = data.draw(self.sequences())
        length = data.draw(st.none() | st.integers(0, self.cache.length(seq)))
        free_pages = self.cache.free_pages
        self.create(lambda: self.mirror.fork(seq, length))
        assert self.cache.free_pages == free_pages or not self.cache.paged

    @has_sequences
    @rule(data=st.data())
    def step(self, data):
        counts = data.draw(st.dictionaries(self.sequences(), st.integers(1, 3) | st.integers(50, 200), min_size=1))
        needed, free_pages = self.cache.pages_needed(counts), self.cache.free_pages
        longest = max(self.cache.length(seq) + count for seq, count in counts.items())
        if needed > free_pages or (not self.cache.paged and longest > self.cache.capacity // MAX_SEQUENCES):
            with pytest.raises(CacheFullError):
                self.cache.plan(counts)
            assert self.cache.free_pages == free_pages
            return
        self.mirror.step(counts)
        assert self.cache.free_pages == free_pages - needed
        owners = self.owners()
        for seq, count in counts.items():
            written = self.states[seq].pages[(self.cache.length(seq) - count) // PAGE_SIZE :]
            assert all(owners[page] == 1 for page in written)

    @has_sequences
    @rule(data=st.data())
    def truncate(self, data):
        seq = data.draw(self.sequences())
        self.mirror.truncate(seq, self.cache.length(seq) - data.draw(st.integers(0, self.cache.length(seq))))

    @has_sequences
    @rule(data=st.data())
    def free(self, data):
        self.mirror.free(data.draw(self.sequences()))

    @invariant()
    def every_read_is_exact(self):
        for seq in self.mirror.histories:
            self.mirror.check_read(seq)

    @invariant()
    def no_page_is_lost(self):
        if self.cache.paged:
            assert self.cache.free_pages + len(self.owners()) == PAGES
        elif not self.mirror.histories:
            assert self.cache.free_pages == self.pages


TestCacheMachine = CacheMachine.TestCase
TestCacheMachine.settings = settings(max_examples=60 if ON_GPU else 10, stateful_step_count=40 if ON_GPU else 20)
