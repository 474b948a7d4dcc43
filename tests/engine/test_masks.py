"""When masks are made, who waits for a slow one, and whom a failing one ends."""

import threading
import weakref

import pytest

from qdequant.models.engine import mask_threads, masks
from qdequant.models.engine.mask_threads import MaskThreads
from qdequant.models.engine.masks import MAX_WAITS
from qdequant.models.engine.request import Call
from qdequant.models.engine.worker import Worker
from tests.engine.constraints import GrammarError, HashingConstraint, Rules
from tests.engine.fakes import BACKEND, MAIN_KINDS, Rig, random_tokens, reply_alone, sampling_request
from tests.engine.faults import at_each_line, raising
from tests.engine.test_worker import PATIENCE, Inbox


def test_masks_are_made_between_a_forward_pass_and_its_sampler():
    rig, order = Rig("full"), []
    rig.submit([[1, 2, 3]], 9, rules=Rules())
    rig.step(2)
    for name in "forward", "sample":
        setattr(rig.runner, name, noting(order, name, getattr(rig.runner, name)))
    rig.threads.start = noting(order, "mask", rig.threads.start)
    rig.engine._take_token = noting(order, "token", rig.engine._take_token)
    rig.step(2)
    assert order == ["forward", "token", "mask", "sample"] * 2


def test_a_steps_tokens_are_given_while_the_next_ones_masks_are_made():
    rig = Rig("full")
    rig.submit([[1, 2, 3]], 9, rules=Rules())
    rig.step(2)
    (output,) = rig.engine.step()
    assert output.token is not None
    assert rig.threads.is_busy


def noting(order, name, function):
    return lambda *arguments: order.append(name) or function(*arguments)


def test_once_no_request_is_constrained_no_step_asks_about_masks():
    rig, files = Rig("full"), set()
    rig.submit([[1, 2]], 30)
    rig.submit([[3, 4]], 30)
    rig.submit([[5, 6]], 2, rules=Rules())
    rig.step(8)
    with at_each_line(lambda frame: files.add(frame.f_code.co_filename)):
        rig.step(3)
    assert rig.steps[-1] == [1, 1]
    assert not files & {masks.__file__, mask_threads.__file__}


def test_a_quick_constraint_has_a_row_in_every_step_after_its_first_mask():
    rig = Rig("full")
    requests = rig.submit([[1, 2]], 9) + rig.submit([[3, 4, 5, 6]], 8, rules=Rules())
    rig.run()
    rig.check(requests)
    assert rig.steps == [[2, 3], *[[1, 1]] * 8]


def test_a_call_by_itself_has_the_same_steps_however_slow_its_masks():
    def steps(delays):
        rig = Rig("full", slots=2)
        rig.complete([[1, 2], [3, 4, 5], [6]], 5, rules=Rules(delays=delays))
        return rig.steps

    assert steps((0,)) == steps((3, 0, 4 * MAX_WAITS))


@pytest.mark.parametrize("kind", MAIN_KINDS)
@pytest.mark.parametrize(
    ("delays", "preemptions", "most_waits"),
    [((30, *[0] * 9), 0, 0), ((0, 0, 30, 30, 30), 1, MAX_WAITS), ((3,), 0, 2 * 3)],
    ids=["compiling", "suddenly", "always a little"],
)
def test_a_slow_request_sits_steps_out(kind, delays, preemptions, most_waits):
    rig = Rig(kind)
    (other,) = rig.submit([[1, 2]], 60, rules=Rules())
    (slow,) = rig.submit([random_tokens(40, 0)], 8, rules=Rules(delays=delays))
    rig.step(60 + 2 + most_waits)
    rig.check([other])
    rig.run()
    rig.check([slow])
    assert rig.engine.stats().preemptions == preemptions


def test_late_masks_that_hold_up_no_other_call_are_waited_for():
    rig, rules = Rig("full", slots=2), Rules(delays=(0, 0, 4 * MAX_WAITS))
    requests = [rig.submit([[first]], 3, rules=rules)[0] for first in range(2)] + rig.submit([[5]], 3)
    rig.run()
    rig.check(requests)
    assert rig.engine.stats().preemptions == 0


def test_a_request_whose_masks_are_quick_again_rejoins_every_step():
    rig = Rig("full")
    rig.submit([[1, 2]], 200)
    rig.submit([[3, 4]], 100, rules=Rules(delays=(0, 3, 3, *[0] * 100)))
    rig.step(100)
    assert [1] in rig.steps[4:20]
    assert rig.steps[-20:] == [[1, 1]] * 20


def test_quick_masks_are_made_in_one_call_and_a_slow_one_is_singled_out():
    rig = Rig("full")
    requests = [rig.submit([[first]], 40, rules=Rules(is_batched=True))[0] for first in range(3)]
    requests += rig.submit([[3]], 40, rules=Rules(delays=(0, 0, 0, *[1] * 40), is_batched=True))
    rig.step(20)
    assert rig.threads.sizes[:10] == [1, 1, 1, 1, 4, 4, 4, 1, 1, 1]
    assert set(rig.threads.sizes[-6:]) == {1, 3}
    rig.run()
    rig.check(requests)


@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize(("ending", "error"), [("complete", None), ("error", GrammarError), ("nothing", ValueError)])
def test_the_end_of_a_constraint_ends_only_its_request_and_frees_it(ending, error, is_batched):
    rig, rules = Rig("recurrent"), Rules(3, ending, is_batched=is_batched)
    others = rig.submit([[1, 2]], 9) + rig.submit([[3]], 9, rules=Rules(is_batched=is_batched))
    (request,) = rig.submit([[4, 5]], 9, rules=rules)
    constraint = weakref.ref(request.constraint)
    rig.run()
    rig.check(others)
    assert rig.reply(request) == reply_alone(rig.layers, [4, 5], 9, rules=rules)
    last = rig.outputs.pop(request)[-1]
    assert (last.finish_reason, last.error and type(last.error)) == (None if error else "stop", error)
    assert rig.num_rows <= 2 + 1 + 2 + 8 + 8 + 4  # nothing was computed again
    assert ending == "error" or constraint() is None  # an error's traceback keeps it


def test_an_error_just_before_a_mask_is_started_leaves_no_request_waiting_for_it():
    rig = Rig("full")
    rig.submit([[3, 4]], 5)  # which gets the error
    rig.submit([[5, 6]], 50)  # which keeps the engine from pausing
    (request,) = rig.submit([[1, 2]], 5, rules=Rules())
    with raising(MemoryError(), lambda frame: frame.f_code.co_name == "must_wait" and rig.engine._masks._latest):
        rig.step()
    rig.step(10)
    rig.check([request])


class Stuck(HashingConstraint):
    """Its second mask takes until the test lets it go on."""

    def __init__(self):
        super().__init__(Rules())
        self.is_stuck, self.may_go_on = threading.Event(), threading.Event()

    def mask_after(self, tokens):
        if self.num_masks == 1:
            self.is_stuck.set()
            self.may_go_on.wait()
        return super().mask_after(tokens)


def test_more_stuck_masks_than_threads_hold_up_no_other_call_and_no_close():
    before = set(threading.enumerate())
    rig, call, constraints = Rig("full", slots=8, threads=MaskThreads()), Call(), [Stuck() for _ in range(6)]
    stuck = {sampling_request([1, 2], 4, call): Inbox() for _ in constraints}
    for request, constraint in zip(stuck, constraints, strict=True):
        request.constraint = constraint
    worker = Worker(BACKEND, rig.engine, None)
    worker.submit(stuck)
    assert all(constraint.is_stuck.wait(PATIENCE) for constraint in constraints)
    worker.submit({sampling_request([3], 20, Call(), rules=Rules()): (other := Inbox())})
    assert other.reply() == reply_alone(rig.layers, [3], 20, rules=Rules())

    (cancelled, first), *rest = stuck.items()
    worker.cancel([cancelled])
    assert first.until_last()[-1].finish_reason == "cancelled"
    for constraint in constraints[1:]:
        constraint.may_go_on.set()
    assert [inbox.reply() for _, inbox in rest] == [reply_alone(rig.layers, [1, 2], 4, rules=Rules())] * 5
    worker.close(PATIENCE)
    assert not worker._thread.is_alive()
    constraints[0].may_go_on.set()
    for thread in set(threading.enumerate()) - before:
        thread.join(PATIENCE)
        assert not thread.is_alive()
