"""The simulated caches do what can be worked out by hand."""

from functools import partial

import numpy as np
import pytest

from benchmarks import expert_policies
from benchmarks.expert_policies import POLICIES, belady, count, decayed, guessing, in_steps, lru, replay, simulate
from benchmarks.record import Record


def one_layer(steps):
    """Each word is a step, and each of its digits a row's pick."""
    return np.array([[np.bincount(list(map(int, step)), minlength=8)] for step in steps.split()])


def misses(counts, policy, slots):
    return ((counts > 0) & ~replay(counts, policy(counts), slots)).sum(axis=(1, 2)).tolist()


@pytest.mark.parametrize(("policy", "faults"), [(lru, 12), (belady, 9)])
def test_the_textbook_string_of_pages(policy, faults):
    assert sum(misses(one_layer("7 0 1 2 0 3 0 4 2 3 0 3 2 1 2 0 1 7 0 1"), policy, 3)) == faults


@pytest.mark.parametrize(("half_life", "is_kept"), [(0.5, False), (1, True), (np.inf, True)])
def test_three_rows_outweigh_one_a_step_later_unless_they_decay_fast(half_life, is_kept):
    assert misses(one_layer("000 1 2 0"), partial(decayed, half_life=half_life), 2) == [1, 1, 1, not is_kept]


def test_an_evicted_expert_keeps_its_score():
    assert misses(one_layer("000 12 0 1 3 0"), POLICIES["LFU"], 2) == [1, 2, 1, 1, 1, 0]


def test_what_was_just_picked_stays_unless_it_overflows_the_pool():
    assert misses(one_layer("0000 12 12"), POLICIES["LFU"], 2) == [1, 2, 0]
    assert misses(one_layer("00122 02 1"), POLICIES["LFU"], 2) == [3, 0, 1]


def test_one_pool_lends_a_steady_layers_slots_to_another():
    counts = count(np.array([[0, step % 3] for step in range(9)]).reshape(9, 1, 2, 1), experts=4)
    hits = [simulate(counts, lru, 0.5, pools)[counts > 0].sum() for pools in (1, 2)]
    assert hits == [8 + 6, 8]


@pytest.mark.parametrize("name", POLICIES)
def test_no_policy_beats_belady(name):
    counts = count(np.random.default_rng(0).integers(8, size=(100, 2, 3, 1)), experts=8)
    assert sum(misses(counts, POLICIES[name], 8)) >= sum(misses(counts, belady, 8))


def test_a_wrong_guess_is_wasted_only_if_it_is_not_cached():
    picked, guessed, cached = (one_layer(experts) > 0 for experts in ("0123", "01245", "014"))
    assert list(guessing(picked, guessed, cached).values()) == [75, 50, 0.5]


def test_sequences_take_turns_or_share_steps():
    rankings = np.arange(6).reshape(2, 3, 1, 1)
    assert in_steps(rankings, 1)[..., 0, 0].tolist() == [[0], [1], [2], [3], [4], [5]]
    assert in_steps(rankings, 2)[..., 0, 0].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_a_trace_becomes_a_record(tmp_path):
    rankings = np.random.default_rng(0).random((2, 40, 2, 16)).argsort()
    np.savez(tmp_path / "trace.npz", model="toy", texts=["a.txt"], rankings=rankings, guesses=rankings)
    expert_policies.main([str(tmp_path / "trace.npz"), "--picks", "2", "--json", str(tmp_path / "record.json")])
    rows = Record.load(tmp_path / "record.json").rows("guesses", best=2)
    assert {(row["% of misses caught"], row["wasted fetches for each miss"]) for row in rows} == {(100, 0)}
