"""Decides which rows each step runs. It sees only jobs, seats and numbers of pages.

A prefix is read once, in a seat of its own, and its heirs start as copies of that. So a sequence is only ever copied
at its end, which is the one place where a recurrent state, a window and a ring all allow it.
"""

import collections
from collections.abc import Iterable

from qdequant.models.jobs import Job
from qdequant.models.seats import PAGE_SIZE, Seats
from qdequant.sizes import ceil_div

STEP_ROWS = 4096
STEP_ROWS_BESIDE_DECODING = 1024
"""Fewer, so that a long prompt does not hold up the tokens of the others."""

Shares = dict[Job, int]
"""The rows of each job in a step, those with one row first."""


class Scheduler:
    def __init__(self, seats: Seats) -> None:
        self._seats = seats
        self._waiting: collections.deque[Job] = collections.deque()
        self._seated: dict[Job, int] = {}
        """The oldest first."""

    def submit(self, jobs: Iterable[Job]) -> None:
        self._waiting.extend(jobs)

    def seat_of(self, job: Job) -> int:
        return self._seated[job]

    def next_shares(self) -> Shares:
        """Empty if all that is left waits for a token to be drawn."""
        for job in [job for job in self._seated if job.is_over or (job.order and job.length == job.longest)]:
            self._seats.leave(self._seated.pop(job))
        while self._waiting and (self._waiting[0].is_over or self._start(self._waiting[0])):
            self._waiting.popleft()
        while self._pages_left_after(shares := self._share_out()) < 0:
            self._evict()
        return shares

    def _start(self, job: Job) -> bool:
        prefix = job.prefix if job.prefix and not job.prefix.is_over else None
        if job.awaited or (prefix and prefix.rows_left):
            return False
        inherits = prefix is not None and prefix.heirs == 1
        if not self._has_room(job, prefix, inherits):
            if any(other.rows_left for other in self._seated):
                return False
            for other in [other for other in self._seated if other is not prefix]:  # only prefixes are in the way
                self._drop_prefix(other)
            inherits = inherits or not self._has_room(job, prefix, inherits)
        job.fed, job.prefix = prefix.length if prefix else 0, None
        if prefix and inherits:
            self._seated[job], prefix.is_over = self._seated.pop(prefix), True
        elif prefix:
            self._seated[job], prefix.heirs = self._seats.take(self._seated[prefix]), prefix.heirs - 1
        else:
            self._seated[job] = self._seats.take()
        return True

    def _has_room(self, job: Job, prefix: Job | None, inherits: bool) -> bool:
        """For its whole prompt, beside those of the others."""
        if self._seats.are_all_taken and not inherits:
            return False
        pages = ceil_div(job.length, PAGE_SIZE) - (prefix.length // PAGE_SIZE if prefix else 0)
        return pages <= self._pages_left_after({other: other.rows_left for other in self._seated if other.rows_left})

    def _pages_left_after(self, shares: Shares) -> int:
        return self._seats.pages_left_after({self._seated[job]: rows for job, rows in shares.items()})

    def _share_out(self) -> Shares:
        shares = {job: 1 for job in self._seated if job.rows_left == 1}
        room = STEP_ROWS_BESIDE_DECODING - len(shares) % STEP_ROWS_BESIDE_DECODING if shares else STEP_ROWS
        for job in self._seated:
            if job.rows_left > 1 and room > 1:
                shares[job] = min(job.rows_left, room)
                room -= shares[job]
        return shares

    def _evict(self) -> None:
        """A prefix goes first, and else the youngest job, which later reads all its tokens again."""
        if prefixes := [job for job in self._seated if job.is_prefix]:
            self._drop_prefix(prefixes[-1])
        else:
            job, seat = self._seated.popitem()
            self._seats.leave(seat)
            self._waiting.appendleft(job)

    def _drop_prefix(self, prefix: Job) -> None:
        """Its heirs will start from nothing."""
        prefix.is_over = True
        self._seats.leave(self._seated.pop(prefix))
