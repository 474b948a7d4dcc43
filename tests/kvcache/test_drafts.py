"""Steps with drafts. Whatever is rejected, a sequence goes on as one that decodes its accepted rows one at a time."""

import collections
import itertools

import numpy as np
import pytest

from qdequant.kvcache import modules, sources
from qdequant.kvcache.model_cache import MAX_DRAFTS, Rejected, padded_step
from qdequant.kvcache.plans import plan_append
from qdequant.kvcache.rope import Projections, RopeWeights
from qdequant.kvcache.storage import Storage
from qdequant.kvcache.tables import RECORDS
from tests.kvcache.codes import stored
from tests.kvcache.drafting import PAGE_SIZE, Drafting, model_cache
from tests.kvcache.model import MAX_ROLLBACK, TOLERANCE, attention
from tests.models.poison import poisoned_scratch
from tests.support import ON_GPU, relative_error, to_device, to_host

HEADER, SECTION, _, ENTRY, _ = RECORDS


writes_the_cache_itself = pytest.mark.skipif(ON_GPU, reason="NumPy reaches only the emulator's memory")


class Tokens(Drafting):
    """A row is a number, which NumPy puts in the pages and the ring where the tables say. That allows long runs."""

    def __init__(self, cache, seed):
        super().__init__(cache, seed)
        self.new_row = itertools.count().__next__

    def run(self, step, rows, accepted):
        tables = self.cache._modules._bank
        for group, layers in enumerate(self.cache._layout.groups):
            section = np.frombuffer(tables, SECTION.dtype, 1, HEADER.size + group * SECTION.size)[0]
            entries = np.frombuffer(tables, ENTRY.dtype, len(rows), section["entries_at"])
            for (seq, new), entry in zip(rows.items(), entries, strict=True):
                expected, start = np.int32(self.truths[seq].rows + new), len(self.truths[seq].rows)
                assert entry["length"] == len(expected)
                assert entry["recent_start"] == self.recent_start(seq, start + 1 if step.drafts else len(expected))
                self.check_pages(seq, group, expected, start, layers.window_start(start + 1))
                if self.recent:
                    self.check_ring(entry, expected, start)

    def check_pages(self, seq, group, expected, start, begin):
        pages = self.cache._allocator.state(seq).pages[group]
        for index in range(begin // PAGE_SIZE, -(-len(expected) // PAGE_SIZE)):
            assert index >= pages.first
            own, first_new = expected[index * PAGE_SIZE :][:PAGE_SIZE], max(start - index * PAGE_SIZE, 0)
            page = self.cache._storage.pages(group, pages.ids[index - pages.first])[0].view(np.int32)[: len(own)]
            page[first_new:] = own[first_new:]
            assert (page == own).all()

    def check_ring(self, entry, expected, start):
        ring = self.cache._storage.slots[entry["slot"]].view(np.int32)[: 16 * self.cache._layout.ring_tiles]
        recent = np.arange(entry["recent_start"], len(expected))
        new = recent[recent >= start]
        ring[new % len(ring)] = expected[new]
        assert (ring[recent % len(ring)] == expected[recent]).all()


@writes_the_cache_itself
@pytest.mark.parametrize(
    "options",
    [
        {"k_bits": 4, "recent": 32},
        {"window": (None, 20)},
        {"window": (70, 3), "k_bits": 4, "recent": 25},
        {"paged": False},
    ],
    ids=str,
)
def test_pages_and_rings_hold_the_accepted_rows(options):
    tokens = Tokens(model_cache(**options), seed=0)
    tokens.wander(steps=150, longest_prefill=60)
    tokens.finish()


@writes_the_cache_itself
def test_a_shared_page_is_copied_though_the_drafts_have_left_it():
    tokens = Tokens(cache := model_cache(), seed=0)
    tokens.step({(parent := tokens.new()): PAGE_SIZE - 3})
    tokens.step({parent: 8}, 7, {parent: 7})
    child = tokens.fork(parent, PAGE_SIZE - 2)
    assert cache.pages_needed({parent: 1}) == 1
    tokens.step({parent: 1})
    assert not set(cache.page_ids(parent)) & set(cache.page_ids(child))
    tokens.step({child: 2})
    tokens.step({parent: 1})
    tokens.finish()


@writes_the_cache_itself
def test_a_window_has_room_for_two_steps_and_a_rollback_from_the_true_end():
    window = 3 * PAGE_SIZE - MAX_ROLLBACK - 8
    tokens = Tokens(cache := model_cache((None, window)), seed=0)
    tokens.step({(seq := tokens.new()): 5 * PAGE_SIZE - 12})
    for _ in range(14):
        tokens.step({seq: 8}, 7, {seq: 7})
        assert len(cache._allocator.state(seq).pages[1].ids) <= cache._layout.groups[1].window_pages
        tokens.step({(child := tokens.fork(seq, len(tokens.truths[seq].rows) - MAX_ROLLBACK)): 1})
        tokens.free(child)


@writes_the_cache_itself
def test_a_fork_at_the_sure_length_has_a_whole_ring_after_two_accepted_steps():
    tokens = Tokens(model_cache(k_bits=4, recent=20), seed=0)
    tokens.step({(seq := tokens.new()): 50})
    tokens.step({seq: 8}, 7)
    tokens.step({seq: 8}, 7)
    tokens.step({tokens.fork(seq, 52): 1})


class Attending(Drafting):
    """Runs the kernels. Each accepted row must get what NumPy gives, and what a twin does that never drafts."""

    def __init__(self, seed=0, group_size=3, **options):
        super().__init__(model_cache(group_size=group_size, **options), seed)
        self.twin_cache, self.twins = model_cache(group_size=group_size, max_drafts=0, **options), {}
        self.kv_heads, self.heads = self.cache.num_kv_heads, group_size * self.cache.num_kv_heads
        self.bias = self.random.normal(size=(self.heads + 2 * self.kv_heads, self.cache.head_dim))  # for the centres
        self.rope = RopeWeights(to_device(np.zeros(16, np.uint32)), 1.0, 0.0, None, None)  # turns nothing
        self.unmatched = collections.defaultdict(collections.deque)
        """For each sequence, the results of the accepted rows that its twin has yet to decode."""

    def new_row(self):
        return (self.bias + self.random.normal(size=self.bias.shape)).astype(np.float32)

    def new(self, length=0):
        self.twins[seq := super().new()] = self.twin_cache.new_sequence()
        self.truths[seq].rows = rows = [self.new_row() for _ in range(length)]
        for cache, own in [(self.cache, seq), (self.twin_cache, self.twins[seq])] if length else []:
            cache.plan_padded({own: length}, padded_step(length, 0, 1))
            for layer in range(cache.num_layers):
                cache.append_projections(layer, self.projections(rows, length), self.rope)
        return seq

    def shortest_fork(self, seq):
        self.advance_twins()
        return max(super().shortest_fork(seq), self.twin_cache.shortest_fork(self.twins[seq]))

    def fork(self, parent, length):
        self.advance_twins()
        self.twins[seq := super().fork(parent, length)] = self.twin_cache.fork(self.twins[parent], length)
        return seq

    def free(self, seq):
        self.advance_twins()
        self.twin_cache.free(self.twins.pop(seq))
        super().free(seq)

    def projections(self, rows, padded_rows):
        heads = np.full((padded_rows, *self.bias.shape), np.nan, np.float32)
        heads[: len(rows)] = rows
        return Projections(*np.split(to_device(heads), [self.heads, self.heads + self.kv_heads], axis=1))

    @poisoned_scratch()
    def attend(self, cache, step, rows):
        """Gives (rows, layers, heads, width)."""
        projections = self.projections(rows, step.rows)
        results = [cache.append_and_attend(i, projections, self.rope, scale=None) for i in range(cache.num_layers)]
        return np.stack([to_host(result) for result in results], axis=1)

    def run(self, step, rows, accepted):
        if step.drafts:  # as a drafter's first pass does
            junk = [row if i == 0 else 2 * self.new_row() for own in rows.values() for i, row in enumerate(own)]
            for layer in range(self.cache.num_layers):
                self.cache.append_projections(layer, self.projections(junk, step.rows), self.rope)
        results = iter(self.attend(self.cache, step, [row for own in rows.values() for row in own]))
        for seq, own in rows.items():
            history, found = self.truths[seq].rows, list(itertools.islice(results, len(own)))
            is_prefill = len(own) > step.short_rows
            for count in range(1, accepted[seq] + 1):
                recent_start = self.recent_start(seq, len(history) + (len(own) if is_prefill else count))
                assert relative_error(found[count - 1], self.expected(history + own[:count], recent_start)) < TOLERANCE
                self.unmatched[seq].append(None if is_prefill else found[count - 1])

    def expected(self, rows, recent_start):
        q, *sides = np.split(np.array(rows), [self.heads, self.heads + self.kv_heads], axis=1)
        widths = self.cache.k_bits, self.cache.v_bits
        k, v = (stored(side, bits, recent_start, rotate=True) for side, bits in zip(sides, widths, strict=True))
        return np.concatenate([attention(q[-1:], k, v, sliding_window=window) for window in self.cache.window])

    def advance_twins(self):
        """To the sure lengths, where a fork of either finds the same ring."""
        cache, twins, truths = self.twin_cache, self.twins, self.truths
        while behind := [seq for seq in twins if cache.length(twins[seq]) < truths[seq].sure_length]:
            rows = [truths[seq].rows[cache.length(twins[seq])] for seq in behind]
            cache.plan_padded({twins[seq]: 1 for seq in behind}, step := padded_step(len(rows), len(rows), 0))
            for seq, expected in zip(behind, self.attend(cache, step, rows), strict=True):
                if (found := self.unmatched[seq].popleft()) is not None:
                    assert relative_error(found, expected) < TOLERANCE / 2


LOW_BITS = {"k_bits": 2, "v_bits": 2, "recent": 32}


def test_each_row_has_its_own_ring_window_and_centre():
    """The short sequence starts from one row, and has its eighth both rejected and accepted."""
    attending = Attending(window=(36,), **LOW_BITS)
    long, short = attending.new(PAGE_SIZE - 4), attending.new()
    attending.step({short: 1})
    attending.step({long: 8, short: 8}, 7, {long: 7, short: 4})
    fork = attending.fork(long, PAGE_SIZE - 5)
    attending.step({short: 6, fork: 4, long: 8}, 7, {short: 1, long: 1})
    attending.step({long: 1, short: 1, fork: 1})
    attending.finish()


@pytest.mark.parametrize("gpu", ["hopper"], indirect=True)
def test_spilled_tables_are_corrected_too(gpu, monkeypatch):
    monkeypatch.setattr(modules, "BANK_BYTES", 128)
    monkeypatch.setitem(sources._COMMON_CONSTANTS, "BANK_BYTES", 128)
    attending = Attending(window=(None, 4), group_size=2, k_bits=16, v_bits=16)
    first, second = attending.new(), attending.new()
    attending.step({first: 4, second: 3}, 3, {first: 2, second: 1})
    attending.step({first: 2, second: 2}, 3)


WANDERINGS = [
    {"k_bits": 16, "v_bits": 16, "group_size": 4, "head_dim": 128, "num_kv_heads": 2, "window": (None, 40)},
    {"group_size": 6, "head_dim": 256},
    {"group_size": 8, "head_dim": 128, "num_kv_heads": 2, "window": (None, 3)},
    {"k_bits": 4, "v_bits": 4, "group_size": 6, "head_dim": 256, "window": (None, 130)},
    {"k_bits": 8, "v_bits": 3, "group_size": 8, "head_dim": 128, "recent": 3, "paged": False},
    {"k_bits": 4, "v_bits": 4, "group_size": 1, "head_dim": 64, "recent": 0},
    {**LOW_BITS, "window": (70, 20)},
]


@pytest.mark.skipif(not ON_GPU, reason="takes minutes on the emulator")
@pytest.mark.parametrize("options", WANDERINGS, ids=str)
def test_any_order_of_steps_forks_and_frees(options):
    attending = Attending(**options)
    for length in (0, 120, 700):
        attending.new(length)
    attending.wander(steps=14, longest_prefill=12)
    attending.finish()


def test_drafts_add_two_kernels_at_most_and_no_launch():
    for options in {}, LOW_BITS:
        plain, drafting = (model_cache(group_size=4, max_drafts=n, **options) for n in (0, MAX_DRAFTS))
        assert set(plain.sources) < set(drafting.sources)
        assert len(drafting.sources) == len(plain.sources) + 2
        assert drafting._idle_sources(padded_step(1, 1, 0)) == drafting._attend_sources - plain._decode_sources[0]
    step, gpu = padded_step(256, 64, 0, drafts=3), drafting._backend.driver.properties()
    assert len(plan_append(gpu, drafting._layout.layers[0], step, 4)) == 1


def test_bad_steps_and_outcomes_are_refused_and_change_nothing(monkeypatch):
    cache = model_cache(max_drafts=3)
    seq, other = cache.new_sequence(), cache.new_sequence()
    step, counts = padded_step(6, 2, 0, drafts=3), to_device(np.int32([2]))
    rejected = Rejected(counts, {seq: 0})
    cache.plan_padded({seq: 4}, step)

    def refused(message, call, *arguments):
        with pytest.raises(ValueError, match=message):
            call(*arguments)
        assert (cache.length(seq), cache._allocator.state(seq).sure_length, cache.length(other)) == (4, 1, 0)

    def fail(*_):
        raise ValueError("a failed copy")

    refused("max_drafts must be from 0 to 7, found 8", model_cache, (None,), 1, 8)
    refused("no prefills, found 1", padded_step, 8, 1, 1, False, 3)
    refused("drafts .* from 0 to 3, found 4", cache.plan_padded, {other: 1}, padded_step(8, 1, 0, drafts=4))
    refused("4 rows of one, found 5, 1 and 5", cache.plan_padded, {other: 5}, step)
    refused("at most 6 rows, .* found 7", cache.plan_padded, {other: 4, seq: 3}, step, rejected)
    refused("it is unverified, found none", cache.plan_padded, {seq: 1}, padded_step(1, 1, 0))
    refused("it is verified, found 0", cache.plan_padded, {other: 1}, step, Rejected(counts, {other: 0}))
    refused("from 0 to 0, found 1", cache.plan_padded, {seq: 1}, step, Rejected(counts, {seq: 1}))
    refused("found int64", cache.plan_padded, {seq: 1}, step, rejected._replace(counts=to_device(np.int64([2]))))
    refused("found a prefill of 2 rows", cache.plan_padded, {seq: 2}, padded_step(2, 0, 1), rejected)
    refused("length must be from 0 to 1, found 4", cache.fork, seq)
    refused("num_rejected must be from 0 to 3, found 4", cache.verify, seq, 4)
    refused("an unverified step .* found none", cache.verify, other, 0)
    with monkeypatch.context() as patched:
        patched.setattr(Storage, "copy_pages", fail)
        refused("a failed copy", cache.plan_padded, {seq: 2, other: 2}, step, rejected)

    cache.plan_padded({seq: 2}, step, rejected)
    with pytest.raises(ValueError, match=r"at most one unverified step .* found 2"):
        cache.plan_padded({seq: 2}, step, rejected)
