"""Has each constrained request's next masks made, and says which requests a step should not count on.

A mask is usually made while the forward pass of its row runs, and the step waits for it. A request whose masks are slow
sits steps out instead, until its mask is there. So does one at its first mask, for which its grammar is compiled.

A job makes a request's masks for one step: one, and one more for each draft. Its time is judged by the mask.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from qdequant.models.engine.mask_threads import MaskBatch, MaskJob, MaskThreads
from qdequant.models.engine.request import EngineRequest, ParallelFill

_WAIT_SECONDS = 0.005
MAX_WAITS = 5
"""A step then goes on without its late masks. By counting waits, a pause of the whole process makes none late."""
_FREE_SECONDS, _MAX_DEBT = 0.001, 0.015
"""What a mask takes beyond the first is a debt, which quick ones pay back. Past the second, its request is slow."""
_QUICK_SECONDS = 0.0005
_USUAL_SECONDS, _BATCH_SLACK_SECONDS = 0.0001, 0.002
"""After a mask that was not quick, or a batch past its slack, the next is made alone, which shows whose time it was."""
_DRAFT_SECONDS = 0.001
"""A job that is made alone goes on to no further draft once its masks have taken so long."""


class _Latest(NamedTuple):
    job: MaskJob
    num_tokens: int
    """Its first mask is for the token that follows so many."""
    debt: float
    """Of the jobs before it."""


class Masks:
    """A mask depends only on its request's tokens, so it outlives preemption and the engine's starting over."""

    def __init__(self, threads: MaskThreads) -> None:
        self._threads, self._latest = threads, dict[EngineRequest, _Latest]()
        self.requests = set[EngineRequest]()
        """The unfinished ones that have a constraint."""

    def forget(self, request: EngineRequest) -> None:
        if request.constraint is not None:
            self.requests.discard(request)
            self._latest.pop(request, None)
            request.constraint = None  # which may be large, and a reader may keep the request

    def jobs_of(
        self, requests: Sequence[EngineRequest], drafts: Mapping[EngineRequest, Sequence[int]] = {}, hurry: bool = True
    ) -> dict[EngineRequest, MaskJob]:
        """The jobs for the tokens that follow the requests' and their drafts, which are started if need be.

        A request that has its job already, but with other drafts, gets only the first mask. So does one whose masks
        are slow, unless `hurry` is false, with which the number of masks does not depend on timing.
        """
        batches = collections.defaultdict[ParallelFill | None, list[MaskJob]](list)
        seconds = _DRAFT_SECONDS if hurry else math.inf
        for request in requests:
            latest, own = self._latest.get(request), tuple(drafts[request]) if request in drafts else ()
            if job := self._new_job(request, own, seconds):
                batches[job.constraint.parallel_fill if latest and _was_quick(latest.job) else None].append(job)
            elif latest:
                latest.job.has_other_drafts = latest.job.drafts != own
        for fill, jobs in batches.items():
            for work in [MaskBatch(fill, jobs)] if fill and len(jobs) > 1 else jobs:
                self._threads.start(work)
        return {request: self._latest[request].job for request in requests}

    def must_wait(self, request: EngineRequest) -> bool:
        """The scheduler's `MustWait`."""
        if request.constraint is None:
            return False
        if request.num_pending:
            return _debt(request, self._latest.get(request)) > _MAX_DEBT
        if job := self._new_job(request):
            self._threads.start(job, is_slow=True)
        return not self._latest[request].job.is_done

    def wait(self, jobs: Sequence[MaskJob]) -> bool:
        """Waits a moment, and says whether all are done."""
        if self._threads.wait(jobs, _WAIT_SECONDS):
            return True
        if stuck := [job for job in jobs if not job.is_started]:  # behind slow ones
            self._threads.restart(stuck)
        return False

    def pause(self) -> None:
        """Waits a moment for a mask, if any is being made."""
        self.wait([latest.job for latest in self._latest.values() if not latest.job.is_done][-1:])

    def start_over(self) -> None:
        """An error may have come between making a job and starting it."""
        self._threads.restart(latest.job for latest in self._latest.values() if not latest.job.is_started)

    def close(self) -> None:
        self._threads.close()
        self._latest.clear()

    def _new_job(self, request: EngineRequest, drafts: Sequence[int] = (), seconds: float = 0) -> MaskJob | None:
        """None if the request has the job for its next token already."""
        assert request.constraint is not None
        latest, num_tokens = self._latest.get(request), len(request.tokens)
        if latest and latest.num_tokens == num_tokens:
            return None
        assert latest is None or latest.job.is_done  # since the new tokens were sampled with its masks
        job = MaskJob(
            request.constraint, request.tokens[latest.num_tokens if latest else num_tokens :], drafts, seconds
        )
        self._latest[request] = _Latest(job, num_tokens, _debt(request, latest))
        return job


def _debt(request: EngineRequest, latest: _Latest | None) -> float:
    if latest is None or latest.num_tokens == request.num_prompt_tokens:  # compiling does not recur
        return 0
    job = latest.job
    return max(latest.debt + job.num_masks * (job.seconds - _FREE_SECONDS), 0)


def _was_quick(job: MaskJob) -> bool:
    return job.seconds < min(_QUICK_SECONDS, _USUAL_SECONDS + _BATCH_SLACK_SECONDS / job.batch_masks)
