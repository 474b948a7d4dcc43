"""Which masks a request gets for its drafts, and how their time is judged."""

import math
from types import SimpleNamespace

import pytest

from qdequant.models.engine import mask_threads
from qdequant.models.engine.mask_threads import MaskBatch, MaskJob
from qdequant.models.engine.masks import Masks
from qdequant.models.engine.request import Call
from tests.engine.constraints import HashingConstraint, Rules, SteppedThreads, tokens_of
from tests.engine.fakes import sampling_request

RULES = Rules(is_batched=True)


def legal_drafts(request, count, choice=0):
    reply = list(request.tokens[request.num_prompt_tokens :])
    for _ in range(count):
        reply.append(RULES.allowed_after(reply)[choice])
    return reply[len(reply) - count :]


def check(job, request, drafts):
    reply = list(request.tokens[request.num_prompt_tokens :])
    expected = [RULES.allowed_after(reply + drafts[:count]) for count in range(len(drafts) + 1)]
    assert list(map(tokens_of, job.result)) == expected


def test_a_request_gains_any_number_of_tokens_between_its_jobs():
    masks = Masks(threads := SteppedThreads())
    requests = [sampling_request([1, 2], 99, Call(), rules=RULES) for _ in range(3)]
    for count in range(8):
        drafts = {request: legal_drafts(request, count, choice) for choice, request in enumerate(requests[1:])}
        jobs = masks.jobs_of(requests, drafts)
        threads.tick()
        for request, job in jobs.items():
            check(job, request, drafts.get(request, []))
            request.tokens.extend(legal_drafts(request, 1 + len(drafts.get(request, ()))))
    assert threads.sizes == [1, 1, 1, *[3] * 7]


@pytest.mark.parametrize("is_done", [False, True])
@pytest.mark.parametrize("earlier", [None, 0, 1], ids=["ahead", "the same drafts", "other drafts"])
def test_a_job_that_a_request_has_already_gives_no_mask_of_other_drafts(earlier, is_done):
    masks, request = Masks(threads := SteppedThreads()), sampling_request([1, 2], 9, Call(), rules=RULES)
    if earlier is None:
        assert masks.must_wait(request)
    else:
        masks.jobs_of([request], {request: legal_drafts(request, 3, earlier)})
    if is_done:
        threads.tick()
    (job,) = masks.jobs_of([request], {request: (drafts := legal_drafts(request, 3))}).values()
    threads.tick()
    check(job, request, drafts if earlier == 0 else [])
    assert request.constraint.num_masks == 1


class Timed(HashingConstraint):
    """Each mask moves a clock on, and so does going back."""

    def __init__(self, clock, mask_seconds):
        super().__init__(RULES)
        self.clock, self.mask_seconds = clock, mask_seconds

    def masks_after(self, tokens, drafts, seconds):
        masks = super().masks_after(tokens, drafts[: int(min(seconds / self.mask_seconds, 7))], seconds)
        self.clock.now += self.mask_seconds * (len(masks) + (len(masks) > 1))
        return masks


def run_timed(monkeypatch, mask_seconds, hurry):
    """Four requests with seven drafts a step. Gives the calls, the last job's masks, and whether they sit out."""
    clock, calls = SimpleNamespace(now=0), []
    clock.perf_counter = clock.thread_time = lambda: clock.now
    monkeypatch.setattr(mask_threads, "time", clock)
    masks = Masks(SimpleNamespace(start=lambda work: calls.append(work.run())))
    requests = [sampling_request([1, 2], 99, Call()) for _ in range(4)]
    for request in requests:
        request.constraint, request.num_pending = Timed(clock, mask_seconds), 1
    for _ in range(20):
        jobs = masks.jobs_of(requests, {request: legal_drafts(request, 7) for request in requests}, hurry)
        for request in requests:
            request.tokens.extend(legal_drafts(request, 1))
    return len(calls), len(jobs[request].result), masks.must_wait(request)


@pytest.mark.parametrize(
    ("mask_seconds", "hurry", "expected"),
    [
        (0.00014, True, (4 + 19, 8, False)),
        (0.00095, True, (80, 2, False)),
        (0.00095, False, (80, 8, False)),
        (0.002, True, (80, 1, True)),
        (0.0012, False, (80, 8, True)),
    ],
)
def test_time_is_judged_by_the_mask(mask_seconds, hurry, expected, monkeypatch):
    assert run_timed(monkeypatch, mask_seconds, hurry) == expected


def test_a_job_that_a_batch_gives_no_masks_is_made_alone_after_the_others_are_done():
    (token, *_), seen = RULES.allowed_after([]), []
    jobs = [MaskJob(HashingConstraint(RULES), [token], (), math.inf) for _ in range(2)]

    def fill(work):
        _, second = (constraint.masks_after(tokens, drafts, math.inf) for constraint, tokens, drafts in work)
        alone = jobs[0].constraint.masks_after
        jobs[0].constraint.masks_after = lambda *arguments: seen.append(jobs[1].is_done) or alone(*arguments)
        return [[], second]

    MaskBatch(fill, jobs).run()
    assert seen == [True]
    assert [tokens_of(*job.result) for job in jobs] == [RULES.allowed_after([token])] * 2
