"""The engine's thread, as other threads and their listeners meet it."""

import itertools
import queue
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from qdequant.models.engine.request import Call, Output
from qdequant.models.engine.worker import Worker
from tests.engine.fakes import BACKEND, Rig, random_tokens, reply_alone, sampling_request

PATIENCE = 60
"""Seconds, after which a test takes a thread for hung."""
ENDLESS = 4000


class Inbox(queue.SimpleQueue):
    """A listener."""

    def __call__(self, output):
        self.put(output)

    def next(self):
        return self.get(timeout=PATIENCE)

    def until_last(self):
        outputs = [self.next()]
        while not outputs[-1].is_last:
            outputs.append(self.next())
        return outputs

    def reply(self):
        return [output.token for output in self.until_last() if output.token is not None]


@pytest.fixture
def rig():
    rig = Rig("recurrent", slots=3)
    rig.engine.close = mock.Mock()  # so that a test can still look inside
    return rig


@pytest.fixture
def worker(rig):
    worker = Worker(BACKEND, rig.engine, None)
    yield worker
    worker.close(PATIENCE)
    assert not worker._thread.is_alive()


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def submit(worker, prompt, max_tokens, listener=None):
    request, listener = sampling_request(prompt, max_tokens, Call()), listener or Inbox()
    worker.submit({request: listener})
    return request, listener


def check_works(worker, rig):
    assert submit(worker, [1, 2], 3)[1].reply() == reply_alone(rig.layers, [1, 2], 3)


@pytest.mark.usefixtures("frequent_switches")
def test_many_threads_each_get_their_own_tokens(worker, rig):
    def use(thread):
        for turn in range(12):
            prompt = [*random_tokens(80, turn % 2), thread, turn]
            request, inbox = submit(worker, prompt, 5)
            if is_cancelled := (thread + turn) % 3 == 0:
                worker.cancel([request])
            reply, alone = inbox.reply(), reply_alone(rig.layers, prompt, 5)
            assert reply == (alone[: len(reply)] if is_cancelled else alone)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(use, range(8)))
    worker.close()
    rig.run()
    rig.check_nothing_is_held()


def test_the_requests_of_one_submit_arrive_together_and_grouped_by_prefix(worker, rig):
    call, heads = Call(), [random_tokens(50, seed) for seed in range(3)]
    inboxes = {sampling_request([*head, last], 1, call): Inbox() for last in range(3) for head in heads}
    worker.submit(inboxes)
    for inbox in inboxes.values():
        inbox.until_last()
    assert rig.steps == [[50], [1, 1, 1]] * 3


def test_a_listener_ends_its_request_by_returning_true(worker, rig):
    inbox = Inbox()
    submit(worker, [1, 2, 3], ENDLESS, lambda output: inbox(output) or True)
    inbox.next()
    check_works(worker, rig)
    assert inbox.empty()
    assert rig.steps == [[3], [1], [2], [1], [1]]


@pytest.mark.parametrize("error", [ValueError(), SystemExit()], ids=repr)
def test_a_listener_that_keeps_raising_gets_its_error_and_harms_no_other(worker, rig, error):
    inbox = Inbox()

    def listener(output):
        inbox(output)
        raise error

    _, other = submit(worker, [4], 20)
    submit(worker, [1, 2, 3], ENDLESS, listener)
    assert [output.error for output in inbox.until_last()] == [None, error]
    assert other.reply() == reply_alone(rig.layers, [4], 20)
    check_works(worker, rig)
    assert inbox.empty()


def test_a_flood_of_messages_does_not_stop_the_steps(worker, rig):
    """Each cancel's listener sends the next, so that the worker's queue is never empty."""
    has_ended, floods = threading.Event(), itertools.count()

    def flood(_=None):
        if not has_ended.is_set() and next(floods) < 1000:
            worker.cancel([submit(worker, [1], 1, flood)[0]])

    def listener(output):
        flood()
        if output.is_last:
            has_ended.set()

    submit(worker, [1, 2], 3, listener)
    assert has_ended.wait(PATIENCE)
    assert next(floods) < 100


def test_close_cancels_all_that_run_or_wait_and_later_ones_too(worker):
    def raise_at_end(output):
        assert not output.is_last

    submit(worker, [1], ENDLESS, raise_at_end)
    inboxes = [submit(worker, [1, last], ENDLESS)[1] for last in range(6)]
    inboxes[0].next()
    worker.close()
    request, late = submit(worker, [1], 1)
    worker.cancel([request])
    assert [inbox.until_last()[-1].finish_reason for inbox in [*inboxes, late]] == ["cancelled"] * 7


def test_a_listener_may_close_the_worker(worker):
    inbox = Inbox()
    submit(worker, [1], ENDLESS, lambda output: inbox(output) or worker.close())
    assert [output.finish_reason for output in inbox.until_last()] == [None, "cancelled"]


def test_a_submit_just_after_close_does_not_keep_the_thread_asleep(rig):
    is_asleep, may_wake = threading.Event(), threading.Event()

    class SlowToWake(queue.SimpleQueue):
        def get(self, *arguments, **options):
            is_asleep.set()
            may_wake.wait()
            return super().get(*arguments, **options)

    with mock.patch.object(queue, "SimpleQueue", SlowToWake):
        worker = Worker(BACKEND, rig.engine, None)
    assert is_asleep.wait(PATIENCE)
    worker.close(timeout=0)
    _, inbox = submit(worker, [1], 1)
    may_wake.set()
    assert inbox.next().finish_reason == "cancelled"
    worker._thread.join(PATIENCE)
    assert not worker._thread.is_alive()


@pytest.mark.usefixtures("frequent_switches")
def test_each_request_that_races_with_close_ends_once(worker):
    def use(thread):
        inboxes = [submit(worker, [thread], ENDLESS)[1] for _ in range(50)]
        worker.close()
        return inboxes + [submit(worker, [thread], ENDLESS)[1] for _ in range(50)]

    with ThreadPoolExecutor(4) as pool:
        inboxes = [*itertools.chain(*pool.map(use, range(4)))]
    assert all(inbox.until_last()[-1].finish_reason == "cancelled" and inbox.empty() for inbox in inboxes)


def test_close_lets_go_of_the_cache_without_the_collector():
    rig = Rig("recurrent")
    worker, memory = Worker(BACKEND, rig.engine, None), weakref.ref(rig.state.kv_cache._storage)
    del rig
    _, inbox = submit(worker, random_tokens(200, 0), ENDLESS)
    inbox.next()
    worker.close()
    assert memory() is None


def test_a_device_that_is_past_use_ends_all_requests_at_once_and_closes(worker, rig):
    error, call = RuntimeError("illegal address"), Call()
    inboxes = {sampling_request([1], 5, call): Inbox() for _ in range(20)}
    with (
        mock.patch.object(rig.runner, "forward", side_effect=error) as forward,
        mock.patch.object(BACKEND.driver, "synchronize", side_effect=error),
    ):
        worker.submit(inboxes)
        assert all(inbox.next() == Output(request, error=error) for request, inbox in inboxes.items())
    assert forward.call_count == 1
    assert worker.is_closed
    assert not worker.failure.cancel()
    assert worker.failure.result(PATIENCE) is error


def test_neither_an_error_in_a_step_nor_close_is_a_failure_of_the_device(worker, rig):
    with mock.patch.object(rig.runner, "forward", side_effect=MemoryError):
        assert isinstance(submit(worker, [1], 1)[1].next().error, MemoryError)
    worker.close()
    assert not worker.failure.done()


def test_the_counts_are_up_to_date_when_an_output_is_given(worker, rig):
    seen, call = queue.SimpleQueue(), Call()
    requests = [sampling_request(random_tokens(130, seed), 3, call) for seed in range(4)]
    worker.submit({request: lambda _: seen.put(worker.stats) for request in requests})
    first, *_, last = (seen.get(timeout=PATIENCE) for _ in range(4 * 3))
    assert (first.running, first.waiting, first.used_pages) == (3, 1, 3 * 2)
    assert last[:6] == (0, 0, 0, 0, rig.state.num_pages - rig.state.kv_cache.free_pages, rig.state.num_pages)
    assert last.cached_pages >= 4 * 2
