"""Decides which rows each step computes. It sees only requests, slots and pages, and launches no kernel."""

import heapq
import itertools
import math
from collections.abc import Callable, Container

from qdequant.models.engine.draft_lengths import DraftLengths, note_outcome
from qdequant.models.engine.prefixes import Prefixes, Source
from qdequant.models.engine.request import Call, EngineRequest, ScheduledRequest, Status
from qdequant.models.engine.shapes import MAX_STEP_ROWS, Int8Steps
from qdequant.models.engine.state import PAGE_SIZE, StateStore, pages_for
from qdequant.models.engine.waiting import WaitingQueue
from qdequant.sizes import ceil_div, round_up

_LOOK_AHEAD = 32
"""So many waiting requests of a call are compared with one that starts, to find where they will branch from it."""
_CHEAP_ROWS, _SPREAD_STEPS = 256, 6

MustWait = Callable[[EngineRequest], bool]
"""Whether a running request cannot sample yet. It then gets only the rows that come before its next output."""


class Scheduler:
    """A request waits, runs in a slot, and gives that up when its last step is launched, or when it is preempted."""

    def __init__(
        self,
        state: StateStore,
        max_rows: int,
        max_rows_beside_decodes: int | None,
        max_scores_beside_decodes: int,
        draft_lengths: DraftLengths | None = None,
        int8: Int8Steps | None = None,
    ) -> None:
        """A step with decoding rows is kept shorter, so that a long prompt does not hold up their tokens.

        Its scores are those of one attention head: its prefill rows times the positions that they see. With None for
        its rows, it is as long as any.
        """
        self._state, self._max_rows, self._max_rows_beside_decodes = state, max_rows, max_rows_beside_decodes
        self._max_scores_beside_decodes, self._draft_lengths = max_scores_beside_decodes, draft_lengths
        self._int8, self.waiting = int8, WaitingQueue()
        self.prefixes = Prefixes(state, keeps_scores_exact=int8 is not None and not int8.include_scores)
        self.running: list[EngineRequest] = []
        """The oldest first."""
        self._free_slots = list(range(state.num_slots))
        """A heap, since the kernels of recurrent layers guess that the lowest are in use."""
        self._was_logits_turn = False
        self.num_preemptions = 0

    @property
    def has_several_calls(self) -> bool:
        calls = itertools.chain((request.call for request in self.running), self.waiting.calls())
        first = next(calls, None)
        return any(call is not first for call in calls)

    def could_serve_others_than(self, calls: Container[Call]) -> bool:
        """Whether a request of another call is running, or has a slot to start in."""
        waiting = self.waiting.calls() if self._free_slots else ()
        return any(call not in calls for call in itertools.chain((each.call for each in self.running), waiting))

    def count_pages(self) -> tuple[int, int]:
        """The pages that running requests hold, and those that only the prefix cache does."""
        taken = self._state.num_pages - self._state.kv_cache.free_pages
        used = min(len(self._held_pages()), taken)  # a page that lies behind its window counts as free
        return used, taken - used

    def add(self, request: EngineRequest) -> None:
        request.reset(Status.WAITING)
        self.waiting.append(request)

    def finish(self, request: EngineRequest, keep_state: bool = True) -> None:
        if request.status is Status.WAITING:
            self.waiting.remove(request)
        elif request.status is Status.RUNNING:
            self._release(request, keep_state)
        request.reset(Status.FINISHED)

    def schedule(self, must_wait: MustWait | None = None) -> list[ScheduledRequest]:
        """The next step, with its requests of one row first. Empty if all that is left is to wait."""
        self.prefixes.keep_checkpoints(self.running)
        for request in [request for request in self.running if request.num_computed_tokens == request.end]:
            self._release(request, keep_state=True)
            request.reset(Status.COMPUTED)
        self._start_followers()
        self._admit()
        rows = self._rows_that_fit(must_wait)
        self._was_logits_turn = any(request.logits is not None for request in rows)
        scheduled = [self.prefixes.with_snapshot(_scheduled(request, n)) for request, n in rows.items()]
        if drafts := self._drafts_that_fit(scheduled, may_sit_out=must_wait is not None):
            return [part._replace(num_drafts=drafts.get(part.request, 0)) for part in scheduled]
        if self._allows_int8([part for part in scheduled if part.num_rows > 1]):
            scheduled = [part._replace(allows_int8=part.num_rows > 1) for part in scheduled]
        return sorted(scheduled, key=lambda part: part.num_rows > 1)

    def advance(self, scheduled: list[ScheduledRequest]) -> None:
        """Takes note that the step is launched."""
        for part in scheduled:
            request = part.request
            request.num_computed_tokens += part.num_rows
            request.num_pending += part.num_outputs
            request.num_unverified += part.num_drafts
            request.num_to_replay, request.has_had_step, request.has_sampled = 0, True, part.num_outputs > 0
            request.is_rounded |= part.allows_int8
            if request.drafts.is_abandoned and request.num_observed_tokens is None:
                request.num_observed_tokens = part.start
            if part.snapshot_rows:
                self.prefixes.keep_snapshot(part)

    def verify(self, part: ScheduledRequest, num_accepted: int) -> None:
        """Takes note of how many of a step's drafts the device has accepted."""
        request = part.request
        if part.num_drafts and request.status is not Status.FINISHED:
            note_outcome(request.drafts, part.num_drafts, num_accepted)
        if request.status is Status.RUNNING:
            self._state.verify(request.slot, part.num_drafts - num_accepted)
            has_later_step = request.num_computed_tokens > len(request.tokens)
            request.num_to_replay = 0 if has_later_step else num_accepted
            request.num_computed_tokens += num_accepted
            request.num_unverified -= part.num_drafts

    def preempt(self, request: EngineRequest, keep_state: bool) -> None:
        """The request later computes its tokens again, as far as the prefix cache has lost them."""
        self._release(request, keep_state)
        request.reset(Status.WAITING)
        self.waiting.put_first(request)
        self.num_preemptions += 1

    def _start_followers(self) -> None:
        """Starts those whose leader has come far enough, or is gone."""
        for place, request in enumerate(self.running):
            if request.has_state:
                continue
            if not request.leader or request.leader.num_computed_tokens >= request.num_shared_tokens:
                self._start(request, self.prefixes.find_source(request, self.running[:place]))

    def _admit(self) -> None:
        """Starts waiting requests in their order. A preempted one must first see the token that it has pending."""
        while (request := self.waiting.first()) and not request.num_pending:
            while (source := self._source_if_room(request)) is None:
                if not self._make_way_for(request):
                    return
            self.waiting.remove(request)
            request.status, request.slot = Status.RUNNING, heapq.heappop(self._free_slots)
            request.call.has_started = True
            self.running.append(request)
            self._start(request, source)

    def _source_if_room(self, request: EngineRequest) -> Source | None:
        if not self._free_slots:
            return None
        source = self.prefixes.find_source(request, self.running)
        return source if self._fits(request, source) else None

    def _start(self, request: EngineRequest, source: Source) -> None:
        self.prefixes.start(request, source, self.waiting.upcoming(_LOOK_AHEAD))

    def _make_way_for(self, request: EngineRequest) -> bool:
        """A new call does not wait for suspended iterators, which nobody may ever resume."""
        if request.call.has_started or not request.call.is_awaited:
            return False
        if victim := next((other for other in reversed(self.running) if not other.call.is_awaited), None):
            self.preempt(victim, keep_state=True)
        return victim is not None

    def _fits(self, request: EngineRequest, source: Source) -> bool:
        """Whether the pages suffice for all the tokens that are known by now, once every snapshot is evicted."""
        state, everyone = self._state, [*self.running, request]
        if not self.running or sum(pages_for(each.num_tokens) for each in everyone) <= state.num_pages:
            return True
        held = self._held_pages()
        if source.match.length:
            held.update(state.page_ids(self.prefixes.cache.slot_of(source.match.key))[: source.length // PAGE_SIZE])
        needed = sum(map(_missing_pages, self.running)) + pages_for(request.num_tokens) - source.length // PAGE_SIZE
        return len(held) + needed <= state.num_pages

    def _held_pages(self) -> set[int]:
        return set(itertools.chain(*(self._state.page_ids(each.slot) for each in self.running if each.has_state)))

    def _rows_that_fit(self, must_wait: MustWait | None) -> dict[EngineRequest, int]:
        """Snapshots give up their pages first, and then the youngest requests."""
        while True:
            rows = self._share_rows(must_wait)
            if self._state.has_room({request.slot: count for request, count in rows.items()}):
                return rows
            if not self.prefixes.evict(self.running):
                self.preempt(self.running[-1], keep_state=False)

    def _share_rows(self, must_wait: MustWait | None) -> dict[EngineRequest, int]:
        started = (request for request in self.running if request.has_state and request.num_rows_left)
        ready = {request: self.prefixes.most_rows(request) for request in started}
        if must_wait:
            for request in filter(must_wait, ready):
                ready[request] = min(ready[request], request.next_output_row - request.num_computed_tokens)
            ready = {request: most for request, most in ready.items() if most}
        # `logits` gets steps of its own and of the usual length, so that its result depends neither on the others
        # nor on where the experts are. The others get every second step.
        if for_logits := [request for request in ready if request.logits is not None]:
            if len(for_logits) == len(ready) or not self._was_logits_turn:
                return {for_logits[0]: min(ready[for_logits[0]], self._max_rows, MAX_STEP_ROWS)}
            ready = {request: most for request, most in ready.items() if request.logits is None}
        if not (prefills := {request: most for request, most in ready.items() if most > 1}):
            return ready
        decodes = {request: 1 for request, most in ready.items() if most == 1}
        room = self._mixed_rows(len(decodes), prefills) - len(decodes) if decodes else self._max_rows
        return decodes | _share_among_prefills(prefills, room)

    def _allows_int8(self, prefills: list[ScheduledRequest]) -> bool:
        if not self._int8 or sum(part.num_rows for part in prefills) < self._int8.fewest_rows:
            return False
        return self._int8.include_scores or all(part.request.samples for part in prefills)

    def _drafts_that_fit(self, scheduled: list[ScheduledRequest], may_sit_out: bool) -> dict[EngineRequest, int]:
        """Only a step in which all requests sample has drafts. They may evict snapshots, but no request."""
        if not self._draft_lengths or not all(map(_is_decoding, scheduled)):
            return {}
        requests = [part.request for part in scheduled]
        room = {request: _room_for_drafts(request, may_sit_out) for request in requests}
        if drafts := self._draft_lengths.choose(room):
            while not self._state.has_room({request.slot: 1 + drafts.get(request, 0) for request in requests}):
                if not self.prefixes.evict(self.running):
                    return {}
        return drafts

    def _mixed_rows(self, num_decodes: int, prefills: dict[EngineRequest, int]) -> int:
        """The most rows of a step that has both kinds.

        A decoding step reads all the weights anyway, so its first prefill rows are the cheapest. While requests wait,
        throughput counts for more than any one first token, so prefills are spread over more steps.
        """
        if self._max_rows_beside_decodes is None:
            return max(self._max_rows, num_decodes + 1)
        start = max(request.num_computed_tokens for request in prefills)
        attended = math.isqrt(start**2 + 2 * self._max_scores_beside_decodes) - start  # rows that make so many scores
        rows = attended - _CHEAP_ROWS  # since they are rounded up below
        if self.waiting.first():
            rows = min(rows, sum(prefills.values()) // _SPREAD_STEPS)
        rows = round_up(num_decodes + max(rows, _CHEAP_ROWS // 2), _CHEAP_ROWS)
        return min(rows, round_up(num_decodes + 1, self._max_rows_beside_decodes))

    def _release(self, request: EngineRequest, keep_state: bool) -> None:
        if keep_state:
            self.prefixes.keep_end(request)
        self._state.free(request.slot)
        self.running.remove(request)
        heapq.heappush(self._free_slots, request.slot)
        for follower in self.running:
            if follower.leader is request:
                follower.leader = None


def _share_among_prefills(wanted: dict[EngineRequest, int], room: int) -> dict[EngineRequest, int]:
    """The shortest go first, but half of the room is kept for the oldest, so that they cannot starve it."""
    oldest, rows = next(iter(wanted)), dict.fromkeys(wanted, 0)
    rows[oldest] = min(wanted[oldest], ceil_div(room, 2))
    room -= rows[oldest]
    for request in sorted(wanted, key=wanted.__getitem__):
        more = min(wanted[request] - rows[request], room)
        rows[request], room = rows[request] + more, room - more
    return {request: count for request, count in rows.items() if count}


def _scheduled(request: EngineRequest, num_rows: int) -> ScheduledRequest:
    start = request.num_computed_tokens
    return ScheduledRequest(request, start, num_rows, max(start + num_rows - request.next_output_row, 0))


def _is_decoding(part: ScheduledRequest) -> bool:
    return part.num_rows == part.num_outputs == 1 and part.request.samples


def _room_for_drafts(request: EngineRequest, may_sit_out: bool) -> int:
    """None before the request has sampled in its slot, nor beside a mask that was made ahead without any."""
    has_mask_ahead = may_sit_out and request.constraint is not None and not request.num_pending
    return request.num_rows_left - 1 if request.has_sampled and not has_mask_ahead else 0


def _missing_pages(request: EngineRequest) -> int:
    """How many more pages a running request needs for the tokens that are known by now."""
    held = pages_for(request.num_computed_tokens) if request.has_state else request.num_shared_tokens // PAGE_SIZE
    return pages_for(request.num_tokens) - held
