"""Turns requests into steps and steps into outputs, one step ahead of the tokens that the host has seen."""

import itertools
import time
import traceback
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qdequant.models.engine.batch import Batch, batch_of
from qdequant.models.engine.mask_threads import MaskJob, MaskThreads
from qdequant.models.engine.masks import MAX_WAITS, Masks
from qdequant.models.engine.request import EngineRequest, FinishReason, Mask, Output, ScheduledRequest, Status
from qdequant.models.engine.runner import Hidden, PendingSamples, Runner
from qdequant.models.engine.samples import NO_TOKEN_LEFT, NOT_FINITE, REJECTED
from qdequant.models.engine.scheduler import Scheduler
from qdequant.models.engine.state import StateStore
from qdequant.models.engine.stats import EngineStats

_STATS_SECONDS = 0.1
"""While the same number of requests run, their pages are counted no more often than this."""


class PendingStep(NamedTuple):
    """A step that is launched, and may still be running."""

    scheduled: list[ScheduledRequest]
    samples: PendingSamples
    has_drafts: bool
    late: Container[EngineRequest] = ()
    """The requests whose rows were sampled without their masks, and so do not count."""


@dataclass
class UnsampledStep:
    """A step whose forward pass is launched, and whose sampler waits for the masks of `constrained`."""

    scheduled: list[ScheduledRequest]
    batch: Batch
    hidden: Hidden
    constrained: dict[EngineRequest, slice]
    """Each with the rows of its drafts."""
    num_waits: int = 0
    """How often it has held up a call whose own masks were there."""


class Engine:
    """One thread owns it. Every request that it is given ends with an output that says so, whatever goes wrong.

    It raises only if the device is past use.
    """

    def __init__(
        self,
        state: StateStore,
        runner: Runner,
        new_scheduler: Callable[[StateStore], Scheduler],
        mask_threads: MaskThreads | None = None,
    ) -> None:
        self._state, self._runner, self._new_scheduler = state, runner, new_scheduler
        self._scheduler = new_scheduler(state)
        self._requests: dict[EngineRequest, None] = {}
        """The unfinished ones, in order of arrival. All else can be made anew from these."""
        self._pending: PendingStep | None = None
        self._unsampled: UnsampledStep | None = None
        self._masks = Masks(mask_threads or MaskThreads())
        self._outputs: list[Output] = []
        self._suspects: Sequence[EngineRequest] = ()
        """The requests that an error would now end."""
        self._stats, self._stats_time = EngineStats(0, 0, 0, 0, 0, state.num_pages), 0.0

    @property
    def has_work(self) -> bool:
        return bool(self._requests or self._pending or self._unsampled or self._outputs)

    def stats(self) -> EngineStats:
        waiting = self._scheduler.waiting.num_requests
        counts = len(self._requests) - waiting, waiting, self._scheduler.num_preemptions
        if counts != self._stats[:3] or not self._requests or time.monotonic() > self._stats_time + _STATS_SECONDS:
            pages = self._scheduler.count_pages()
            lookups = self._runner.expert_lookups(waits=not self._requests)
            self._stats = EngineStats(*counts, *pages, self._state.num_pages, *lookups)
            self._stats_time = time.monotonic()
        return self._stats

    def add_request(self, request: EngineRequest) -> None:
        self._requests[request] = None
        self._scheduler.add(request)
        if request.constraint is not None:
            self._masks.requests.add(request)

    def abort(self, request: EngineRequest) -> None:
        """Frees the request's slot at once. Does nothing if it has ended."""
        if request in self._requests:
            self._guarded(lambda: self._finish(Output(request, finish_reason="cancelled")), [request])

    def step(self) -> list[Output]:
        """Launches a step, and then waits for the one before. It never waits long for a mask, but returns."""
        self._guarded(self._step, self._scheduler.running[-1:])
        return self.take_outputs()

    def prepare(self) -> bool:
        """Does a little of what later steps would wait for. False if nothing is left to do."""
        try:
            return self._runner.record_ahead()
        except MemoryError:  # a step that needs the graph tries again, and has a request to tell
            return False

    def take_outputs(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def close(self) -> None:
        """Lets go of the weights and the state, since an error that a reader keeps also keeps the engine."""
        self._masks.close()
        del self._state, self._runner, self._scheduler, self._pending, self._unsampled

    def _guarded(self, work: Callable[[], None], suspects: Sequence[EngineRequest]) -> None:
        self._suspects = suspects
        try:
            work()
        except BaseException as error:
            self._start_over(error)
        self._suspects = ()

    def _step(self) -> None:
        if not self._unsampled:
            earlier, self._pending = self._pending, self._launch()
            if earlier:
                self._suspects = _suspects_in(earlier.scheduled)
                self._collect(earlier)
            elif not (self._pending or self._unsampled):
                self._masks.pause()
            if self._unsampled and self._outputs:  # which the readers get while the masks are made
                self._mask_jobs(self._unsampled)
                return
        if self._unsampled:
            self._sample_with_masks(self._unsampled)

    def _launch(self) -> PendingStep | None:
        """A step with masks is left unsampled, since they depend on the tokens of the step before."""
        # A call by itself waits for its masks, so that its steps, and with them its bits, do not depend on timing.
        may_sit_out = self._masks.requests and self._scheduler.has_several_calls
        if not (scheduled := self._scheduler.schedule(self._masks.must_wait if may_sit_out else None)):
            return None
        self._suspects = _suspects_in(scheduled)
        batch = batch_of(scheduled)
        hidden = self._runner.forward(batch)
        request, start, num_rows, num_outputs, *_ = scheduled[0]
        if request.logits is not None:  # which has a step to itself
            first = num_rows - num_outputs
            self._runner.write_logits(hidden, first, request.logits[start + first : start + num_rows])
        pending = None
        if batch.num_masks:
            constrained = {
                part.request: slice(row + 1, row + 1 + part.num_drafts)
                for part, row in zip(scheduled, batch.entries[:, 0].tolist(), strict=True)
                if part.num_outputs and part.request.constraint is not None
            }
            self._unsampled = UnsampledStep(scheduled, batch, hidden, constrained)
        else:
            pending = PendingStep(scheduled, self._runner.sample(hidden, batch), batch.max_drafts > 0)
        self._scheduler.advance(scheduled)
        return pending

    def _mask_jobs(self, step: UnsampledStep) -> dict[EngineRequest, MaskJob]:
        self._suspects = _suspects_in(step.scheduled)
        requests = [each for each in step.constrained if each.status is not Status.FINISHED]
        if step.hidden.tokens is None:
            return self._masks.jobs_of(requests)
        tokens = step.hidden.tokens().tolist()
        drafts = {request: tokens[rows] for request, rows in step.constrained.items()}
        return self._masks.jobs_of(requests, drafts, hurry=self._scheduler.has_several_calls)

    def _sample_with_masks(self, step: UnsampledStep) -> None:
        """Leaves the step as it is if masks are still to be waited for."""
        jobs = self._mask_jobs(step)
        if not self._masks.wait(list(jobs.values())):
            late_calls = {request.call for request, job in jobs.items() if not job.is_done}
            step.num_waits += self._scheduler.could_serve_others_than(late_calls)
            if step.num_waits < MAX_WAITS:
                return
        masks, late = dict[EngineRequest, Sequence[Mask]](), set()
        for request, job in jobs.items():
            self._suspects = (request,)
            if not job.is_done:  # its row is computed, and only preemption takes a row back
                late.add(request)
                self._scheduler.preempt(request, keep_state=True)
            elif job.result is None:
                self._finish(Output(request, finish_reason="stop"))
            elif isinstance(job.result, BaseException):
                self._finish(Output(request, error=job.result))
            else:
                masks[request] = job.result
        self._suspects = _suspects_in(step.scheduled)
        by_row = [
            mask
            for request, drafts in step.constrained.items()
            for mask in _for_each_row(masks.get(request, ()), 1 + drafts.stop - drafts.start)
        ]
        samples = self._runner.sample(step.hidden, step.batch, by_row)
        self._pending, self._unsampled = PendingStep(step.scheduled, samples, step.batch.max_drafts > 0, late), None

    def _collect(self, step: PendingStep) -> None:
        samples, row = step.samples(), 0
        tokens, match_lengths = samples["token"].tolist(), samples["match_length"].tolist()
        if step.has_drafts and NOT_FINITE in tokens and self._blame_drafts(step.scheduled, tokens):
            self._recompute()
            return
        for part in step.scheduled:
            request = part.request
            self._suspects = (request,)
            request.num_pending -= part.num_outputs
            if request.logits is not None:
                self._take_logits(request, part.num_outputs)
                continue
            rows = range(row, row + part.num_outputs + part.num_drafts)
            row = rows.stop
            if request in step.late or not rows:
                continue
            request.drafts.match_length = match_lengths[rows[0]]
            if step.has_drafts:
                rows = rows[: len(rows) - tokens[rows.start : rows.stop].count(REJECTED)]
                self._scheduler.verify(part, num_accepted=len(rows) - 1)
            for own in rows:
                if request.status is not Status.FINISHED:
                    request.drafts.num_accepted += step.has_drafts and own > rows[0]
                    self._take_token(request, tokens[own], None if request.params.logprobs is None else samples[own])

    def _blame_drafts(self, scheduled: list[ScheduledRequest], tokens: list[int]) -> bool:
        """A NaN in a draft's row spreads to the rows before it. Such a request goes on without drafts."""
        first_rows = itertools.accumulate((1 + part.num_drafts for part in scheduled), initial=0)
        spoiled = [part for part, row in zip(scheduled, first_rows, strict=False) if tokens[row] == NOT_FINITE]
        blamed = [part.request for part in spoiled if part.num_drafts]
        for request in blamed:
            request.drafts.is_abandoned = True
        return bool(blamed)

    def _take_logits(self, request: EngineRequest, num_rows: int) -> None:
        request.num_outputs += num_rows
        if request.num_outputs == request.end and request.status is not Status.FINISHED:
            self._finish(Output(request, finish_reason="length"))

    def _take_token(self, request: EngineRequest, token: int, sample: np.void | None) -> None:
        if token == NOT_FINITE:
            self._finish(Output(request, error=_not_finite(request)), keep_state=False)
            self._scheduler.prefixes.cache.clear()  # a NaN may have spread to earlier rows, which others would copy
            return
        if token == NO_TOKEN_LEFT:
            self._finish(Output(request, error=_no_token_left(request)), keep_state=False)
            return
        request.num_outputs += 1
        if request.samples:
            request.tokens.append(token)
        if token in request.params.stop_tokens:
            self._finish(Output(request, finish_reason="stop"))
            return
        reason: FinishReason | None = (
            "length" if request.first_output_row + request.num_outputs == request.end else None
        )
        output = Output(request, token, *_logprobs(sample, request.params.logprobs), reason)
        if reason:
            self._finish(output)
        else:
            self._outputs.append(output)

    def _finish(self, output: Output, keep_state: bool = True) -> None:
        self._scheduler.finish(output.request, keep_state)
        self._outputs.append(output)
        self._masks.forget(output.request)
        del self._requests[output.request]

    def _start_over(self, error: BaseException) -> None:
        """Ends the suspects with the error. The others lose their state, and compute their tokens again."""
        traceback.clear_frames(error.__traceback__)  # whoever keeps the error must not keep the step's arrays
        for request in self._suspects or list(self._requests)[:1]:  # someone must go, or the error might recur for ever
            if request in self._requests:
                del self._requests[request]
                request.reset(Status.FINISHED)
                self._masks.forget(request)
                self._outputs.append(Output(request, error=error))
        self._recompute()

    def _recompute(self) -> None:
        """Drops all state, and all steps that are launched."""
        self._state.free_all()
        num_preemptions = self._scheduler.num_preemptions
        self._scheduler, self._pending, self._unsampled = self._new_scheduler(self._state), None, None
        self._scheduler.num_preemptions = num_preemptions
        self._masks.start_over()
        for request in self._requests:
            request.num_pending = 0
            self._scheduler.add(request)


def _suspects_in(scheduled: list[ScheduledRequest]) -> list[EngineRequest]:
    """A prefill needs the most memory, so a step's prefills are blamed before its decoding rows."""
    has_prefill = scheduled[-1].num_rows > 1
    return [part.request for part in scheduled if part.num_rows > 1 or not has_prefill]


def _for_each_row(masks: Sequence[Mask], num_rows: int) -> list[Mask | None]:
    """The rows past the last mask get None, and so no token."""
    return [masks[row] if row < len(masks) else None for row in range(num_rows)]


def _logprobs(sample: np.void | None, count: int | None) -> tuple[float | None, dict[int, float] | None]:
    if sample is None:
        return None, None
    top = zip(sample["top_tokens"][:count].tolist(), sample["top_logprobs"][:count].tolist(), strict=True)
    return float(sample["logprob"]), dict(top)


def _no_token_left(request: EngineRequest) -> ValueError:
    return ValueError(
        f"no token is left for place {request.num_outputs} of the reply to prompt {request.prompt_index}: "
        "all that the schema or grammar allows there are banned by logit_bias, or are stop tokens that come too early"
    )


def _not_finite(request: EngineRequest) -> FloatingPointError:
    return FloatingPointError(
        f"the logits of prompt {request.prompt_index} are not finite: the file has such weights, "
        "or its queries, keys or values pass float16's range, which too strong an adapter can also cause"
    )
