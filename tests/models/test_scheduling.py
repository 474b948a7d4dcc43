"""Batching, shared prefixes and eviction, with a stand-in for the decoder: a token is a hash of all before it."""

import collections
import itertools
import zlib
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qdequant
from qdequant.models import engine, scheduler
from qdequant.models.seats import PAGE_SIZE
from qdequant.models.steps import StepShape
from tests.models import samples
from tests.models.samples import VOCABULARY
from tests.support import to_device

CONTEXT = 512


def token_after(tokens):
    return zlib.crc32(bytes(tokens)) % VOCABULARY


def continuation(prompt, most, stop=(), limit=CONTEXT):
    tokens = list(prompt)
    while len(tokens) < min(len(prompt) + most, limit) and (token := token_after(tokens)) not in stop:
        tokens.append(token)
    return tokens[len(prompt) :]


class HashingRunner:
    """Knows only what the device would: a step's table, and what each seat holds. The cache deals out real pages."""

    def __init__(self, backend, decoder, seats):
        self.drawn, self.seats, self.steps, self.failing_step = to_device([0]), seats, [], None
        self._held, self._latest, take = {}, {}, seats.take

        def take_with_tokens(copy_of=None):
            self._held[seat := take(copy_of)] = [] if copy_of is None else self._held[copy_of].copy()
            return seat

        seats.take = take_with_tokens

    def run(self, shares):
        shape = StepShape.of(shares)
        table, drawn = shape.sections(shape.encode(shares)), []
        self.seats.plan({share.seat: share.rows for share in shares}, shape.singles + shape.prompt_rows)
        self.steps.append([share.rows for share in shares])
        if len(self.steps) == self.failing_step:
            raise KeyboardInterrupt
        assert sorted(shares, key=lambda share: share.rows > 1) == shares
        for share, (first, rows, seat, start) in zip(shares, table.entries.tolist(), strict=False):
            held, own = self._held[seat], slice(first, first + rows)
            assert (
                table.positions[own].tolist()
                == list(range(len(held), len(held) + rows))
                == list(range(start, start + rows))
            )
            held += [token if token >= 0 else self._latest[~token] for token in table.tokens[own].tolist()]
            if share.draws:
                assert table.drawn_rows[len(drawn)] == first + rows - 1
                self._latest[seat] = token_after(held)
                drawn.append(self._latest[seat])
        return lambda: np.array(drawn)


@pytest.fixture(scope="module")
def hashing_model(tmp_path_factory):
    path = samples.write("llama", tmp_path_factory.mktemp("scheduling") / "model.gguf")

    def hashing_model(**options):
        with mock.patch.object(engine, "Runner", HashingRunner):
            model = qdequant.Model(path, **options)
        return model, model._engine._runner

    return hashing_model


def by_prompt(items, count):
    found = collections.defaultdict(list)
    for index, token in items:
        found[index].append(token)
    assert found.keys() <= set(range(count))
    return [found[index] for index in range(count)]


def random_tokens(count, seed):
    return np.random.default_rng(seed).integers(VOCABULARY, size=count).tolist()


PIECES = st.builds(random_tokens, st.sampled_from([1, 30, 64, 70, 127]), st.integers(0, 1))
PROMPTS = st.lists(st.lists(PIECES, min_size=1, max_size=3).map(lambda pieces: [*itertools.chain(*pieces)]), max_size=9)


@settings(max_examples=100)
@given(
    prompts=PROMPTS,
    most=st.sampled_from([0, 1, 3, 40, 140]),
    stop=st.sampled_from([(), (5,), tuple(range(20))]),
    capacity=st.sampled_from([384, 390, 600, 4000]),
    seats=st.integers(1, 5),
    step_rows=st.sampled_from([3, 50, 4096]),
    failing_step=st.none() | st.integers(1, 12),
)
def test_each_prompt_continues_as_it_would_alone(
    hashing_model, prompts, most, stop, capacity, seats, step_rows, failing_step
):
    """Another call runs in between, and may be interrupted in any step."""
    model, runner = hashing_model(capacity=capacity, max_sequences=seats)
    free_pages = runner.seats.cache.free_pages
    with mock.patch.multiple(scheduler, STEP_ROWS=2 * step_rows, STEP_ROWS_BESIDE_DECODING=step_rows):
        tokens = model.generate(prompts, max_tokens=most, stop=stop)
        found = list(itertools.islice(tokens, 2))
        runner.failing_step = failing_step and len(runner.steps) + failing_step
        try:
            assert by_prompt(model.generate([[7, 7]], max_tokens=5), 1) == [continuation([7, 7], 5)]
        except KeyboardInterrupt:
            assert failing_step
        runner.failing_step = None
        found += tokens
    assert by_prompt(found, len(prompts)) == [continuation(p, most, stop, min(capacity, CONTEXT)) for p in prompts]
    list(model.generate([[1]], max_tokens=1))
    assert runner.seats.cache.free_pages == free_pages


def test_a_common_prefix_is_read_once_and_its_pages_are_shared(hashing_model):
    prompts = [random_tokens(3 * PAGE_SIZE, 0) + random_tokens(9, seed) for seed in range(1, 7)]
    model, runner = hashing_model(capacity=CONTEXT, max_sequences=7)  # which has room for two of them unshared
    assert by_prompt(model.generate(prompts, max_tokens=2), 6) == [continuation(prompt, 2) for prompt in prompts]
    assert runner.steps == [[3 * PAGE_SIZE], [9] * 6, [1] * 6]


def test_a_long_prompt_goes_in_steps_beside_the_decoding_rows(hashing_model, monkeypatch):
    monkeypatch.setattr(scheduler, "STEP_ROWS", 200)
    monkeypatch.setattr(scheduler, "STEP_ROWS_BESIDE_DECODING", 101)
    model, runner = hashing_model(capacity=1000)
    list(model.generate([random_tokens(5, 0), random_tokens(400, 1)], max_tokens=5))
    assert runner.steps[:5] == [[5, 195], [1, 100], [1, 100], [1, 5], [1, 1]]


def test_a_waiting_prompt_takes_a_seat_as_soon_as_one_is_free(hashing_model):
    model, runner = hashing_model(capacity=2000, max_sequences=2)
    list(model.generate([random_tokens(CONTEXT - 2, 0), [1, 2], [3, 4, 5]], max_tokens=4))
    assert runner.steps[:4] == [[CONTEXT - 2, 2], [1, 1], [1, 3], [1, 1]]


def test_the_next_step_starts_before_a_token_is_given(hashing_model):
    model, runner = hashing_model()
    next(model.generate([[1, 2, 3]]))
    assert runner.steps == [[3], [1]]


def test_a_dropped_iterator_frees_its_sequences(hashing_model):
    model, runner = hashing_model(max_sequences=1)
    next(model.generate([[1, 2, 3], [4]]))
    runner.steps.clear()
    assert by_prompt(model.generate([[5, 6]], max_tokens=2), 1) == [continuation([5, 6], 2)]
    assert runner.steps == [[2], [1]]


def test_a_shortage_of_pages_does_not_end_the_sharing(hashing_model):
    prompts = [random_tokens(2 * PAGE_SIZE, 0) + random_tokens(100, seed) for seed in range(1, 13)]
    model, runner = hashing_model(capacity=CONTEXT, max_sequences=4)
    assert by_prompt(model.generate(prompts, max_tokens=60), 12) == [continuation(prompt, 60) for prompt in prompts]
    counts = [*itertools.chain(*runner.steps)]
    assert PAGE_SIZE + 1 in counts  # a job was evicted, and has read only its own tokens again
    assert sum(count >= 2 * PAGE_SIZE for count in counts) <= 2


def test_small_groups_with_a_prefix_each_run_together(hashing_model):
    prompts = [[*random_tokens(70, seed), last] for seed in range(8) for last in (1, 2)]
    model, runner = hashing_model(capacity=4000, max_sequences=24)
    assert by_prompt(model.generate(prompts, max_tokens=1), 16) == [continuation(prompt, 1) for prompt in prompts]
    assert runner.steps == [[70] * 8, [1] * 16]


def test_a_new_call_waits_for_no_other_and_two_calls_do_not_keep_evicting_each_other(hashing_model):
    model, runner = hashing_model(max_sequences=1)
    first, second = model.generate([[1, 2], [3]], max_tokens=40), model.generate([[4, 5, 6]], max_tokens=40)
    pairs = [(next(first), next(second))]
    assert runner.steps == [[2], [1], [3], [1]]
    pairs += zip(first, second, strict=False)
    assert pairs == [
        ((0, a), (0, b)) for a, b in zip(continuation([1, 2], 40), continuation([4, 5, 6], 40), strict=True)
    ]
    assert sum(step != [1] for step in runner.steps) == 3
