"""Chooses how many drafts a step verifies: as many as promise the most tokens for its time.

That depends only on the requests and on a model of time, never on a clock, so the same call takes the same steps.
"""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from qdequant.models.engine.request import DraftRecord, EngineRequest
from qdequant.models.engine.shapes import DRAFT_LENGTHS, MAX_HEAD_ROWS, padded

FEWEST_NAMED_DRAFTS = 3
"""What a drafter that was asked for by name makes however few are accepted, where a step has room for that."""

# The time of a step, in units of a one-row step's, fitted to an H100's with llama-8b and qwen3-30b-a3b.
_SECOND_ROW_TIME, _ROW_TIME = 0.1, 0.02
_EXPERTS_TIME = 0.16
"""To read as many more experts as one token picks."""
_FETCH_TIME = 8
"""To fetch those from the host. Derived: the bus has a fiftieth of memory's speed."""
_MASK_TIME = 0.01
"""The host's, for a draft of a request with a grammar."""
_LEAST_GAIN = 1.03
_LEAST_CHANCE = 0.1
"""Less than this pays for no row."""

_FIRST_RECORDS = {"mtp": (0.7, 2), "draft": (0.9, 8)}
"""The rate that is assumed, and how many trials it counts for. A model pays only at a high one, and gets one chance."""
_MEMORY, _IDLE_MEMORY = 0.95, 0.995
"""What is left of the trials after a step with drafts, and after one without. So a poor drafter is tried again."""
_EVEN_MATCH = 4
"""After a match of this length, the next token of n-grams is taken to be as likely right as wrong."""
_MAX_IDLE_STEPS = 8
"""A draft model stops following a request that has had no drafts for so long."""


class DraftCosts(NamedTuple):
    kind: Literal["ngram", "mtp", "draft"]
    pass_time: float = 0
    """Of one pass of its layers and head, over one of the target's."""
    num_experts: int = 0
    experts_per_token: int = 0
    """The target's."""
    miss_rate: float = 0
    """The share of its picks that must be fetched from the host."""


class DraftLengths:
    def __init__(self, costs: DraftCosts, is_named: bool) -> None:
        self._costs, self._is_named = costs, is_named

    def choose(self, room: Mapping[EngineRequest, int]) -> dict[EngineRequest, int]:
        """`room` has all the step's requests, with the most drafts that each can take. Those with none are left out."""
        chances = {
            request: chance
            for request, most in room.items()
            if most and not request.drafts.is_abandoned
            if (chance := self._chances(request.drafts))[0] >= _LEAST_CHANCE or self._is_named
        }
        if not chances and self._costs.kind == "ngram":  # as in most steps
            return {}
        best, best_speed = dict[EngineRequest, int](), _LEAST_GAIN * len(room) / self._time(len(room), 0)
        for length in DRAFT_LENGTHS if chances else ():
            drafts = {request: min(length, room[request]) for request in chances}
            if (rows := len(room) + sum(drafts.values())) > MAX_HEAD_ROWS:
                break
            accepted = sum(_expected(*chances[request], count) for request, count in drafts.items())
            masks = sum(count for request, count in drafts.items() if request.constraint is not None)
            speed = (len(room) + accepted) / (self._time(rows, length) + masks * _MASK_TIME)
            if speed > best_speed or (self._is_named and length <= FEWEST_NAMED_DRAFTS):
                best, best_speed = drafts, speed
        if self._costs.kind != "ngram":
            self._age(request.drafts for request, most in room.items() if most and request not in best)
        return best

    def _age(self, idle: Iterable[DraftRecord]) -> None:
        for record in idle:
            record.hits, record.trials = record.hits * _IDLE_MEMORY, record.trials * _IDLE_MEMORY
            record.idle_steps += 1
            if self._costs.kind == "draft" and not self._is_named and record.idle_steps >= _MAX_IDLE_STEPS:
                record.is_abandoned = True

    def _chances(self, record: DraftRecord) -> tuple[float, float]:
        """That the first draft is accepted, and that each further one is."""
        if self._costs.kind == "ngram":
            rate = record.match_length / (record.match_length + _EVEN_MATCH)
            return rate * rate, rate  # the match is a step old
        first_rate, first_trials = _FIRST_RECORDS[self._costs.kind]
        rate = (record.hits + first_rate * first_trials) / (record.trials + first_trials)
        return rate, rate

    def _time(self, rows: int, drafts: int) -> float:
        kind, pass_time, experts, picks, miss_rate = self._costs
        dense = 1 + _SECOND_ROW_TIME * (rows > 1) + _ROW_TIME * padded(rows)
        picked = experts * (1 - (1 - picks / experts) ** rows) / picks if experts else 1
        passes = drafts + (drafts > 0 and kind == "draft")  # which observes by a whole pass
        return dense * (1 + passes * pass_time) + _EXPERTS_TIME * (picked - 1) + _FETCH_TIME * miss_rate * picked


def note_outcome(record: DraftRecord, num_drafts: int, num_accepted: int) -> None:
    """The drafts after the first that was rejected were never tried."""
    record.hits = record.hits * _MEMORY + num_accepted
    record.trials = record.trials * _MEMORY + min(num_accepted + 1, num_drafts)
    record.num_drafted, record.idle_steps = record.num_drafted + num_drafts, 0


def _expected(first_chance: float, rate: float, count: int) -> float:
    return first_chance * (1 - rate**count) / (1 - rate)
