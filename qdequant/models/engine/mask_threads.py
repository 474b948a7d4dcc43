"""The threads that make masks, so that the engine's own never waits for a grammar longer than it chooses to.

They are daemons, unlike a `ThreadPoolExecutor`'s, which takes no more work once the main thread has ended.
"""

import queue
import threading
import time
from collections.abc import Iterable, Sequence

from qdequant.models.engine.request import Constraint, Mask, ParallelFill

_POOL_THREADS = 4
_MAX_SHARE_SECONDS = 0.005
"""Only the wall clock can time a batch, and a pause of the whole process is not its jobs' fault."""

MaskResult = Sequence[Mask] | BaseException | None


class MaskJob:
    """One call of a constraint. It may be handed to several threads, and the first to claim it runs it."""

    def __init__(
        self, constraint: Constraint, tokens: Sequence[int], drafts: Sequence[int], max_seconds: float
    ) -> None:
        self.constraint, self.tokens, self.drafts, self._max_seconds = constraint, tokens, drafts, max_seconds
        self._claim, self._unfinished = threading.Lock(), threading.Lock()
        self._unfinished.acquire()
        self.is_done = False
        self.has_other_drafts = False
        """Whether the step that now asks for it has other drafts, and so gets only the first mask."""
        self._result: MaskResult = None
        self.num_masks = self.batch_masks = 1
        """How many masks it made, and how many its batch did."""
        self.seconds = 0.0
        """What one of its masks took, on average."""

    @property
    def result(self) -> MaskResult:
        """What the constraint's `masks_after` returned or raised."""
        result = self._result
        return result[:1] if self.has_other_drafts and isinstance(result, Sequence) else result

    @property
    def is_started(self) -> bool:
        return self._claim.locked()

    def claim(self) -> bool:
        return self._claim.acquire(blocking=False)

    def run(self) -> None:
        if self.claim():
            self.call(self.tokens)

    def call(self, tokens: Sequence[int]) -> None:
        """For the thread that has claimed it."""
        start, own_start = time.perf_counter(), time.thread_time()
        result: MaskResult
        try:
            result = self.constraint.masks_after(tokens, self.drafts, self._max_seconds)
        except BaseException as error:
            result = error
        # The first clock also counts waits for the GIL, and on some systems the second moves in long ticks.
        seconds, count = min(time.perf_counter() - start, time.thread_time() - own_start), _count_masks(result)
        self.finish(result, seconds / count, count, count)

    def finish(self, result: MaskResult, seconds: float, num_masks: int, batch_masks: int) -> None:
        self._result, self.seconds, self.num_masks, self.batch_masks = result, seconds, num_masks, batch_masks
        self.is_done = True
        self._unfinished.release()

    def wait(self, seconds: float) -> bool:
        return self.is_done or self._unfinished.acquire(timeout=max(seconds, 0))


class MaskBatch:
    """Jobs that run in one call. Each alone would have to win the GIL back, which takes about as long as a mask."""

    def __init__(self, fill: ParallelFill, jobs: list[MaskJob]) -> None:
        self._fill, self.jobs = fill, jobs

    def run(self) -> None:
        jobs, start = [job for job in self.jobs if job.claim()], time.perf_counter()
        if not jobs:
            return
        results: Sequence[MaskResult]
        try:
            results = self._fill([(job.constraint, job.tokens, job.drafts) for job in jobs])
        except BaseException as error:
            results = [error] * len(jobs)
        seconds, counts, slow = time.perf_counter() - start, list(map(_count_masks, results)), []
        total = sum(counts)
        for job, result, count in zip(jobs, results, counts, strict=True):
            if result is None or result:
                job.finish(result, min(seconds / total, _MAX_SHARE_SECONDS / count), count, total)
            else:
                slow.append(job)
        for job in slow:
            job.call(())


class MaskThreads:
    """A small pool for quick jobs, which is started on first use, and a thread of its own for each slow one."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[MaskJob | MaskBatch | None] | None = None

    def start(self, job: MaskJob | MaskBatch, is_slow: bool = False) -> None:
        if is_slow:
            threading.Thread(target=job.run, name="qdequant-slow-mask", daemon=True).start()
            return
        if self._queue is None:
            self._queue = queue.SimpleQueue()
            for _ in range(_POOL_THREADS):
                threading.Thread(target=_serve, args=(self._queue,), name="qdequant-masks", daemon=True).start()
        self._queue.put(job)

    def wait(self, jobs: Sequence[MaskJob], seconds: float) -> bool:
        """Whether all are done within that time. It looks at the last first, and so seldom has to sleep twice."""
        deadline = time.perf_counter() + seconds
        return all(job.wait(deadline - time.perf_counter()) for job in reversed(jobs))

    def restart(self, jobs: Iterable[MaskJob]) -> None:
        """Gives those jobs a new pool. The old one's threads end when they are through."""
        self.close()
        for job in jobs:
            self.start(job)

    def close(self) -> None:
        old, self._queue = self._queue, None
        if old is not None:
            for _ in range(_POOL_THREADS):
                old.put(None)


def _count_masks(result: MaskResult) -> int:
    """Going back after drafts costs about as much as a mask, and so counts as one."""
    return 1 if result is None or isinstance(result, BaseException) or len(result) < 2 else len(result) + 1


def _serve(jobs: queue.SimpleQueue[MaskJob | MaskBatch | None]) -> None:
    while job := jobs.get():
        job.run()
        del job  # or an idle thread would keep a grammar's memory
