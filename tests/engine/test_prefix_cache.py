"""What is computed again, and what is not. `Rig.complete` also checks each reply against the one that it gets alone."""

import itertools
import random
from unittest import mock

import pytest

from qdequant.models.engine import prefix_cache
from qdequant.models.engine.request import Call, token_array
from qdequant.models.engine.state import PAGE_SIZE
from tests.engine.fakes import (
    KINDS,
    MAIN_KINDS,
    POISON,
    Rig,
    as_logprob,
    digests_alone,
    logits_request,
    random_tokens,
    reply_alone,
    scoring_request,
)

LAST_TOKENS, MAX_RECOMPUTED = 64, 128
all_kinds = pytest.mark.parametrize("kind", KINDS)
main_kinds = pytest.mark.parametrize("kind", MAIN_KINDS)
_seeds = itertools.count(10**6)


def fresh(count):
    return random_tokens(count, next(_seeds))


def cached(rig, prompt, max_tokens=1):
    """Runs the prompt alone, and gives its `num_cached_tokens`, which must be what the device was spared."""
    before = rig.num_rows
    (request,) = rig.complete([prompt], max_tokens)
    assert rig.num_rows - before == len(prompt) - request.num_cached_tokens + max_tokens - 1
    return request.num_cached_tokens


@main_kinds
def test_a_prompt_that_goes_on_from_a_reply_computes_only_its_end(kind):
    rig, prompt = Rig(kind), fresh(300)
    assert cached(rig, prompt, 10) == 0
    assert cached(rig, prompt + reply_alone(rig.layers, prompt, 10) + fresh(20)) in (308, 309)


@main_kinds
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_prefix_outlives_its_requests_in_any_order(kind, order):
    rig, system = Rig(kind, slots=1), fresh(400)
    prompts = [system + fresh(count) for count in (1, 20, 60)]
    first, *others = [cached(rig, prompts[i], 3) for i in order]
    assert first == 0
    assert min(others) >= len(system) - MAX_RECOMPUTED


@main_kinds
def test_a_branch_far_from_any_end_is_kept_once_it_has_been_seen(kind):
    rig, system = Rig(kind, slots=1, snapshots=8), fresh(400)
    found = [cached(rig, system + fresh(300)) for _ in range(12)]  # which is more than there are snapshots
    assert found == [0, 400 if kind == "full" else 0] + [400] * 10


def leaves_near_end(rig, earlier, cut, added):
    """Checks the promise for a prompt that has `added` tokens in place of the earlier one's last `cut`."""
    if prompt := (shared := earlier[: max(len(earlier) - cut, 0)]) + fresh(added):
        assert len(shared) - cached(rig, prompt) <= MAX_RECOMPUTED


def check_leaving(kind, prompt_length, reply_length, ends_by_stop, cuts):
    """On the smallest model that fits, whose snapshots are all in use before."""
    rig = Rig(kind, capacity=prompt_length + reply_length + 5, slots=1, snapshots=8)
    rig.complete([fresh(20) for _ in range(8)])
    reply = []
    while len(set(reply)) <= reply_length:  # so that the stop token comes only once
        reply = reply_alone(rig.layers, prompt := fresh(prompt_length), reply_length + 1)
    stop = reply.pop()
    rig.complete([prompt], reply_length + 3 * ends_by_stop, stop=[stop])
    for earlier, (cut, added) in zip([prompt + reply, prompt], cuts, strict=True):
        leaves_near_end(rig, earlier, cut, added)


@all_kinds
@pytest.mark.parametrize(
    ("prompt_length", "reply_length", "ends_by_stop"),
    [(507, 1, False), (289, 62, True), (289, 128, True), (320, 160, False), (3, 260, True)],
)
def test_leaving_within_the_last_64_tokens_costs_at_most_128(kind, prompt_length, reply_length, ends_by_stop):
    check_leaving(kind, prompt_length, reply_length, ends_by_stop, [(LAST_TOKENS, 1), (LAST_TOKENS, 0)])


@pytest.mark.slow
@all_kinds
def test_leaving_within_the_last_64_tokens_at_any_length(kind):
    draw = random.Random(0)
    for reply_length, ends_by_stop in zip(range(1, 280, 2), itertools.cycle([False, True])):
        cuts = [(draw.choice([0, 1, 64, 64, draw.randrange(64)]), draw.randrange(1, 4)) for _ in range(2)]
        check_leaving(kind, draw.randrange(1, 700), reply_length, ends_by_stop, cuts)


@pytest.mark.parametrize(
    ("kind", "prompt_length", "reply_length"), [("full_ring", 194, 1), ("recurrent_ring", 75, 124)]
)
def test_that_holds_where_the_snapshot_would_be_too_short_to_be_worth_a_copy(kind, prompt_length, reply_length):
    check_leaving(kind, prompt_length, reply_length, False, [(LAST_TOKENS, 1), (LAST_TOKENS, 1)])


def check_chats(rig, num_chats, turns, draw, longest_reply, together=False):
    """Each turn goes on from near the end of the chat's last prompt, or of its last reply."""
    system, shared = fresh(draw.choice([0, 200])), [0] * num_chats
    prompts = [system + fresh(200) for _ in range(num_chats)]
    for _ in range(turns):
        requests = []
        for prompt in prompts:
            requests += rig.submit([prompt], draw.choice([1, 4, draw.randint(1, longest_reply)]))
            if not together:
                rig.run()
        rig.run()
        rig.check(requests)
        for chat, request in enumerate(requests):
            assert shared[chat] - request.num_cached_tokens <= MAX_RECOMPUTED
            earlier = prompts[chat] + draw.choice([[], rig.reply(request), rig.reply(request)])
            cut = draw.choice([0, 0, 0, 3, LAST_TOKENS, draw.randrange(LAST_TOKENS)])
            shared[chat] = len(earlier) - cut
            prompts[chat] = earlier[: shared[chat]] + fresh(cut + draw.choice([1, 2, 5, 30, 100]))


@all_kinds
def test_a_long_chat_is_never_read_again(kind):
    check_chats(Rig(kind, capacity=8192, slots=1), 1, 30, random.Random(0), longest_reply=10)


@main_kinds
@pytest.mark.parametrize(("slots", "num_chats", "longest_reply"), [(1, 2, 5), (5, 3, 150)])
def test_nor_are_chats_that_take_turns(kind, slots, num_chats, longest_reply):
    check_chats(Rig(kind, capacity=8192, slots=slots), num_chats, 5, random.Random(1), longest_reply)


@pytest.mark.slow
@all_kinds
@pytest.mark.parametrize(("slots", "together"), [(1, False), (16, False), (16, True)])
def test_nor_are_as_many_chats_as_have_five_snapshots_each(kind, slots, together):
    for seed, longest_reply in enumerate([5, 70, 300]):
        rig = Rig(kind, 2**15, slots)
        num_chats = min((rig.state.num_snapshots - 1) // 5, 8)  # one is for the system prompt
        check_chats(rig, num_chats, 16, random.Random(seed), longest_reply, together)


@pytest.mark.parametrize("kind", ["recurrent", "windowed_ring"])
def test_many_short_turns_do_not_push_out_the_snapshot_that_lies_64_tokens_back(kind):
    rig, prompt = Rig(kind, slots=1, snapshots=8), fresh(300)
    for _ in range(50):
        rig.complete([prompt := prompt + fresh(3)])
    leaves_near_end(rig, prompt, LAST_TOKENS, 1)


def test_long_replies_in_every_slot_do_not_push_out_the_prompts():
    rig, prompts = Rig("recurrent", slots=8, snapshots=22), [fresh(200) for _ in range(8)]
    rig.complete(prompts, 220)
    assert min(request.num_cached_tokens for request in rig.complete([p + fresh(5) for p in prompts])) >= 200 - 128


def test_a_long_reply_leaves_three_snapshots_and_pushes_out_no_earlier_chat():
    rig, earlier = Rig("recurrent", slots=1, snapshots=7), fresh(200)
    rig.complete([earlier])
    rig.complete([fresh(200)], 350)
    rig.complete([fresh(200)])
    assert rig.prefix_cache.match(token_array(earlier), 199).length >= 200 - MAX_RECOMPUTED


def test_a_snapshot_that_a_prompt_has_branched_from_counts_as_used():
    rig, first, second = Rig("full", snapshots=3), fresh(200), fresh(200)
    for prompt in first, second, first[:100] + fresh(9), fresh(200):
        rig.complete([prompt])
    assert (cached(rig, first), cached(rig, second)) == (199, 0)


def test_a_few_tokens_are_not_worth_a_copy():
    rig, prompt = Rig("full"), fresh(100)
    assert [cached(rig, prompt[:count] + fresh(9)) for count in (100, 15, 16)] == [0, 0, 16]


@main_kinds
def test_a_cancelled_request_leaves_what_it_has_computed(kind):
    rig, prompt = Rig(kind, max_rows=200), fresh(1000)
    (request,) = rig.submit([prompt])
    rig.step(3)
    rig.engine.abort(request)
    assert cached(rig, prompt) == 600


@main_kinds
def test_the_least_recently_used_snapshots_give_up_their_pages_and_no_request_waits(kind):
    rig = Rig(kind, capacity=8 * PAGE_SIZE, slots=1, snapshots=30)
    first, second, third = (fresh(2 * PAGE_SIZE - 10) for _ in range(3))
    for prompt in first, second, third, first:
        rig.complete([prompt])

    def are_cached():
        return [rig.prefix_cache.match(token_array(p), len(p)).length > 0 for p in (first, second, third)]

    assert are_cached() == [True, True, True]
    rig.complete([fresh(length := (rig.state.kv_cache.free_pages + 2) * PAGE_SIZE)])
    assert rig.steps[-1] == [length]
    assert are_cached() == [True, False, True]


@pytest.mark.parametrize("kind", KINDS)
def test_a_common_prefix_is_computed_once_and_its_pages_are_shared(kind):
    system = fresh(3 * PAGE_SIZE)
    rig = Rig(kind, capacity=4 * PAGE_SIZE, slots=7)  # which has room for three of them unshared
    requests = rig.complete([system + fresh(9) for _ in range(6)], 2)
    assert [request.num_cached_tokens for request in requests] == [0] + [len(system)] * 5
    assert rig.num_rows == len(system) + 6 * 10
    assert len(rig.steps) == 3 + (kind in ("windowed_ring", "recurrent_ring"))  # which stop before the end, too


@main_kinds
@pytest.mark.parametrize("slots", [1, 3, 32])
def test_many_groups_in_any_order_compute_each_prefix_once(kind, slots):
    system, num_groups, members = fresh(150), 20, 4
    heads = [[*system, group, *fresh(199)] for group in range(num_groups)]
    prompts = [[*head, member, *fresh(139)] for head in heads for member in range(members)] + [fresh(40)]
    random.Random(slots).shuffle(prompts)
    rig = Rig(kind, capacity=max(slots, 4) * 512, slots=slots, snapshots=2 * slots + 6)
    rig.complete(prompts)
    assert rig.num_rows == 150 + num_groups * (200 + members * 140) + 40


@main_kinds
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_calls_that_arrive_together_share_nested_prefixes_in_any_order(kind, order):
    rig, outer, inner = Rig(kind, slots=2), fresh(200), fresh(200)
    prompts = [outer + fresh(200), outer + inner + fresh(200), outer + inner + fresh(200)]
    requests = [rig.submit([prompts[i]])[0] for i in order]
    rig.run()
    rig.check(requests)
    assert rig.num_rows == 5 * 200


@main_kinds
def test_small_groups_run_together(kind):
    rig = Rig(kind, slots=16)
    rig.complete([[*head, last] for head in map(fresh, [70] * 8) for last in (1, 2)])
    assert len(rig.steps) == 2
    assert rig.num_rows == 8 * 70 + 16


def test_prompts_that_branch_at_nearly_one_place_end_one_step_there():
    rig, system = Rig("recurrent", slots=8), fresh(200)
    rig.complete([system + fresh(100)] + [system[:-cut] + fresh(100) for cut in range(7, 0, -1)])
    assert len(rig.steps) == 2


@main_kinds
def test_a_shortage_of_pages_does_not_end_the_sharing(kind):
    rig, system = Rig(kind, capacity=7 * PAGE_SIZE, slots=8), fresh(3 * PAGE_SIZE - 10)
    requests = rig.complete([system + fresh(125) for _ in range(14)], 30)
    assert rig.num_rows > len(system) + 14 * (125 + 29)  # so some were preempted
    assert [request.num_cached_tokens for request in requests] == [0] + [len(system)] * 13


@main_kinds
def test_followers_go_on_without_a_leader_that_is_cancelled(kind):
    rig, system = Rig(kind, max_rows=100), fresh(450)
    leader, *followers = rig.submit([system + fresh(5) for _ in range(3)], 2)
    rig.step(2)
    rig.engine.abort(leader)
    rig.run()
    rig.check(followers)
    assert rig.num_rows == 450 + 2 * 6


@main_kinds
def test_what_is_computed_again_after_a_preemption_does_not_count_as_cached(kind):
    rig, prompt = Rig(kind, capacity=8 * PAGE_SIZE, slots=2), fresh(5 * PAGE_SIZE)
    rig.complete([prompt])
    pages = rig.state.num_pages - 6
    older, younger = rig.submit([fresh(pages * PAGE_SIZE - 3), prompt + fresh(5)], 10)
    rig.step(2)
    assert younger.num_cached_tokens >= len(prompt) - 1
    rig.run()
    rig.check([older, younger])
    assert younger.num_cached_tokens == 0


@main_kinds
def test_scores_share_their_context_and_compute_all_that_they_score(kind):
    rig, context, endings, call = Rig(kind), fresh(300), [fresh(40), fresh(40)], Call()
    endings.append(endings[0])
    requests = rig.add([scoring_request(context, ending, call) for ending in endings])
    rig.run()
    assert rig.num_rows == 299 + 3 * 40
    for request in requests:
        alone = digests_alone(rig.layers, request.tokens, 299)
        assert [output.logprob for output in rig.outputs[request]] == list(map(as_logprob, alone))


@main_kinds
def test_logits_take_no_prefix_and_leave_none(kind):
    rig, tokens = Rig(kind), fresh(300)
    for expected_rows in 300, 900:
        (request,) = rig.add([logits_request(tokens, Call())])
        rig.run()
        assert rig.num_rows == expected_rows
        assert request.logits.tolist() == digests_alone(rig.layers, tokens, 0)
        assert (cached(rig, tokens) == 0) == (expected_rows == 300)


@main_kinds
def test_without_snapshots_nothing_is_shared_and_the_same_call_has_the_same_steps(kind):
    rig, system = Rig(kind, capacity=1024, snapshots=0), fresh(200)
    prompts, runs = [system + fresh(count) for count in (1, 50, 50, 300, 7, 90)], []
    for _ in range(2):
        rig.steps.clear()
        assert {request.num_cached_tokens for request in rig.complete(prompts, 20)} == {0}
        assert rig.state.kv_cache.free_pages == rig.state.num_pages
        runs.append(rig.steps.copy())
    assert runs[0] == runs[1]


@main_kinds
def test_logits_that_are_not_finite_end_their_request_and_spoil_no_later_one(kind):
    rig, prompt = Rig(kind), fresh(300)
    bad, good = rig.submit([[*prompt, POISON], fresh(20)], 5)
    rig.run()
    assert isinstance(rig.outputs[bad][-1].error, FloatingPointError)
    rig.check([good])
    assert cached(rig, prompt) == 0


@all_kinds
def test_a_look_up_compares_few_of_the_snapshots_that_share_a_system_prompt(kind):
    rig, system = Rig(kind, capacity=2**14, slots=16), fresh(200)
    rig.complete([system + fresh(100) for _ in range(20)])
    with mock.patch.object(prefix_cache, "shared_length", wraps=prefix_cache.shared_length) as compare:
        assert rig.prefix_cache.match(token_array(system + fresh(50)), 249).length >= 250 - MAX_RECOMPUTED
    assert compare.call_count <= 3
