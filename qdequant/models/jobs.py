"""What the scheduler runs: prompts, and the prefixes that several of them share."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from qdequant.device import Array
from qdequant.models.sampling import NOT_FINITE, Sampling

LEAST_SHARED = 64
"""A shorter prefix is not worth the step that it costs."""


@dataclass(frozen=True, eq=False)
class Order:
    """What one call of `generate` asks for all its prompts."""

    sampling: Sampling
    stop: frozenset[int]


@dataclass(eq=False, slots=True)
class Job:
    """One with an `order` generates, one with `logits` fills those, and one with neither is a prefix."""

    tokens: list[int]
    order: Order | None = None
    index: int = 0
    given: int = 0
    """The tokens that the caller has: the prompt, and those that it was given since."""
    longest: int = 0
    """The length at which it stops generating."""
    logits: Array = None
    prefix: "Job | None" = None
    heirs: int = 0
    """The jobs that have this as their prefix, and have not started."""
    fed: int = 0
    """The positions that its seat holds."""
    awaited: int = 0
    """Tokens that are being drawn, and that the host has not seen."""
    is_over: bool = False

    @property
    def length(self) -> int:
        return len(self.tokens) + self.awaited

    @property
    def rows_left(self) -> int:
        return self.length - self.fed

    @property
    def is_prefix(self) -> bool:
        return self.order is None and self.logits is None

    @property
    def is_complete(self) -> bool:
        return len(self.tokens) == self.longest or self.tokens[-1] == NOT_FINITE

    @property
    def live_prefix(self) -> "Job | None":
        return None if self.prefix is None or self.prefix.is_over else self.prefix


class Call:
    """The jobs of one call of `generate` or `logits`."""

    def __init__(self, jobs: list[Job]) -> None:
        self.jobs, self.waiting = jobs, collections.deque(jobs)
        self.news: collections.deque[Job] = collections.deque()
        """A job for each token that was drawn."""
        self.has_started = False


def with_prefixes(prompts: Sequence[Job]) -> list[Job]:
    """The prompts, and a job for each prefix that some of them share, in the order to start them.

    A prefix is followed by all that begins with it, so that few are held at a time. Otherwise the order is theirs.
    """
    ordered = sorted(prompts, key=lambda job: job.tokens)
    shared = [_shared_length(a.tokens, b.tokens) for a, b in itertools.pairwise(ordered)]
    jobs: list[Job] = []
    unvisited = _branches(ordered, shared, range(len(ordered)), None)
    while unvisited:
        job, members = unvisited.pop()
        jobs.append(job)
        if job.is_prefix:
            unvisited += _branches(ordered, shared, members, job)
    return jobs


def _branches(ordered: list[Job], shared: list[int], members: range, prefix: Job | None) -> list[tuple[Job, range]]:
    """The jobs that directly follow the prefix, each with the prompts that it leads to. The first to start is last."""
    branches = []
    for run in _runs(shared, members, LEAST_SHARED + (prefix.length if prefix else 0)):
        job = ordered[run.start]
        if len(run) > 1:
            first = min(ordered[member].index for member in run)
            job = Job(job.tokens[: min(shared[run.start : run.stop - 1])], index=first)
        job.prefix = prefix
        branches.append((job, run))
    if prefix:
        prefix.heirs = len(branches)
    return sorted(branches, key=lambda branch: -branch[0].index)


def _runs(shared: list[int], members: range, least: int) -> Iterator[range]:
    """Of neighbours that share at least so many tokens."""
    starts = [member for member in members if member == members.start or shared[member - 1] < least]
    return itertools.starmap(range, itertools.pairwise([*starts, members.stop]))


def _shared_length(first: list[int], second: list[int]) -> int:
    """Each keeps its last token, whose logits it needs."""
    most = min(len(first), len(second)) - 1
    if first[:LEAST_SHARED] != second[:LEAST_SHARED]:
        return 0
    differences = np.flatnonzero(np.not_equal(first[:most], second[:most]))
    return int(differences[0]) if differences.size else most
