"""Which rows each step computes, what a step costs the host, and whom an error ends."""

import weakref
from unittest import mock

import numpy as np
import pytest

from qdequant.models.engine.request import Call, Status
from qdequant.models.engine.state import PAGE_SIZE
from qdequant.models.engine.waiting import grouped_by_prefix
from tests.engine.fakes import MAIN_KINDS, Rig, logits_request, random_tokens, reply_alone, sampling_request
from tests.engine.faults import count_lines, raising


def test_the_next_step_is_launched_before_the_host_waits_for_a_token():
    rig = Rig("full")
    (request,) = rig.submit([[1, 2, 3]], 5)
    for launched in range(1, 6):
        rig.step()
        assert (len(rig.steps), rig.runner.num_waits, len(rig.reply(request))) == (launched, launched - 1, launched - 1)


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_a_long_prompt_goes_in_short_steps_beside_the_decoding_rows(kind):
    rig = Rig(kind, max_rows=200, max_rows_beside_decodes=101)
    rig.complete([random_tokens(5, 0), random_tokens(400, 1)], 5)
    assert rig.steps[:5] == [[5, 195], [1, 100], [1, 100], [1, 5], [1, 1]]


@pytest.mark.parametrize(("length", "num_waiting", "rows"), [(600, 0, 600), (600, 1, 255), (3000, 1, 511)])
def test_a_prefill_is_spread_over_more_steps_only_while_others_wait(length, num_waiting, rows):
    rig = Rig("full", slots=2, max_rows_beside_decodes=1024)
    rig.submit([[1, 2]], 50)
    rig.step()
    rig.submit([random_tokens(length, 0), *[[3]] * num_waiting])
    rig.step()
    assert rig.steps[1] == [1, rows]


def test_steps_beside_decoding_rows_get_shorter_as_attention_grows():
    rig = Rig("full", capacity=8192, slots=2, max_rows_beside_decodes=1024, max_scores_beside_decodes=10**6)
    rig.submit([[1, 2]], 50)
    rig.step()
    rig.submit([random_tokens(5000, 0)])
    rig.step(10)
    assert [sum(rows) for rows in rig.steps[1:]] == [1024, 512, 512, *[256] * 7]


def test_a_short_prompt_passes_a_long_one():
    rig = Rig("full", max_rows=100)
    rig.submit([random_tokens(1000, 0)])
    rig.step()
    rig.submit([random_tokens(30, 1)])
    rig.step()
    assert rig.steps == [[100], [70, 30]]


def test_short_prompts_cannot_starve_a_long_one():
    rig = Rig("full", slots=8, max_rows=100, max_rows_beside_decodes=100)
    (long,) = rig.submit([random_tokens(1000, 0)])
    rig.submit([random_tokens(50, seed) for seed in range(1, 200)])
    rig.step(1000 // 50 + 1)
    rig.check([long])


def test_logits_and_decoding_take_turns():
    rig = Rig("full", max_rows=100)
    rig.submit([[1, 2]], 4)
    rig.step()
    rig.add([logits_request(random_tokens(250, 0), Call())])
    rig.run()
    assert rig.steps == [[2], [100], [1], [100], [1], [50], [1]]


def test_without_a_limit_a_step_beside_decoding_rows_is_as_long_as_any():
    rig = Rig("full", max_rows=200, max_rows_beside_decodes=None, max_scores_beside_decodes=1)
    rig.complete([random_tokens(5, 0), random_tokens(400, 1)], 5)
    assert rig.steps[:3] == [[5, 195], [1, 199], [1, 6]]


def test_longer_steps_are_for_prompts_and_not_for_logits():
    rig = Rig("full", capacity=10_000, max_rows=8192)
    rig.add([logits_request(random_tokens(4100, 0), Call())])
    rig.run()
    rig.complete([random_tokens(4100, 1)])
    assert rig.steps == [[4096], [4], [4100]]


def test_a_waiting_prompt_takes_a_slot_in_the_step_after_its_last_use():
    rig, call = Rig("full", slots=2), Call()
    rig.add([sampling_request([1] * rows, most, call) for rows, most in ((9, 2), (2, 4), (3, 4))])
    rig.run()
    assert rig.steps[:4] == [[9, 2], [1, 1], [1, 3], [1, 1]]


def test_a_cancel_frees_the_slot_at_once_and_gives_no_further_token():
    rig = Rig("full", slots=1)
    cancelled, other = rig.submit([[1, 2, 3], [4, 5]], 50)
    rig.step(3)
    rig.engine.abort(cancelled)
    rig.run()
    assert rig.steps[:4] == [[3], [1], [1], [2]]
    assert [output.finish_reason for output in rig.outputs[cancelled]] == [None, None, "cancelled"]
    rig.check([other])


def test_a_large_call_holds_up_no_other():
    rig = Rig("full", slots=1)
    rig.submit([[1, 2]] * 100)
    rig.submit([[1, 2, 3]] * 2)
    rig.step(5)
    assert rig.steps == [[2], [3], [2], [3], [2]]


def test_requests_start_in_their_order_unless_they_share_a_prefix():
    system, a, b = random_tokens(100, 0), random_tokens(40, 1), random_tokens(40, 2)
    prompts = [system + a, [9], b, system + b, [9], system + a, system, b]
    requests = [sampling_request(prompt, 1, Call(), index) for index, prompt in enumerate(prompts)]
    assert [request.prompt_index for request in grouped_by_prefix(requests)] == [0, 5, 3, 6, 1, 2, 7, 4]


def test_a_new_call_waits_for_no_suspended_one_and_two_calls_do_not_keep_preempting_each_other():
    rig = Rig("full", slots=1)
    first = rig.submit([[1, 2], [3]], 40)
    rig.step(2)
    first[0].call.is_awaited = False
    second = rig.submit([[4, 5, 6]], 40)
    rig.step()
    assert rig.steps == [[2], [1], [3]]
    for turn in range(130):  # as under zip
        first[0].call.is_awaited, second[0].call.is_awaited = turn % 2 == 0, turn % 2 == 1
        rig.step()
    rig.check(first + second)
    assert sum(step != [1] for step in rig.steps) == 3


@pytest.mark.parametrize("slots", [1, 3])
def test_a_call_that_is_resumed_just_as_it_is_preempted_loses_no_token(slots):
    class ResumedOncePreempted:
        has_started = False
        is_awaited = property(lambda _: short.status is Status.WAITING)

    rig = Rig("recurrent", capacity=5 * PAGE_SIZE, slots=slots, snapshots=0)
    short, long = sampling_request([1, 2], 9, ResumedOncePreempted()), sampling_request([3] * 500, 9, Call())
    requests = rig.add([long, short] if slots > 1 else [short])
    rig.step(3)
    long.call.is_awaited = False
    rig.complete([[4] * 600])
    rig.check(requests)
    assert rig.steps[3] == [600]


def test_a_resumed_call_goes_ahead_of_the_suspended_ones():
    rig = Rig("full", slots=1)
    calls = [rig.submit([[1] * rows] * 2)[0].call for rows in range(2, 9)]
    for call in calls:
        call.is_awaited = False
    rig.step()
    calls[-1].is_awaited = True
    rig.step(3)
    assert rig.steps == [[2], [8], [8], [3]]


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_the_youngest_is_preempted_and_goes_on_later(kind):
    rig = Rig(kind, capacity=3 * PAGE_SIZE, slots=2, snapshots=0)
    older, younger = rig.submit([random_tokens(2 * PAGE_SIZE - 5, seed) for seed in (0, 1)], 20)
    rig.step(21)
    assert (len(rig.reply(older)), len(rig.reply(younger))) == (20, 6)
    rig.run()
    rig.check([older, younger])
    assert rig.num_rows == 2 * (2 * PAGE_SIZE + 14) + 2 * PAGE_SIZE


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_prompts_with_a_shared_prefix_may_end_on_their_first_token(kind):
    prompts = [[*random_tokens(127, 0), last] for last in range(20)]
    for index in 0, 14, 15, 19:
        rig = Rig(kind, slots=16)
        rig.complete(prompts, 2, stop=reply_alone(rig.layers, prompts[index], 1, prompt_index=index))
        rig.check_nothing_is_held()


def with_waiting(count, calls, is_awaited, kind="recurrent"):
    rig, prompt, shared_call = Rig(kind, slots=2), random_tokens(40, 0), Call(is_awaited)
    requests = [sampling_request(prompt, 2, shared_call if calls == "one" else Call(is_awaited)) for _ in range(count)]
    rig.add(requests)
    rig.step(3)
    return rig, requests


@pytest.mark.parametrize("many", [5000, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("calls", "is_awaited"), [("one", True), ("many", True), ("many", False)])
def test_neither_a_step_nor_a_cancel_costs_more_for_there_being_more_that_wait(many, calls, is_awaited):
    def lines_of_steps_and_of_cancels(count):
        rig, requests = with_waiting(count, calls, is_awaited)
        steps = count_lines(lambda: rig.step(6))
        waiting = [request for request in requests if request.status is Status.WAITING]
        cancels = count_lines(lambda: [rig.engine.abort(request) for request in waiting[:: len(waiting) // 40][:40]])
        for request in requests:
            rig.engine.abort(request)
        rig.run(max_steps=1)
        rig.check_nothing_is_held()
        return steps, cancels

    assert lines_of_steps_and_of_cancels(many) == lines_of_steps_and_of_cancels(100)


def test_an_error_in_a_step_ends_its_prefills_and_the_others_go_on():
    rig, error = Rig("recurrent", slots=2), MemoryError()
    decoding = rig.submit([random_tokens(50, 0)], 9)
    rig.step(3)
    prefill, waiting = rig.submit([random_tokens(50, 1), [2, 3]], 9)
    with mock.patch.object(rig.runner, "sample", side_effect=error):
        rig.step()
    rig.run()
    assert [output.error for output in rig.outputs[prefill]] == [error]
    rig.check([*decoding, waiting])
    rig.check_nothing_is_held()


@pytest.mark.parametrize(("owner", "name"), [("runner", "forward"), ("state", "start"), ("state", "has_room")])
def test_an_error_that_stays_ends_every_request(owner, name):
    rig, error = Rig("full", slots=2), RuntimeError()
    requests = rig.submit([[1, 2]] * 5, 9)
    with mock.patch.object(getattr(rig, owner), name, side_effect=error):
        rig.run(max_steps=5)
    assert [[output.error for output in rig.outputs[request]] for request in requests] == [[error]] * 5
    rig.complete([[1], [2]], 3)


def test_a_kept_error_keeps_no_array_of_its_step():
    rig, arrays = Rig("full"), []

    def forward(batch):
        arrays.append(weakref.ref(scratch := np.ones(9)))
        raise MemoryError(len(scratch))

    (request,) = rig.submit([[1, 2]])
    rig.runner.forward = forward
    rig.run()
    assert rig.outputs[request][-1].error.__traceback__
    assert arrays[0]() is None


def test_an_error_while_a_request_is_cancelled_ends_no_other():
    rig = Rig("full")
    cancelled, *others = rig.submit([[1, 2], [3], [4, 5]], 9)
    rig.step(2)
    with raising(KeyboardInterrupt(), lambda frame: frame.f_code.co_qualname == "KVCache.free"):
        rig.engine.abort(cancelled)
    rig.run()
    assert isinstance(rig.outputs[cancelled][-1].error, KeyboardInterrupt)
    rig.check(others)
    rig.check_nothing_is_held()


def busy_rig():
    """Its steps have a decoding row beside a prefill, a follower, checkpoints, an eviction, a stop and a wait."""
    rig = Rig("recurrent_windowed", capacity=512, slots=3, snapshots=2)
    prompts = [[5], *(random_tokens(200, 0) + [last] * 2 for last in range(2)), [6]]
    return rig, rig.submit(prompts, 2, stop=reply_alone(rig.layers, prompts[1], 1, prompt_index=1))


@pytest.mark.parametrize(
    "files", [("engine/engine.py", "engine/state.py"), pytest.param(".py", marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_ctrl_c_at_any_line_loses_no_request_and_no_slot(files):
    def place(frame):
        return frame.f_code.co_filename, frame.f_lineno

    places, (rig, _) = {}, busy_rig()
    with raising(None, lambda frame: places.setdefault(place(frame), False)):
        rig.run()
    places = [each for each in places if each[0].endswith(files)]
    assert len(places) > 50
    for where in places:
        error, (rig, requests) = KeyboardInterrupt(), busy_rig()
        with raising(error, lambda frame, where=where: place(frame) == where):
            rig.run()
        failed = [request for request in requests if rig.outputs[request][-1].error is error]
        assert len(failed) <= rig.state.num_slots, where  # those of one step
        rig.check([request for request in requests if request not in failed])
        rig.check_nothing_is_held()
