"""The replies on which speculation is timed, and the checks that they had the drafts that a figure claims.

The weights are random, so no draft should be accepted. Each cycle of drafting and verifying then gives one token.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest import mock

import qdequant
from benchmarks.serve_work import SAMPLING
from benchmarks.shaped_models import fresh_prompt

Speculate = Literal["auto", "mtp", "ngram"] | None

MTP_DRAFTS = 3
_MOST_ACCEPTED = 0.02
"""The share of a reply that may be drafts that were right by chance."""
_UNVERIFIED_STEPS = 2
_SPARE_POSITIONS = 256
"""For each sequence's drafts, and the rest of its last page."""


def named_drafts(count: int) -> AbstractContextManager[object]:
    """Within it, a drafter that was named makes so many drafts a step while none are accepted."""
    return mock.patch("qdequant.models.engine.draft_lengths.FEWEST_NAMED_DRAFTS", count)


class Timing(NamedTuple):
    """How long some tokens took, and the drafts behind them."""

    seconds: float
    tokens: int
    drafted: int
    accepted: int

    @property
    def cycles(self) -> int:
        return self.tokens - self.accepted

    @property
    def cycle_ms(self) -> float:
        return 1e3 * self.seconds / self.cycles

    @property
    def speed(self) -> float:
        """Tokens a second."""
        return self.tokens / self.seconds

    def check_rejected(self) -> None:
        if self.accepted > (most := int(_MOST_ACCEPTED * self.tokens)):
            raise RuntimeError(f"at most {most} of {self.tokens} tokens may be accepted drafts, found {self.accepted}")

    def check_drafts(self, drafts: int) -> None:
        """A reply's last cycles draft only up to its end, and count the drafts of the step before as accepted.

        The host may also be some steps ahead at either end.
        """
        expected, slack = drafts * self.cycles, 2 * sum(range(drafts + 1)) + _UNVERIFIED_STEPS * drafts
        if abs(self.drafted - expected) > slack:
            raise RuntimeError(
                f"{self.cycles} cycles of {drafts} drafts must have {expected} ± {slack} in all, found {self.drafted}"
            )


@dataclass(frozen=True)
class Work:
    sampling: Mapping[str, Any]
    reply_tokens: int
    prompt_tokens: int = 512
    first_reply_tokens: int = 32
    """Of a run that bears the first uses, and does not count."""
    runs: int = 3

    @property
    def positions(self) -> int:
        return self.prompt_tokens + self.reply_tokens + _SPARE_POSITIONS

    def load(self, path: Path, speculate: Speculate, sequences: int = 1) -> qdequant.Model:
        return qdequant.Model(path, capacity=sequences * self.positions, max_sequences=sequences, speculate=speculate)

    def time_cycles(self, model: qdequant.Model, drafts: int) -> Timing:
        """One sequence, from its first token to its last. Without drafts, a cycle is a plain step."""

        def reply(length: int) -> Timing:
            request = model.submit(fresh_prompt(self.prompt_tokens), max_tokens=length, stop=(), **self.sampling)
            first, start = next(request), time.perf_counter()
            whole = request.result()
            seconds, tokens = time.perf_counter() - start, len(whole.tokens) - len(first.tokens)
            return Timing(seconds, tokens, whole.drafted_tokens, whole.accepted_tokens)

        return self.median(reply, drafts)

    def time_calls(self, model: qdequant.Model, sequences: int) -> Timing:
        """Whole calls of `complete`, with their prefills, and with whatever drafts the engine chooses."""

        def call(length: int) -> Timing:
            prompts, start = [fresh_prompt(self.prompt_tokens) for _ in range(sequences)], time.perf_counter()
            replies = model.complete(prompts, max_tokens=length, stop=(), **self.sampling)
            return Timing(
                time.perf_counter() - start,
                sum(len(reply.tokens) for reply in replies),
                sum(reply.drafted_tokens for reply in replies),
                sum(reply.accepted_tokens for reply in replies),
            )

        return self.median(call)

    def median(self, run: Callable[[int], Timing], drafts: int | None = None) -> Timing:
        """`run` takes a reply's length. Raises if drafts were accepted, or if a cycle did not have `drafts`."""
        run(self.first_reply_tokens)
        timings = [run(self.reply_tokens) for _ in range(self.runs)]
        for timing in timings:
            timing.check_rejected()
            if drafts is not None:
                timing.check_drafts(drafts)
        return sorted(timings, key=lambda timing: timing.cycle_ms)[self.runs // 2]


NGRAM_WORK = Work({"temperature": 1.0}, reply_tokens=256)
"""Nothing is cut, since random weights repeat their likeliest tokens, which n-grams would find."""
MTP_WORK = Work(SAMPLING, reply_tokens=128)
"""With cuts. Random weights' logits are nearly flat, so without any a drafter with the same noise would often agree."""
