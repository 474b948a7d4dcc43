"""Drafts in the engine without kernels: they change no token, and are made only while they pay."""

import pytest

from qdequant.models.engine.draft_lengths import DraftCosts, DraftLengths, note_outcome
from qdequant.models.engine.request import Call
from qdequant.models.engine.shapes import MAX_HEAD_ROWS
from tests.engine.constraints import Rules
from tests.engine.fakes import KINDS, MAIN_KINDS, POISON, Drafts, Rig, random_tokens, sampling_request

ALWAYS_RIGHT, BY_TURNS, ALWAYS_WRONG = 0, 3, 8


@pytest.mark.parametrize("wrong", [ALWAYS_RIGHT, BY_TURNS, ALWAYS_WRONG])
@pytest.mark.parametrize("kind", KINDS)
def test_any_drafts_give_the_reply_without_them(kind, wrong):
    rig = Rig(kind, drafts=Drafts(wrong))
    requests = rig.complete([random_tokens(length, length) for length in (1, 120, 250)], 70)
    rig.check_nothing_is_held()
    drafted, accepted = (sum(getattr(r.drafts, name) for r in requests) for name in ("num_drafted", "num_accepted"))
    assert drafted == rig.num_rows - 371 - (3 * 69 - accepted)
    assert (accepted == drafted, accepted == 0) == (wrong == ALWAYS_RIGHT, wrong == ALWAYS_WRONG)


def test_the_host_stays_a_step_ahead():
    rig = Rig("recurrent", drafts=Drafts(BY_TURNS))
    rig.submit([random_tokens(20, 0)], 500)
    rig.step(20)
    assert (len(rig.steps), rig.runner.num_waits) == (20, 19)
    assert min(rig.steps[1:]) > [1]


@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize("wrong", [ALWAYS_RIGHT, BY_TURNS])
def test_drafts_are_accepted_under_a_grammar_up_to_its_end(wrong, is_batched):
    rig = Rig("recurrent", drafts=Drafts(wrong))
    for request in rig.complete([[1, 2], [3]], 90, rules=Rules(length=41, is_batched=is_batched)):
        assert (len(rig.reply(request)), request.drafts.num_accepted > 15) == (41, True)


@pytest.mark.parametrize("ends_by", ["length", "stop"])
@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_the_next_turn_finds_its_prefix(kind, ends_by):
    """Right drafts run past the stop token, and over the places where snapshots are due."""
    prompt = random_tokens(200, 0)
    for length in range(120, 200, 9):
        rig = Rig(kind, drafts=Drafts(ALWAYS_RIGHT))
        reply = rig.reply_alone(sampling_request(prompt, length + 1, Call()))
        rig.complete([prompt], *([length] if ends_by == "length" else [300]), stop=reply[-1:])
        for kept in length - 64, length:
            (request,) = rig.complete([[*prompt, *reply[:kept], 7, 7]], 3)
            assert request.num_cached_tokens >= len(prompt) + kept - (128 if kind == "recurrent" else 2)


def test_no_step_of_drafts_passes_a_checkpoint_by_more_than_the_promise_allows():
    for length in range(200, 208):
        rig = Rig("recurrent", drafts=Drafts(ALWAYS_RIGHT))
        (request,) = rig.complete([random_tokens(length, 0)], 90)
        for shared in range(len(request.tokens) - 64, len(request.tokens)):
            assert rig.prefix_cache.match(request.tokens[:shared], shared).length >= shared - 128


def test_drafts_preempt_nobody():
    for drafts in None, Drafts(ALWAYS_WRONG):
        rig = Rig("full", capacity=128, slots=2, snapshots=0, drafts=drafts)
        rig.complete([random_tokens(100, 0), random_tokens(90, 1)], 28)
        assert rig.engine.stats().preemptions == 0


def test_a_draft_that_is_not_finite_ends_no_request():
    rig = Rig("full", drafts=Drafts(ALWAYS_RIGHT))
    right = rig.runner._draft
    rig.runner._draft = lambda slot, position: POISON if (slot, position) == (1, 40) else right(slot, position)
    unharmed, spoiled = rig.complete([random_tokens(20, 0), random_tokens(21, 1)], 60)
    assert unharmed.drafts.num_accepted > 40 > 20 > spoiled.drafts.num_accepted


def test_a_draft_that_is_not_finite_after_a_stop_stays_out_of_the_prefix_cache():
    rig, prompt = Rig("full", drafts=Drafts(ALWAYS_WRONG)), random_tokens(20, 0)
    reply = rig.reply_alone(sampling_request(prompt, 5, Call()))
    rig.runner._draft = lambda slot, position: POISON if position == 27 else 0
    rig.complete([prompt], 30, stop=reply[-1:])
    assert not rig.prefix_cache.evict()


def rows_of_steps(drafts, sequences=1, tokens=300):
    rig = Rig("full", slots=sequences, capacity=sequences * 512, drafts=drafts)
    requests = rig.complete([[index] for index in range(sequences)], tokens)
    return [max(step) for step in rig.steps], requests


@pytest.mark.parametrize("kind", ["mtp", "draft"])
def test_auto_drafts_more_the_more_is_accepted(kind):
    (right, _), (wrong, (request,)) = (rows_of_steps(Drafts(n, kind, False)) for n in (ALWAYS_RIGHT, ALWAYS_WRONG))
    assert right.count(8) > 0.7 * len(right)
    assert 0 < sum(rows > 1 for rows in wrong) < 20
    assert request.drafts.is_abandoned == (kind == "draft")
    assert (max(wrong[100:]) > 1) == (kind == "mtp")  # which is cheap to try again


def test_a_costly_draft_model_that_is_mostly_right_outlasts_its_first_miss():
    lengths, request = DraftLengths(DraftCosts("draft", 0.3), is_named=False), sampling_request([1], 100, Call())
    note_outcome(request.drafts, lengths.choose({request: 7})[request], num_accepted=0)
    assert lengths.choose({request: 7})


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_no_prefix_is_kept_that_the_draft_model_has_not_followed(kind):
    rig = Rig(kind, drafts=Drafts(ALWAYS_WRONG, "draft", is_named=False))
    (first,) = rig.complete([random_tokens(100, 0)], 200)
    (second,) = rig.complete([first.tokens.tolist()], 2)
    assert first.drafts.is_abandoned
    assert second.num_cached_tokens < 140
    assert second.num_cached_tokens > (100 if kind == "full" else 16)


def test_a_mask_that_was_made_ahead_gets_no_drafts_to_reject():
    rig = Rig("full", drafts=Drafts(ALWAYS_RIGHT))
    rig.submit([[5]], 900)
    (request,) = rig.complete([[1, 2]], 40, rules=Rules(delays=(4,)))
    assert request.drafts.num_accepted == request.drafts.num_drafted


def test_a_named_drafter_always_drafts():
    rows, _ = rows_of_steps(Drafts(ALWAYS_WRONG), tokens=50)
    assert set(rows[1:-8]) == {4}


def lengths_of(costs, match_lengths, is_named=False):
    requests = [sampling_request([1], 100, Call()) for _ in match_lengths]
    for request, match_length in zip(requests, match_lengths, strict=True):
        request.drafts.match_length = match_length
    chosen = DraftLengths(costs, is_named).choose(dict.fromkeys(requests, 7))
    return [chosen.get(request, 0) for request in requests]


def test_rows_go_to_the_requests_that_copy_and_only_while_rows_are_cheap():
    dense, sparse = DraftCosts("ngram"), DraftCosts("ngram", 0, num_experts=128, experts_per_token=8)
    assert lengths_of(dense, [0, 48, 1]) == [0, 7, 0]
    assert lengths_of(dense, [2]) == lengths_of(sparse, [4]) == [0] != lengths_of(dense, [4])
    assert lengths_of(sparse._replace(miss_rate=0.25), [12]) < lengths_of(sparse, [12])
    assert not any(lengths_of(dense, [48] + [0] * 63))
    assert not any(lengths_of(dense, [4] * 64))


@pytest.mark.parametrize(("sequences", "drafts"), [(64, 3), (65, 2), (128, 1), (129, 0)])
def test_a_verifying_step_has_no_more_rows_than_one_slice_of_logits(sequences, drafts):
    assert set(lengths_of(DraftCosts("ngram"), [0] * sequences, is_named=True)) == {drafts}
    assert sequences * (1 + drafts) <= MAX_HEAD_ROWS
