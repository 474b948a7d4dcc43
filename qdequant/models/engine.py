"""Drives all of a model's open calls together, one step ahead of the tokens that the host has seen."""

import collections
import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from qdequant.device import Backend
from qdequant.models.decoder import Decoder
from qdequant.models.jobs import Call, Job
from qdequant.models.runner import Drawn, Runner
from qdequant.models.scheduler import Scheduler
from qdequant.models.seats import Seats
from qdequant.models.steps import Share


class _Flight(NamedTuple):
    """A step that may still be running."""

    drawing: list[tuple[Job, Call]]
    drawn: Drawn


class Engine:
    def __init__(self, backend: Backend, decoder: Decoder, seats: Seats) -> None:
        self._driver, self._seats = backend.driver, seats
        self._runner, self._scheduler = Runner(backend, decoder, seats), Scheduler(seats)
        self._calls: set[Call] = set()
        self._flight: _Flight | None = None
        self._is_torn = False

    def scope(self) -> contextlib.AbstractContextManager[object]:
        """Makes the model's GPU current."""
        return self._driver.scope(None, self._runner.drawn)

    @contextlib.contextmanager
    def running(self, jobs: list[Job]) -> Iterator[Call]:
        """The collector may end this in the middle of a step, so the jobs are only marked, for the next one to free."""
        call = Call(jobs)
        try:
            self._calls.add(call)
            yield call
        finally:
            self._calls.discard(call)
            for job in jobs:
                job.is_over = True

    def advance(self, call: Call) -> None:
        """Starts a step, and then hands out the tokens of the one before."""
        with self.scope():
            if self._driver.is_capturing():
                raise RuntimeError("a Model cannot be captured in a CUDA graph: it makes its own")
            if self._is_torn:
                self._start_over()
            self._is_torn = True
            earlier, self._flight = self._flight, self._start_step(call)
            if earlier:
                for (job, owner), token in zip(earlier.drawing, earlier.drawn().tolist(), strict=False):
                    _deliver(job, owner, token)
            self._is_torn = False

    def _start_step(self, call: Call) -> _Flight | None:
        places = self._scheduler.seated
        shares = [
            Share(job, places[job].seat, job.fed, rows, draws=bool(job.order) and rows == job.rows_left)
            for job, rows in self._scheduler.next_shares(call).items()
        ]
        if not shares:
            return None
        drawn = self._runner.run(shares)
        for job, _, _, rows, draws in shares:
            job.fed, job.awaited = job.fed + rows, job.awaited + draws
            if job.logits is not None and not job.rows_left:
                job.is_over, job.logits = True, None
        drawing = [(share.job, places[share.job].call) for share in shares if share.draws]
        return _Flight(drawing, drawn) if drawing else None

    def _start_over(self) -> None:
        """After a step that an error or Ctrl-C cut short. The calls that are still open read their tokens again."""
        self._seats.leave_all()
        self._scheduler, self._flight = Scheduler(self._seats), None
        for call in list(self._calls):
            for job in call.jobs:
                job.awaited, job.is_over = 0, job.is_over or job.is_prefix or job.is_complete
            call.waiting = collections.deque(call.jobs)


def _deliver(job: Job, call: Call, token: int) -> None:
    """The news comes first: should Ctrl-C strike between, news without a token does no harm."""
    assert job.order
    job.awaited -= 1
    if job.is_over:
        return
    if token not in job.order.stop:
        call.news.append(job)
        job.tokens.append(token)
    job.is_over = token in job.order.stop or job.is_complete
