"""Decides which rows each step runs. It sees only jobs, seats and numbers of pages.

A prefix is read once, in a seat of its own, and its heirs start as copies of that. So a sequence is only ever copied
at its end, which is the one place where a recurrent state, a window and a ring all allow it.
"""

from typing import NamedTuple

from qdequant.models.jobs import Call, Job
from qdequant.models.seats import PAGE_SIZE, Seats
from qdequant.sizes import ceil_div

STEP_ROWS = 4096
STEP_ROWS_BESIDE_DECODING = 1024
"""Fewer, so that a long prompt does not hold up the tokens of the others."""

Shares = dict[Job, int]
"""The rows of each job in a step, those with one row first."""


class Place(NamedTuple):
    seat: int
    call: Call


class Scheduler:
    def __init__(self, seats: Seats) -> None:
        self._seats = seats
        self.seated: dict[Job, Place] = {}
        """The oldest first."""

    def next_shares(self, call: Call) -> Shares:
        """Jobs start only for the call that is waited for. Empty if all that is left waits for a token to be drawn."""
        for job in [job for job in self.seated if job.is_over or (job.order and job.length == job.longest)]:
            self._seats.leave(self.seated.pop(job).seat)
        if call.waiting:
            self._make_way(call)
            self._admit(call)
        while self._pages_left_after(shares := self._share_out()) < 0:
            self._evict()
        return shares

    def _make_way(self, call: Call) -> None:
        """A new call does not wait for others, which nobody may be reading. Nor does any wait for idle prefixes."""
        first = call.waiting[0]
        while self.seated and not first.is_over and not self._fits(first, self._spare_pages()):
            if not call.has_started:
                self._evict()
            elif any(job.rows_left for job in self.seated):
                return
            else:  # its own prefix goes last
                self._drop_prefix(max(self.seated, key=lambda job: job is not first.prefix))

    def _admit(self, call: Call) -> None:
        """In order. Heirs whose prefix is still unread are passed over, and seats are kept for them."""
        passed_over: list[Job] = []
        pages = self._spare_pages()
        while call.waiting and (not passed_over or len(passed_over) < self._seats.free):
            job = call.waiting[0]
            if job.is_over:
                pass
            elif job.live_prefix and job.live_prefix.rows_left:
                passed_over.append(job)
            elif self._fits(job, pages):
                pages -= _own_pages(job)
                self._start(job, call)
            else:
                break
            call.waiting.popleft()
        call.waiting.extendleft(reversed(passed_over))

    def _fits(self, job: Job, pages: int) -> bool:
        return (self._seats.free > 0 or _inherits_seat(job)) and _own_pages(job) <= pages

    def _start(self, job: Job, call: Call) -> None:
        prefix, call.has_started = job.live_prefix, True
        if prefix is None:
            seat = self._seats.take()
        elif _inherits_seat(job):
            seat, prefix.is_over = self.seated.pop(prefix).seat, True
        else:
            seat, prefix.heirs = self._seats.take(self.seated[prefix].seat), prefix.heirs - 1
        job.fed, self.seated[job] = prefix.length if prefix else 0, Place(seat, call)

    def _spare_pages(self) -> int:
        """Once all the prompts that have started are read."""
        return self._pages_left_after({job: job.rows_left for job in self.seated if job.rows_left})

    def _pages_left_after(self, shares: Shares) -> int:
        return self._seats.pages_left_after({self.seated[job].seat: rows for job, rows in shares.items()})

    def _share_out(self) -> Shares:
        shares = {job: 1 for job in self.seated if job.rows_left == 1}
        room = STEP_ROWS_BESIDE_DECODING - len(shares) % STEP_ROWS_BESIDE_DECODING if shares else STEP_ROWS
        for job in self.seated:
            if job.rows_left > 1 and room > 1:
                shares[job] = min(job.rows_left, room)
                room -= shares[job]
        return shares

    def _evict(self) -> None:
        """The youngest job later reads its tokens again. Prefixes stay for as long as a job can run beside them."""
        prefixes, others = ([job for job in self.seated if job.is_prefix == wanted] for wanted in (True, False))
        if prefixes and len(others) < 2:
            self._drop_prefix(prefixes[-1])
            return
        seat, call = self.seated.pop(job := others[-1])
        self._seats.leave(seat)
        call.waiting.appendleft(job)
        if prefix := job.live_prefix:
            prefix.heirs += 1

    def _drop_prefix(self, prefix: Job) -> None:
        """Its heirs will start from nothing."""
        prefix.is_over = True
        self._seats.leave(self.seated.pop(prefix).seat)


def _inherits_seat(job: Job) -> bool:
    return job.live_prefix is not None and job.live_prefix.heirs == 1


def _own_pages(job: Job) -> int:
    return ceil_div(job.length, PAGE_SIZE) - (job.live_prefix.length // PAGE_SIZE if job.live_prefix else 0)
