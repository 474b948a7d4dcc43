"""Constraints without a grammar, and threads for their masks that keep time by the engine's steps."""

import math
import sys
import zlib
from collections import Counter
from typing import NamedTuple

import numpy as np

VOCABULARY = 50_000
SECONDS_PER_STEP = 0.005


class GrammarError(Exception):
    pass


class Rules(NamedTuple):
    """Allows three tokens that depend on the whole reply, so a token that is skipped or taken twice shows."""

    length: int = 1000
    ending: str = "complete"
    """What comes after that many tokens: "complete", "error" or "nothing", which is an empty mask."""
    delays: tuple = (0,)
    """The steps that each mask takes, in turn."""
    is_batched: bool = False

    def allowed_after(self, reply):
        if len(reply) == self.length:
            return []
        return sorted({zlib.crc32(np.array([*reply, salt], np.int32)) % VOCABULARY for salt in range(3)})


def fill_together(work):
    results = []
    for constraint, tokens, drafts in work:
        try:
            results.append(constraint.masks_after(tokens, drafts, math.inf))
        except GrammarError as error:
            results.append(error)
    return results


class HashingConstraint:
    def __init__(self, rules):
        self.rules, self.reply, self.num_masks = rules, [], 0
        self.parallel_fill = fill_together if rules.is_batched else None

    @property
    def next_delay(self):
        return self.rules.delays[self.num_masks % len(self.rules.delays)]

    def mask_after(self, tokens):
        self.reply += tokens
        self.num_masks += 1
        if len(self.reply) == self.rules.length and self.rules.ending != "nothing":
            if self.rules.ending == "error":
                raise GrammarError
            return None
        return mask_of(self.rules.allowed_after(self.reply), VOCABULARY)

    def masks_after(self, tokens, drafts, seconds):
        if (first := self.mask_after(tokens)) is None:
            return None
        masks, reply = [first], list(self.reply)
        for draft in drafts:
            if draft not in self.rules.allowed_after(reply) or len(reply) + 1 == self.rules.length:
                break
            reply.append(draft)
            masks.append(mask_of(self.rules.allowed_after(reply), VOCABULARY))
        return masks


def mask_of(tokens, vocab_size):
    bits = np.zeros(-(-vocab_size // 32) * 32, bool)
    bits[tokens] = True
    return np.packbits(bits, bitorder="little").tobytes()


def tokens_of(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").view(bool)).tolist()


def _members(job):
    return getattr(job, "jobs", [job])


def _delay_of(job):
    return max(each.constraint.next_delay for each in _members(job))


class SteppedThreads:
    """Stands in for `MaskThreads`, so that no test depends on the machine's load."""

    def __init__(self):
        self._steps_left = Counter()
        self.sizes = []
        """How many masks each call has made."""

    @property
    def is_busy(self):
        return bool(self._steps_left)

    def start(self, job, is_slow=False):
        self._steps_left.setdefault(job, _delay_of(job))

    def wait(self, jobs, seconds):
        self._run_due()
        return all(job.is_done for job in jobs)

    def restart(self, jobs):
        started = {each for job in self._steps_left for each in _members(job)}
        for job in jobs:
            if job not in started:
                self.start(job)

    def close(self):
        pass

    def tick(self):
        self._steps_left.subtract(list(self._steps_left))
        self._run_due()

    def _run_due(self):
        tracer = sys.gettrace()
        sys.settrace(None)  # the faults that tests raise are for the engine's own thread
        for job in [job for job, left in self._steps_left.items() if left <= 0]:
            seconds, members = (
                _delay_of(job) * SECONDS_PER_STEP,
                [each for each in _members(job) if not each.is_started],
            )
            job.run()
            self.sizes.append(len(members))
            for each in members:
                each.seconds = seconds / each.batch_masks
            del self._steps_left[job]
        sys.settrace(tracer)
