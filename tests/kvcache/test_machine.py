"""Random histories of a small cache, against the NumPy model."""

import collections
import dataclasses

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from qdequant import CacheFullError
from tests.kvcache.model import MAX_ROLLBACK, Mirror
from tests.kvcache.variants import UNPAGED, UNROTATED, USUAL
from tests.support import ON_GPU

PAGE_SIZE, PAGES, MAX_SEQUENCES = 64, 7, 4

GROUPS = [
    {**USUAL, "window": [None, 20], "num_kv_heads": [1, 2]},
    {**USUAL, "window": [30, 100]},
    {**UNPAGED, "window": [20, None]},
]

has_sequences = precondition(lambda self: self.mirror.histories)


class CacheMachine(RuleBasedStateMachine):
    @initialize(
        options=st.sampled_from([*GROUPS, USUAL, UNROTATED[1], UNPAGED]),
        recent=st.sampled_from([40, 0, 1, 64]),
        length=st.integers(0, 100),
    )
    def start(self, options, recent, length):
        sizes = {"capacity": PAGES * PAGE_SIZE, "page_size": PAGE_SIZE, "max_sequences": MAX_SEQUENCES}
        self.mirror = Mirror(2, **{"num_kv_heads": 1, **options}, **sizes, recent=recent)
        self.window = min((layer.window for layer in self.mirror.layers if layer.window), default=None)
        self.exports = []
        self.cache, self.states = self.mirror.cache, self.mirror.cache._allocator.states
        self.pages, self.nbytes = self.cache.free_pages, self.cache.nbytes
        self.mirror.new(length)

    def sequences(self):
        return st.sampled_from(list(self.mirror.histories))

    def owners(self, group=0):
        return collections.Counter(page for state in self.states.values() for page in state.pages[group].ids)

    def go_back(self, seq, data, call):
        length, floor = self.cache.length(seq), self.mirror.histories[seq].floor
        length -= data.draw(st.integers(0, min(length, MAX_ROLLBACK)) | st.integers(0, length))
        if self.window and length and max(length - self.window, 0) < floor - self.window:
            with pytest.raises(ValueError, match=r"window .* is gone"):
                call(seq, length)
        else:
            call(seq, length)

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
        free_pages = self.cache.free_pages
        self.go_back(seq, data, lambda seq, length: self.create(lambda: self.mirror.fork(seq, length)))
        assert self.cache.free_pages == free_pages or not self.cache.paged or self.window

    @has_sequences
    @rule(data=st.data())
    def export(self, data):
        seq = data.draw(self.sequences())
        self.exports.append((self.cache.export(seq), dataclasses.replace(self.mirror.histories[seq])))

    @precondition(lambda self: self.exports)
    @rule(data=st.data())
    def restore(self, data):
        exported, history = data.draw(st.sampled_from(self.exports))
        free_pages = self.cache.free_pages
        try:
            seq = self.mirror.restore(exported, history)
        except CacheFullError:
            assert self.cache.free_pages == free_pages
            assert len(self.states) == MAX_SEQUENCES or free_pages * PAGE_SIZE < len(history.rows)
        else:
            assert self.cache.export(seq) == exported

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
        assert self.cache.free_pages == free_pages - needed or self.cache._layout.groups[0].window
        for index, group in enumerate(self.cache._layout.groups):
            owners = self.owners(index)
            for seq, count in counts.items():
                pages, start = self.states[seq].pages[index], self.cache.length(seq) - count
                assert all(owners[page] == 1 for page in pages.ids[start // group.page_size - pages.first :])
                if group.window:
                    assert (pages.first + 1) * PAGE_SIZE > start - MAX_ROLLBACK - group.window
        if data.draw(st.booleans()):
            layer = data.draw(st.integers(0, 1))
            self.mirror.check_attend(self.mirror.queries(1, layer=layer), layer)

    @has_sequences
    @rule(data=st.data())
    def truncate(self, data):
        self.go_back(data.draw(self.sequences()), data, self.mirror.truncate)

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
        for pool in self.cache._allocator.pools:
            if not pool.group.share:
                assert pool.free_pages((), ()) + len(self.owners(pool.index)) == PAGES

    def teardown(self):
        for seq in list(self.mirror.histories):
            self.mirror.free(seq)
        self.cache.plan({})
        assert (self.cache.free_pages, self.cache.nbytes) == (self.pages, self.nbytes)


TestCacheMachine = CacheMachine.TestCase
TestCacheMachine.settings = settings(max_examples=80 if ON_GPU else 10, stateful_step_count=40 if ON_GPU else 20)
