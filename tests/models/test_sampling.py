"""The sampler against NumPy's probabilities."""

import numpy as np
import pytest

from qdequant.models.engine.request import SamplingParams
from qdequant.models.engine.sampler import NOT_FINITE, SAMPLE, Sampler, latest_token_of, sample_row
from qdequant.models.layers.kernels import Kernels
from tests.support import ON_GPU, to_device, to_host


def launch(sampler, logits, records):
    rows, out = np.frombuffer(b"".join(records), np.int32), np.full((len(logits), SAMPLE.itemsize // 4), -99, np.int32)
    sampler.sample(to_device(logits.astype(np.float32)), to_device(rows), None, out := to_device(out))
    return to_host(out).view(SAMPLE)[:, 0]


def draw(backend, logits, temperature=1.0, top_k=None, top_p=None, seed=0, positions=None):
    params = SamplingParams(seed, temperature, top_k or 2**31 - 1, 1 if top_p is None else top_p)
    records = [sample_row(params, 0, position, 0) for position in positions or range(len(logits))]
    return launch(Sampler(Kernels(backend), logits.shape[1], 1), logits, records)["token"]


def probabilities(logits, temperature, top_k, top_p):
    order = np.argsort(-logits)[:top_k]
    odds = np.exp((logits[order] - logits.max()) / temperature)
    odds[np.cumsum(odds) - odds >= (top_p or 2) * odds.sum()] = 0
    found = np.zeros(len(logits))
    found[order] = odds / odds.sum()
    return found


@pytest.mark.parametrize("vocabulary", [5, 96, 4099, 151936 if ON_GPU else 8200])
def test_at_temperature_zero_the_first_of_the_likeliest_is_taken(backend, vocabulary):
    logits = np.random.default_rng(vocabulary).normal(-9, 3, (3, vocabulary)).astype(np.float32)
    logits[1, [vocabulary // 2, -1]] = logits[2, -1] = 20
    np.testing.assert_array_equal(draw(backend, logits, 0), logits.argmax(axis=1))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, None, None), (0.4, None, None), (3, 5, None), (1, None, 0.7), (2, 6, 0.6)]
)
def test_draws_follow_the_probabilities(backend, temperature, top_k, top_p):
    logits, count = np.random.default_rng(1).normal(4, 1, 12), 100_000 if ON_GPU else 500
    counts = np.bincount(draw(backend, np.tile(logits, (count, 1)), temperature, top_k, top_p), minlength=len(logits))
    expected = count * probabilities(logits, temperature, top_k, top_p)
    assert (abs(counts - expected) <= 4 * np.sqrt(expected) + (expected > 0)).all(), (counts, expected)


def test_the_cuts_are_exact_among_many_close_logits(backend):
    logits = np.random.default_rng(2).permutation(3000) * 2.0**-20
    likeliest, rows = np.argsort(-logits), np.tile(logits, (24, 1))
    assert set(draw(backend, rows, top_k=3)) == set(likeliest[:3])
    assert set(draw(backend, rows, top_p=2.5 / 3000)) == set(likeliest[:3])
    assert set(draw(backend, rows[:2], top_p=0)) == {likeliest[0]}


def test_a_draw_depends_on_the_seed_and_the_position_but_not_on_its_row(backend):
    rows = np.tile(np.random.default_rng(3).normal(size=96), (8, 1))
    first = draw(backend, rows).tolist()
    assert draw(backend, rows, positions=range(7, -1, -1)).tolist() == first[::-1]
    assert draw(backend, rows, seed=2**63).tolist() != first


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_give_no_token(backend, temperature):
    logits = np.full((5, 96), -np.inf)
    logits[:4, 40], logits[1:4, 7] = 1, [np.nan, -np.nan, np.inf]
    assert draw(backend, logits, temperature).tolist() == [40, *[NOT_FINITE] * 4]


def test_the_next_step_gets_each_slots_token(backend):
    sampler = Sampler(Kernels(backend), 8, num_slots=3)
    records = [sample_row(SamplingParams(), 0, 0, slot, target) for slot, target in [(2, -1), (0, -1), (0, 3)]]
    launch(sampler, np.eye(8)[[5, 6, 7]], records)
    sampler.fill_in(tokens := to_device(np.array([latest_token_of(0), 1, latest_token_of(2)], np.int32)))
    assert to_host(tokens).tolist() == [6, 1, 5]
