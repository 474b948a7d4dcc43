"""Has each constrained request's next mask made, and says which requests a step should not count on.

A mask is usually made while the forward pass of its row runs, and the step waits for it. A request whose masks are slow
sits steps out instead, until its mask is there. So does one at its first mask, for which its grammar is compiled.
"""

from collections.abc import Sequence
from typing import NamedTuple

from qdequant.models.engine.mask_threads import MaskJob, MaskThreads
from qdequant.models.engine.request import EngineRequest

_WAIT_SECONDS = 0.005
MAX_WAITS = 5
"""A step then goes on without its late masks. By counting waits, a pause of the whole process makes none late."""
_FREE_SECONDS, _MAX_DEBT, _DEBT_IF_LATE = 0.001, 0.02, 0.1
"""What a mask takes beyond the first is a debt, which quick ones pay back. Past the second, its request is slow."""


class _Latest(NamedTuple):
    job: MaskJob
    num_tokens: int
    """The mask is for the token that follows so many."""
    debt: float
    """Of the masks before it."""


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

    def job_of(self, request: EngineRequest, is_slow: bool = False) -> MaskJob:
        """The job for the token that follows the request's, which is started if need be."""
        assert request.constraint is not None
        latest, num_tokens = self._latest.get(request), len(request.tokens)
        if latest and latest.num_tokens == num_tokens:
            return latest.job
        job = MaskJob(request.constraint, request.tokens[latest.num_tokens if latest else num_tokens :])
        self._latest[request] = _Latest(job, num_tokens, self._debt(request))
        self._threads.start(job, is_slow)
        return job

    def must_wait(self, request: EngineRequest) -> bool:
        """The scheduler's `MustWait`."""
        if request.constraint is None:
            return False
        if request.num_pending:
            return self._debt(request) > _MAX_DEBT
        return not self.job_of(request, is_slow=True).is_done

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

    def mark_late(self, request: EngineRequest) -> None:
        latest = self._latest[request]
        self._latest[request] = latest._replace(debt=latest.debt + _DEBT_IF_LATE)

    def start_over(self) -> None:
        """An error may have come between making a job and starting it."""
        self._threads.restart(latest.job for latest in self._latest.values() if not latest.job.is_started)

    def close(self) -> None:
        self._threads.close()
        self._latest.clear()

    def _debt(self, request: EngineRequest) -> float:
        latest = self._latest.get(request)
        if latest is None or latest.num_tokens == request.num_prompt_tokens:  # compiling does not recur
            return 0
        return max(latest.debt + latest.job.seconds - _FREE_SECONDS, 0)
