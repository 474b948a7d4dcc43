"""Turns requests into steps and steps into outputs, one step ahead of the tokens that the host has seen."""

import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from qdequant.models.engine.batch import batch_of
from qdequant.models.engine.request import EngineRequest, FinishReason, Output, ScheduledRequest, Status
from qdequant.models.engine.runner import PendingSamples, Runner
from qdequant.models.engine.sampler import NOT_FINITE
from qdequant.models.engine.scheduler import Scheduler
from qdequant.models.engine.state import StateStore


class PendingStep(NamedTuple):
    """A step that is launched, and may still be running."""

    scheduled: list[ScheduledRequest]
    samples: PendingSamples


class Engine:
    """One thread owns it. Every request that it is given ends with an output that says so, whatever goes wrong.

    It raises only if the device is past use.
    """

    def __init__(self, state: StateStore, runner: Runner, new_scheduler: Callable[[StateStore], Scheduler]) -> None:
        self._state, self._runner, self._new_scheduler = state, runner, new_scheduler
        self._scheduler = new_scheduler(state)
        self._requests: dict[EngineRequest, None] = {}
        """The unfinished ones, in order of arrival. All else can be made anew from these."""
        self._pending: PendingStep | None = None
        self._outputs: list[Output] = []
        self._suspects: Sequence[EngineRequest] = ()
        """The requests that an error would now end."""

    @property
    def has_work(self) -> bool:
        return bool(self._requests or self._pending or self._outputs)

    def add_request(self, request: EngineRequest) -> None:
        self._requests[request] = None
        self._scheduler.add(request)

    def abort(self, request: EngineRequest) -> None:
        """Frees the request's slot at once. Does nothing if it has ended."""
        if request in self._requests:
            self._guarded(lambda: self._finish(Output(request, finish_reason="cancelled")), [request])

    def step(self) -> list[Output]:
        """Launches a step, and then waits for the one before."""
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
        del self._state, self._runner, self._scheduler, self._pending

    def _guarded(self, work: Callable[[], None], suspects: Sequence[EngineRequest]) -> None:
        self._suspects = suspects
        try:
            work()
        except BaseException as error:
            self._start_over(error)
        self._suspects = ()

    def _step(self) -> None:
        earlier, self._pending = self._pending, self._launch()
        if earlier:
            self._suspects = _suspects_in(earlier.scheduled)
            self._collect(earlier.scheduled, earlier.samples())

    def _launch(self) -> PendingStep | None:
        if not (scheduled := self._scheduler.schedule()):
            return None
        self._suspects = _suspects_in(scheduled)
        batch = batch_of(scheduled)
        hidden = self._runner.forward(batch)
        request, start, num_rows, num_outputs, *_ = scheduled[0]
        if request.logits is not None:  # which has a step to itself
            first = num_rows - num_outputs
            self._runner.write_logits(hidden, first, request.logits[start + first : start + num_rows])
        samples = self._runner.sample(hidden, batch)
        self._scheduler.advance(scheduled)
        return PendingStep(scheduled, samples)

    def _collect(self, scheduled: list[ScheduledRequest], samples: npt.NDArray[np.void]) -> None:
        tokens, row = samples["token"].tolist(), 0
        for request, _, _, num_outputs, _, _ in scheduled:
            self._suspects = (request,)
            request.num_pending -= num_outputs
            if request.logits is not None:
                self._take_logits(request, num_outputs)
                continue
            for own in range(row, row + num_outputs):
                if request.status is not Status.FINISHED:
                    self._take_token(request, tokens[own], None if request.params.logprobs is None else samples[own])
            row += num_outputs

    def _take_logits(self, request: EngineRequest, num_rows: int) -> None:
        request.num_outputs += num_rows
        if request.num_outputs == request.end and request.status is not Status.FINISHED:
            self._finish(Output(request, finish_reason="length"))

    def _take_token(self, request: EngineRequest, token: int, sample: np.void | None) -> None:
        if token == NOT_FINITE:
            self._finish(Output(request, error=_not_finite(request)), keep_state=False)
            self._scheduler.prefixes.cache.clear()  # a NaN may have spread to earlier rows, which others would copy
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
        del self._requests[output.request]

    def _start_over(self, error: BaseException) -> None:
        """Ends the suspects with the error. The others lose their state, and compute their tokens again."""
        traceback.clear_frames(error.__traceback__)  # whoever keeps the error must not keep the step's arrays
        self._state.free_all()
        for request in self._suspects or list(self._requests)[:1]:  # someone must go, or the error might recur for ever
            if request in self._requests:
                del self._requests[request]
                request.reset(Status.FINISHED)
                self._outputs.append(Output(request, error=error))
        self._scheduler, self._pending = self._new_scheduler(self._state), None
        for request in self._requests:
            request.num_pending = 0
            self._scheduler.add(request)


def _suspects_in(scheduled: list[ScheduledRequest]) -> list[EngineRequest]:
    """A prefill needs the most memory, so a step's prefills are blamed before its decoding rows."""
    has_prefill = scheduled[-1].num_rows > 1
    return [part.request for part in scheduled if part.num_rows > 1 or not has_prefill]


def _logprobs(sample: np.void | None, count: int | None) -> tuple[float | None, dict[int, float] | None]:
    if sample is None:
        return None, None
    top = zip(sample["top_tokens"][:count].tolist(), sample["top_logprobs"][:count].tolist(), strict=True)
    return float(sample["logprob"]), dict(top)


def _not_finite(request: EngineRequest) -> FloatingPointError:
    return FloatingPointError(
        f"the logits of prompt {request.prompt_index} are not finite: the file has such weights, "
        "or its queries, keys or values pass float16's range"
    )
