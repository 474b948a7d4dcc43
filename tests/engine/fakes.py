"""An engine without kernels, on the real cache. A sampled token is a hash of all that its slot holds.

The stand-in for the runner writes token ids where the kernels would write keys and values: into the pages, the rings
and the recurrent states. So a wrong copy, or a page that is given up too early, gives a wrong token.
"""

import collections
import functools
import weakref
import zlib
from typing import NamedTuple
from unittest import mock

import numpy as np

from qdequant.device.emulated import open_backend
from qdequant.kvcache import cache as cache_module
from qdequant.kvcache.model_cache import MAX_DRAFTS
from qdequant.kvcache.rope import RopeLayout
from qdequant.kvcache.variant import TILE
from qdequant.models import sizing
from qdequant.models.engine.draft_lengths import DraftCosts, DraftLengths
from qdequant.models.engine.engine import Engine
from qdequant.models.engine.history import PENDING
from qdequant.models.engine.request import Call, EngineRequest, SamplingParams, token_array
from qdequant.models.engine.runner import Hidden
from qdequant.models.engine.samples import NO_TOKEN_LEFT, NOT_FINITE, REJECTED, SAMPLE, SAMPLE_ROW
from qdequant.models.engine.scheduler import Scheduler
from qdequant.models.engine.shapes import StepShape
from qdequant.models.engine.state import PAGE_SIZE, StateStore
from qdequant.models.engine.waiting import grouped_by_prefix
from qdequant.models.layers.context import AttentionShape, StateShapes
from qdequant.models.layers.delta_rule import CHUNK_ROWS, DeltaShape
from tests.engine.constraints import VOCABULARY, HashingConstraint, SteppedThreads, tokens_of

BACKEND = open_backend()
"""The emulator's, even where there is a GPU, since the stand-in needs the cache in NumPy arrays."""
POISON = VOCABULARY
"""No logits are finite after this token."""
RECENT = 128
NO_PAGE = -2


class Layers(NamedTuple):
    windows: tuple
    is_recurrent: bool = False
    bits: int = 8
    max_drafts: int = 0

    @property
    def shapes(self):
        attention = [AttentionShape(1, 1, 32, window, RopeLayout(32, False, False)) for window in self.windows]
        return StateShapes(attention, [DeltaShape(1, 1, 128, 4, 1e-6)] * self.is_recurrent, self.max_drafts)


KINDS = {
    "full": Layers((None,)),
    "windowed": Layers((None, 100)),
    "only_windows": Layers((150, 20)),
    "recurrent": Layers((None,), is_recurrent=True),
    "recurrent_windowed": Layers((None, 100), is_recurrent=True),
    "full_ring": Layers((None,), bits=4),
    "windowed_ring": Layers((None, 100), bits=4),
    "recurrent_ring": Layers((None,), is_recurrent=True, bits=4),
}
MAIN_KINDS = ["full", "windowed", "recurrent"]


def random_tokens(count, seed):
    return np.random.default_rng(seed).integers(VOCABULARY, size=count).tolist()


def _digest(layers, held, length, recurrent_state):
    """What the row before `length` sees. `held` has the tokens of the layers with each window."""
    digest = recurrent_state if layers.is_recurrent else 0
    for window in layers.windows:
        digest = zlib.crc32(held[window][max(length - (window or length), 0) : length], digest)
    return digest


def _sample(digest, seed, prompt_index, position, recent_start, allowed=range(VOCABULARY)):
    return (
        allowed[hash((digest, seed, prompt_index, position, recent_start)) % len(allowed)] if allowed else NO_TOKEN_LEFT
    )


def digests_alone(layers, tokens, first_row):
    """What a fresh sequence gives for each of its rows from `first_row` on."""
    ids = np.array(tokens, np.int32)
    held = dict.fromkeys(layers.windows, ids)
    return [_digest(layers, held, end, zlib.crc32(ids[:end])) for end in range(first_row + 1, len(ids) + 1)]


def reply_alone(layers, prompt, max_tokens, stop=(), seed=0, prompt_index=0, rules=None):
    ids, first = np.array([*prompt, *[0] * max_tokens], np.int32), len(prompt)
    held = dict.fromkeys(layers.windows, ids)
    for length in range(first, len(ids)):
        digest, recent_start = _digest(layers, held, length, zlib.crc32(ids[:length])), max(length - RECENT, 0)
        allowed = rules.allowed_after(ids[first:length]) if rules else range(VOCABULARY)
        ids[length] = token = _sample(digest, seed, prompt_index, length, recent_start * (layers.bits < 8), allowed)
        if token in stop or not allowed:
            return ids[first:length].tolist()
    return ids[first:].tolist()


def as_logprob(digest):
    return -float(digest % 2**20)  # exact in float32


class Row(NamedTuple):
    digest: int
    recent_start: int
    is_finite: bool


class HashingRunner:
    """Knows only what the device would: the batch, the cache's tables, and what lies in the cache's memory.

    `draft(slot, position)` gives the drafts.
    """

    def __init__(self, layers, state, draft):
        self._layers, self._state, self._cache, self._draft = layers, state, state.kv_cache, draft
        self._cache._rewinder = mock.Mock(patch=lambda *_: None)  # whose kernel's work is done here
        self._latest, self._rejected = {}, np.zeros(state.num_slots, np.int32)
        self.steps = []
        """The numbers of rows in each step's entries."""
        self.int8_steps = []
        """The indices of those that allowed 8 bits."""
        self.num_waits = 0
        """For the ends of steps."""

    def expert_lookups(self, waits):
        return 0, 0

    def record_ahead(self):
        return False

    def forward(self, batch):
        entries, rows, all_tokens = batch.entries.tolist(), [], batch.tokens.copy()
        counts = [count for _, count, *_ in entries]
        assert [n <= 1 + batch.max_drafts for n in counts] == [i < batch.num_decodes for i in range(len(counts))]
        assert len({slot for _, _, slot, *_ in entries}) == len(entries)
        shape = StepShape(len(all_tokens), batch.num_decodes, len(entries) - batch.num_decodes, drafts=batch.max_drafts)
        growth = {slot: count for _, count, slot, *_ in entries}
        self._state.reserve(growth, shape, batch.unverified_slots, self._rejected)
        self.int8_steps += [len(self.steps)] * batch.allows_int8
        self.steps.append(counts)
        for (first, count, slot, start, *snapshot), (sequence, _) in zip(entries, self._cache._growth, strict=True):
            tokens, rejected = (
                all_tokens[first : first + count],
                self._rejected[slot] * (slot in batch.unverified_slots),
            )
            if tokens[0] == PENDING:
                start, tokens[0] = self._latest[slot]
            assert (first, start + count) == (len(rows), sequence.length - rejected)
            num_sure = 1 if batch.max_drafts else count
            tokens[num_sure:] = [self._draft(slot, start + row) for row in range(num_sure, count)]
            row_at = self._append(sequence, slot, tokens, num_sure, start, *snapshot)
            rows += [functools.partial(row_at, position) for position in range(start, start + count)]
        return Hidden((rows, all_tokens), shape, None, None, (lambda: all_tokens) if batch.max_drafts else None)

    def sample(self, hidden, batch, masks=()):
        assert len(masks) == batch.num_masks
        (rows, tokens), samples = hidden.states, np.zeros(len(batch.sampled_rows), SAMPLE)
        fields = ["seed", "prompt_index", "position", "is_pending", "slot", "target", "mask", "num_drafts"]
        records, sequences = np.frombuffer(batch.sample_rows, SAMPLE_ROW.dtype)[fields].tolist(), []
        for i, (seed, prompt_index, position, is_pending, slot, target, mask, num_drafts) in enumerate(records):
            row, position = rows[batch.sampled_rows[i]](), position + (self._latest[slot][0] if is_pending else 0)
            allowed = tokens_of(masks[mask] or b"") if mask >= 0 else range(VOCABULARY)
            token = (
                _sample(row.digest, seed, prompt_index, position, row.recent_start, allowed) if target < 0 else target
            )
            samples["token"][i] = token if row.is_finite else NOT_FINITE
            samples["logprob"][i], samples["match_length"][i] = as_logprob(row.digest), row.digest % 40
            sequences += [(i, slot, position, num_drafts)] if num_drafts >= 0 else []
        for i, slot, position, num_drafts in sequences:
            own, accepted = samples["token"][i : i + num_drafts + 1], 0
            while accepted < num_drafts and own[accepted] == tokens[i + accepted + 1] and own[accepted + 1] >= 0:
                accepted += 1
            own[accepted + 1 :], self._rejected[slot] = REJECTED, num_drafts - accepted
            self._latest[slot] = position + accepted, max(own[accepted], 0)

        def wait():
            self.num_waits += 1
            return samples

        return wait

    def write_logits(self, hidden, first_row, out):
        rows, _ = hidden.states
        out[:] = [row().digest for row in rows[first_row : first_row + len(out)]]

    def _append(self, sequence, slot, tokens, num_sure, start, snapshot_rows, snapshot_slot):
        """Gives a function from a position among the new ones to its `Row`."""
        groups = enumerate(self._cache._layout.groups)
        held = {group.window: self._append_to_pages(sequence, index, tokens, start) for index, group in groups}
        before = self._advance_recurrent(slot, tokens, num_sure, start, snapshot_rows, snapshot_slot)
        widest, has_ring = next(iter(held.values())), self._layers.bits < 8
        recent_start = max(sequence.recent_start, start + num_sure - RECENT) * has_ring
        if has_ring:
            ring, size = self._cache._storage.slots[sequence.slot].view(np.int32), self._cache._layout.ring_tiles * TILE
            ring[np.arange(start, len(widest))[-size:] % size] = tokens[-size:]
            assert (ring[np.arange(recent_start, len(widest)) % size] == widest[recent_start:]).all()
        is_finite = widest.max() < POISON  # as in attention, where it spreads to the step's earlier rows too

        def row(position):
            digest = _digest(self._layers, held, position + 1, zlib.crc32(tokens[: position + 1 - start], before))
            return Row(digest, max(recent_start, position + 1 - RECENT) * has_ring, is_finite)

        return row

    def _append_to_pages(self, sequence, group, tokens, start):
        """Gives the tokens that the group's pages then hold, by position."""
        own, held = sequence.pages[group], np.full(sequence.pages[group].end * PAGE_SIZE, NO_PAGE, np.int32)
        pages = [self._cache._storage.pages(group, page)[0].view(np.int32)[:PAGE_SIZE] for page in own.ids]
        np.concatenate(pages, out=held[own.first * PAGE_SIZE :])
        held[start : start + len(tokens)] = tokens
        for index in range(start // PAGE_SIZE, own.end):
            pages[index - own.first][:] = held[index * PAGE_SIZE : (index + 1) * PAGE_SIZE]
        return held[: start + len(tokens)]

    def _advance_recurrent(self, slot, tokens, num_sure, start, snapshot_rows, snapshot_slot):
        """Gives the state before the tokens. A slot has a state, its position, and the drafts that followed."""
        if not self._layers.is_recurrent:
            return 0
        states, drafts = self._state.recurrent.view(np.uint32)[:, 0], tokens[num_sure:]
        before, position = states[slot, :2].tolist() if start else (0, 0)
        assert 0 <= start - position <= (MAX_DRAFTS if num_sure == 1 else 0)
        before = zlib.crc32(states[slot, 2 : 2 + start - position], before)
        states[slot, : 2 + len(drafts)] = zlib.crc32(tokens[:num_sure], before), start + num_sure, *drafts
        if snapshot_rows:
            assert snapshot_rows % CHUNK_ROWS == 0
            assert snapshot_rows <= len(tokens)
            states[snapshot_slot, :2] = zlib.crc32(tokens[:snapshot_rows], before), start + snapshot_rows
        return before


def new_state(layers, capacity, slots, snapshots):
    """With `snapshots=None` there are as many as a `Model` would have."""
    options = {"k_bits": layers.bits, "v_bits": layers.bits}
    with mock.patch.object(cache_module, "get_backend", return_value=BACKEND):
        if snapshots is not None:
            return StateStore(BACKEND, layers.shapes, capacity, slots, snapshots, **options)
        costs, limits = sizing.costs_of(BACKEND, layers.shapes, 0, options), sizing.Limits(capacity, slots, True)
        sizes = sizing.for_capacity(limits, costs, BACKEND.memory.free_bytes())
        return StateStore(BACKEND, layers.shapes, *sizes, **options)


class Drafts(NamedTuple):
    """A drafter that is wrong at so many of every 8 positions, and has the costs of that kind."""

    wrong: int
    kind: str = "mtp"
    is_named: bool = True

    @property
    def lengths(self):
        return DraftLengths(DraftCosts(self.kind, {"ngram": 0, "mtp": 0.06, "draft": 0.2}[self.kind]), self.is_named)


def sampling_request(prompt, max_tokens, call, prompt_index=0, stop=(), seed=0, rules=None):
    params, last_row = SamplingParams(seed=seed, stop_tokens=frozenset(stop)), len(prompt) - 1
    request = EngineRequest(token_array(prompt), params, last_row, last_row + max_tokens, call, prompt_index)
    request.constraint = rules and HashingConstraint(rules)
    return request


def scoring_request(context, continuation, call):
    tokens = token_array(context + continuation[:-1])
    return EngineRequest(tokens, SamplingParams(logprobs=0), len(context) - 1, len(tokens), call, targets=continuation)


def logits_request(tokens, call):
    logits = np.zeros(len(tokens), np.int64)
    return EngineRequest(token_array(tokens), SamplingParams(logprobs=0), 0, len(tokens), call, logits=logits)


class Rig:
    """An engine on a `HashingRunner`, with all that it has said of each request."""

    def __init__(self, kind, capacity=4096, slots=4, snapshots=None, threads=None, drafts=None, **sizes):
        self.layers = KINDS[kind]._replace(max_drafts=MAX_DRAFTS if drafts else 0)
        self.threads, self.rules, self.drafts, self._truths = threads or SteppedThreads(), {}, drafts, {}
        self.state = new_state(self.layers, capacity, slots, snapshots)
        self.runner = HashingRunner(self.layers, self.state, functools.partial(Rig._draft, weakref.proxy(self)))
        sizes = {"max_rows": 4096, "max_rows_beside_decodes": 512, "max_scores_beside_decodes": 2**63} | sizes
        sizes["draft_lengths"] = drafts and drafts.lengths
        self.engine = Engine(self.state, self.runner, functools.partial(Scheduler, **sizes), self.threads)
        self.steps, self.outputs = self.runner.steps, collections.defaultdict(list)

    @property
    def num_rows(self):
        return sum(map(sum, self.steps))

    @property
    def prefix_cache(self):
        return self.engine._scheduler.prefixes.cache

    def add(self, requests):
        for request in grouped_by_prefix(requests):
            self.rules[request] = request.constraint and request.constraint.rules
            self.engine.add_request(request)
        return requests

    def submit(self, prompts, max_tokens=1, **options):
        """The requests of one call."""
        call = Call()
        return self.add([sampling_request(prompt, max_tokens, call, i, **options) for i, prompt in enumerate(prompts)])

    def step(self, count=1, may_end_half_way=False):
        """The engine also returns when it has only started a step's masks."""
        for _ in range(count):
            was_unsampled, outputs = self.engine._unsampled, self.engine.step()
            if outputs and self.engine._unsampled and not (was_unsampled or may_end_half_way):
                outputs += self.engine.step()
            for output in outputs:
                self.outputs[output.request].append(output)
            self.threads.tick()

    def run(self, max_steps=20_000):
        for _ in range(max_steps):
            if not self.engine.has_work:
                return
            self.step()
        assert not self.engine.has_work, f"after {max_steps} steps"

    def complete(self, prompts, max_tokens=1, **options):
        """Runs one call to its end, checks its replies, and gives its requests."""
        requests = self.submit(prompts, max_tokens, **options)
        self.run()
        self.check(requests)
        return requests

    def reply(self, request):
        return [output.token for output in self.outputs[request] if output.token is not None]

    def reply_alone(self, request, stops=True):
        prompt, max_tokens = request.tokens[: request.num_prompt_tokens], request.end - request.first_output_row
        options = request.params.seed, request.prompt_index, self.rules.get(request)
        return reply_alone(self.layers, prompt, max_tokens, request.params.stop_tokens if stops else (), *options)

    def _draft(self, slot, position):
        """Right drafts go on past a stop token."""
        (request,) = (each for each in self.engine._scheduler.running if each.slot == slot)
        if request not in self._truths:
            self._truths[request] = dict(enumerate(self.reply_alone(request, stops=False), request.num_prompt_tokens))
        is_wrong = zlib.crc32(np.int32(position)) % 8 < self.drafts.wrong
        return (self._truths[request].get(position, 0) + is_wrong) % VOCABULARY

    def check(self, requests):
        """Each of those sampling requests has ended with the reply that it gets alone."""
        for request in requests:
            alone, max_tokens = self.reply_alone(request), request.end - request.first_output_row
            assert self.outputs[request][-1].error is None
            assert self.reply(request) == alone
            assert self.outputs[request][-1].finish_reason == ("length" if len(alone) == max_tokens else "stop")

    def check_nothing_is_held(self):
        """But by the prefix cache, which this then empties."""
        scheduler, cache, state = self.engine._scheduler, self.prefix_cache, self.state
        assert not self.engine.has_work
        assert not scheduler.running
        assert scheduler.waiting.first() is None
        assert not self.engine._masks.requests
        assert not self.engine._masks._latest
        assert self.engine.stats()[:2] == (0, 0)
        assert sorted(scheduler._free_slots) == list(range(state.num_slots))
        assert sorted(state._sequences) == sorted(cache._slots.values())
        while cache.evict():
            pass
        assert sorted(cache._free_slots) == list(range(state.num_slots, state.num_slots + state.num_snapshots))
        assert not state.kv_cache._allocator.states
        assert state.kv_cache.free_pages == state.num_pages
        assert not any(any(pool._owners) for pool in state.kv_cache._allocator.pools)
