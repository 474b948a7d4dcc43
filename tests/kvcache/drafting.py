"""Drives a `ModelCache` as an engine that speculates does: the host learns each outcome one step late."""

import dataclasses

import numpy as np

from qdequant.kvcache.model_cache import MAX_DRAFTS, ModelCache, Rejected, padded_step
from qdequant.kvcache.rope import RopeLayout
from tests.kvcache.model import MAX_ROLLBACK, fill_with_nan
from tests.support import to_device

PAGE_SIZE, MAX_SEQUENCES = 64, 4


def model_cache(window=(None,), group_size=1, max_drafts=MAX_DRAFTS, **options):
    """It has a layer for each window, and its memory starts as NaN."""
    sizes = {"num_kv_heads": 1, "head_dim": 32, "capacity": 1 << 14, "max_sequences": MAX_SEQUENCES} | options
    heads, rope = sizes["num_kv_heads"] * group_size, RopeLayout(32, interleaved=True, has_norms=False)
    layers = len(window)
    cache = ModelCache([heads] * layers, [rope] * layers, max_drafts, window=window, page_size=PAGE_SIZE, **sizes)
    fill_with_nan(cache)
    return cache


@dataclasses.dataclass
class Truth:
    """What the device knows of a sequence."""

    rows: list
    """The accepted ones."""
    least_recent: int = 0
    """Where the ring began when the sequence was forked."""
    outcomes: list = dataclasses.field(default_factory=list)
    """(drafts, rejected) of each step that the host has not verified."""

    @property
    def sure_length(self):
        return len(self.rows) - sum(drafts - rejected for drafts, rejected in self.outcomes)


class Drafting:
    """A subclass says what a row is, and runs the planned steps."""

    def __init__(self, cache, seed):
        self.cache, self.random, self.truths = cache, np.random.default_rng(seed), {}
        self.recent = cache.recent if cache.has_ring else 0

    def new_row(self):
        raise NotImplementedError

    def run(self, step, rows, accepted):
        """Both have an item for each of the step's sequences, whose truths are still those from before it."""
        raise NotImplementedError

    def recent_start(self, seq, length):
        return max(self.truths[seq].least_recent, length - self.recent)

    def shortest_fork(self, seq):
        return self.cache.shortest_fork(seq)

    def new(self):
        self.truths[seq := self.cache.new_sequence()] = Truth([])
        return seq

    def fork(self, parent, length):
        truth = self.truths[parent]
        least_recent = min(self.recent_start(parent, truth.sure_length), length)
        self.truths[seq := self.cache.fork(parent, length)] = Truth(truth.rows[:length], least_recent)
        return seq

    def free(self, seq):
        self.cache.free(seq)
        del self.truths[seq]

    def step(self, counts, drafts=0, rejections=None):
        """`rejections` has this step's outcome, where any draft is rejected."""
        cache, rejections = self.cache, rejections or {}
        for seq, truth in self.truths.items():
            if len(truth.outcomes) > 1:
                self.verify(seq)
        prefills = 0 if drafts else sum(count > 1 for count in counts.values())
        step = padded_step(sum(counts.values()) + 2, len(counts) - prefills + 1, prefills, drafts=drafts)
        free_after = cache.free_pages - cache.pages_needed(counts)
        cache.plan_padded(counts, step, self._rejected())
        if None in cache.window:  # or else the step may also have left pages behind
            assert cache.free_pages == free_after

        rows = {seq: [self.new_row() for _ in range(count)] for seq, count in counts.items()}
        accepted = {seq: count - rejections.get(seq, 0) for seq, count in counts.items()}
        self.run(step, rows, accepted)
        for seq, count in counts.items():
            self.truths[seq].rows += rows[seq][: accepted[seq]]
            self.truths[seq].outcomes += [(count - 1, count - accepted[seq])] if drafts else []
        self.check_lengths()

    def verify(self, seq):
        self.cache.verify(seq, self.truths[seq].outcomes.pop(0)[1])

    def settle(self):
        for seq, truth in self.truths.items():
            while truth.outcomes:
                self.verify(seq)
        self.check_lengths()

    def check_lengths(self):
        for seq, truth in self.truths.items():
            assert self.cache.length(seq) == len(truth.rows) + sum(rejected for _, rejected in truth.outcomes)
            assert self.cache._allocator.state(seq).sure_length == truth.sure_length
            assert self.cache.recent_start(seq) == self.recent_start(seq, truth.sure_length)

    def wander(self, steps, longest_prefill):
        for _ in range(steps):
            self._random_step(longest_prefill)
            self._random_change()
            for seq, truth in self.truths.items():
                if truth.outcomes and self.random.random() < 0.3:
                    self.verify(seq)
            self._random_change()

    def finish(self):
        """Each sequence must hold the pages of its true length, and give them all back."""
        self.settle()
        if None in self.cache.window:
            for seq, truth in self.truths.items():
                assert len(self.cache.page_ids(seq)) == -(-len(truth.rows) // PAGE_SIZE)
        for seq in list(self.truths):
            self.free(seq)
        assert self.cache.free_pages == self.cache.capacity // PAGE_SIZE
        assert not any(any(getattr(pool, "_owners", ())) for pool in self.cache._allocator.pools)

    def _rejected(self):
        """In another order than the step's, and with gaps."""
        unverified = {seq: truth.outcomes[0][1] for seq, truth in reversed(self.truths.items()) if truth.outcomes}
        counts = to_device(np.int32([[count, 1 << 20] for count in unverified.values()]).reshape(-1, 2))
        return Rejected(counts[:, 0], {seq: i for i, seq in enumerate(unverified)}) if unverified else None

    def _between(self, low, high):
        """Each end is likelier than the rest."""
        return int(self.random.choice([low, high, self.random.integers(low, high + 1)]))

    def _random_step(self, longest_prefill):
        sequences = [seq for seq in self.truths if self.random.random() < 0.9] or [*self.truths] or [self.new()]
        if self.random.random() < 0.25:
            most = {seq: 1 if self.truths[seq].outcomes else longest_prefill for seq in sequences}
            return self.step({seq: self._between(1, most[seq]) for seq in sequences})
        drafts = int(self.random.choice([1, 3, MAX_DRAFTS, MAX_DRAFTS]))
        counts = {seq: 1 + self._between(0, drafts) for seq in sequences}
        return self.step(counts, drafts, {seq: self._between(0, count - 1) for seq, count in counts.items()})

    def _random_change(self):
        if not self.truths or self.random.random() < 0.7:
            return
        seq = list(self.truths)[self.random.integers(len(self.truths))]
        sure, shortest = self.truths[seq].sure_length, self.shortest_fork(seq)
        if len(self.truths) == MAX_SEQUENCES:
            self.free(seq)
        elif self.random.random() < 0.1:
            self.new()
        else:
            self.fork(seq, self._between(max(shortest, sure - self._between(0, MAX_ROLLBACK)), sure))
