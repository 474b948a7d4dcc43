"""Which prefixes of running requests are cached, and when; and what a request can start from.

Keys and values of full attention can be cut anywhere, so one snapshot at a request's end serves every prefix of it. A
window can go back only a little, and a recurrent state not at all. Those also get snapshots at checkpoints:

    where prompts branch      such as after a system prompt
    before a prompt's end     since a chat template often rewrites the last turn
    along the reply           the last two, since the next prompt may not repeat the reply's very end

So a prompt that leaves an earlier prompt, or its reply, within the last 64 tokens computes at most 128 of them again.

Requests that run together share a prefix through the cache too. The oldest is the leader, and computes it. Its
followers hold a slot, but get their state only when the leader has come that far.
"""

import collections
from collections.abc import Iterable
from typing import NamedTuple

from qdequant.models.engine.prefix_cache import MIN_TOKENS, Match, PrefixCache, shared_length
from qdequant.models.engine.request import EngineRequest, ScheduledRequest
from qdequant.models.engine.state import StateStore

MIN_SHARED_TOKENS = 32
"""Fewer are not worth waiting a step for."""
_REACH = 65
"""How far before its end a sequence can be left: by 64 tokens, and by a stop token, which the reply does not show."""
_MAX_RECOMPUTED = 128


class Source(NamedTuple):
    """Where a request can get its first tokens: from a snapshot, or from a running request, now or later."""

    match: Match = Match()
    leader: EngineRequest | None = None
    num_shared_tokens: int = 0
    """With the leader."""

    @property
    def length(self) -> int:
        return max(self.match.length, self.num_shared_tokens)


class Prefixes:
    def __init__(self, state: StateStore, keeps_scores_exact: bool = False) -> None:
        """With `keeps_scores_exact`, a request that only scores takes no state that was computed in 8 bits."""
        self._state, self.cache, self._keeps_scores_exact = state, PrefixCache(state), keeps_scores_exact
        self._needs_checkpoints = not state.can_rewind or state.kv_cache.has_ring
        """A low-bit cache can go back anywhere, but then loses the ring of recent rows, which is computed again."""

    def find_source(self, request: EngineRequest, older: Iterable[EngineRequest]) -> Source:
        """`older` are running requests. A leader must be older, so that none wait for each other."""
        if not self._uses_cache(request):
            return Source()
        match = self._match(request)
        leader, most = None, match.length + MIN_SHARED_TOKENS - 1
        for other in filter(self._uses_cache, older):
            if not (shared := _shared(other, request, least=most + 1)):
                continue
            may_be_rounded = other.is_rounded or (other.samples and other.num_computed_tokens < shared)
            if may_be_rounded and not self._takes_rounded(request):
                continue
            if self._state.can_rewind or other.num_computed_tokens <= shared:
                leader, most = other, shared
            else:
                match = match._replace(longest_shared=max(match.longest_shared, shared))
        return Source(match, leader, most) if leader else Source(match)

    def start(self, request: EngineRequest, source: Source, upcoming: Iterable[EngineRequest]) -> None:
        """Gives a request that has a slot its state, or else has it wait for its leader. `upcoming` still wait."""
        match, leader, shared = source
        if leader and leader.num_computed_tokens < shared:
            request.leader, request.num_shared_tokens = leader, self._add_checkpoint(leader, shared)
            return
        if leader:
            self._keep(leader)
            match = self._match(request)
        if match.length:
            self.cache.restore(match, request.slot)
        else:
            self._state.start(request.slot)
        request.has_state, request.leader, request.is_rounded = True, None, match.is_rounded
        request.num_computed_tokens, request.start_snapshot = match.length, match.key
        if request.num_cached_tokens is None or match.length < request.num_cached_tokens:
            request.num_cached_tokens = match.length
        if self._uses_cache(request) and not self._state.can_rewind:
            self._choose_checkpoints(request, match, upcoming)
            self.keep_checkpoints([request])

    def keep_checkpoints(self, requests: Iterable[EngineRequest]) -> None:
        """Caches the state of each running request that stands at a checkpoint."""
        if not self._needs_checkpoints:
            return
        stride = self._state.snapshot_stride or 1
        for request in requests:
            computed = request.num_computed_tokens
            if computed in request.checkpoints:
                request.checkpoints.remove(computed)
                self.cache.mark_branch(self._keep(request))
            if request.prompt_checkpoint is not None and request.prompt_checkpoint - computed < stride:
                self._pass_prompt_checkpoint(request, computed)
                self._keep(request)
            if request.reply_checkpoint is not None and request.reply_checkpoint <= computed:
                self._keep_reply(request)

    def keep_end(self, request: EngineRequest) -> None:
        """Caches all that a request has computed, before it gives up its slot."""
        if not (request.has_state and self._uses_cache(request)):
            return
        self.cache.touch_branches(self._keep(request))
        if not self._state.can_rewind:
            for key in request.reply_snapshots:
                self.cache.demote(key)
            self._touch_snapshots_near(request, request.num_computed_tokens)
            self._touch_snapshots_near(request, request.num_prompt_tokens)

    def evict(self, running: Iterable[EngineRequest]) -> bool:
        """Drops a snapshot for the sake of its pages. False if none is left to drop.

        A checkpoint from which several requests are running stays. It has one page of its own, and saves each later
        request of theirs from holding a copy of all the others.
        """
        uses = collections.Counter(request.start_snapshot for request in running if not self._state.can_rewind)
        return self.cache.evict(spared={key for key, count in uses.items() if count > 1})

    def most_rows(self, request: EngineRequest) -> int:
        """How many rows the request can compute before a step must end."""
        end = request.num_tokens
        if request.checkpoints:
            end = min(end, *request.checkpoints)
        if request.prompt_checkpoint is not None and not self._state.snapshot_stride:
            end = min(end, request.prompt_checkpoint)
        return end - request.num_computed_tokens

    def with_snapshot(self, scheduled: ScheduledRequest) -> ScheduledRequest:
        """Has the step keep the state at a prompt's checkpoint on its way, so that it need not end there."""
        request, start = scheduled.request, scheduled.start
        if request.prompt_checkpoint is None or request.prompt_checkpoint >= start + scheduled.num_rows:
            return scheduled
        rows = request.prompt_checkpoint - start
        rows -= rows % self._state.snapshot_stride
        self._pass_prompt_checkpoint(request, start + rows)
        slot = self.cache.take_slot()
        return scheduled if slot is None else scheduled._replace(snapshot_rows=rows, snapshot_slot=slot)

    def keep_snapshot(self, scheduled: ScheduledRequest) -> None:
        """Caches what `with_snapshot` asked of a step that is launched."""
        request, length = scheduled.request, scheduled.start + scheduled.snapshot_rows
        self._insert(request, length, scheduled.snapshot_slot)

    def _uses_cache(self, request: EngineRequest) -> bool:
        return self._state.num_snapshots > 0 and request.logits is None

    def _keep(self, request: EngineRequest) -> bytes:
        length = request.num_computed_tokens
        if (observed := request.num_observed_tokens) is not None:  # the rest would spoil later requests' drafts
            return self._insert(request, observed) if self._state.can_rewind else b""
        if self._state.recurrent.size:
            length -= request.num_to_replay
            if length > len(request.tokens):  # drafts have taken the state past a stop token
                return b""
        elif self._state.can_roll_back:
            length = min(length, len(request.tokens) - 1)  # so that the rollback covers all of `_REACH`
        return self._insert(request, length)

    def _insert(self, request: EngineRequest, length: int, slot: int | None = None) -> bytes:
        return self.cache.insert(request.tokens[:length], request.slot, slot, request.is_rounded)

    def _match(self, request: EngineRequest) -> Match:
        return self.cache.match(request.tokens, request.next_output_row, self._takes_rounded(request))

    def _takes_rounded(self, request: EngineRequest) -> bool:
        return request.samples or not self._keeps_scores_exact

    def _choose_checkpoints(self, request: EngineRequest, match: Match, upcoming: Iterable[EngineRequest]) -> None:
        computed = request.num_computed_tokens
        least = computed + MIN_SHARED_TOKENS
        branches = {_shared(request, other, least) for other in filter(self._uses_cache, upcoming)} - {0}
        if match.longest_shared > computed + _MAX_RECOMPUTED:
            branches.add(match.longest_shared)
        request.checkpoints = {length for length in request.checkpoints if length > computed}  # of its followers
        for length in sorted(branches):
            self._add_checkpoint(request, length)
        if request.samples:
            request.prompt_checkpoint = request.num_prompt_tokens - (0 if self._state.can_roll_back else _REACH)

    def _add_checkpoint(self, request: EngineRequest, length: int) -> int:
        """Sees that the request's state can be copied at that length or a little before, and says where."""
        if not self._needs_checkpoints:
            return length
        length = max((near for near in request.checkpoints if 0 <= length - near < MIN_SHARED_TOKENS), default=length)
        request.checkpoints.add(length)
        return length

    def _pass_prompt_checkpoint(self, request: EngineRequest, length: int) -> None:
        request.prompt_checkpoint = None
        if not self._state.can_roll_back:
            reach = _MAX_RECOMPUTED - self._state.max_drafts  # by which a step may pass it
            request.reply_checkpoint = (length if length >= MIN_TOKENS else 0) + reach

    def _keep_reply(self, request: EngineRequest) -> None:
        older, latest = request.reply_snapshots
        self.cache.demote(older)
        request.reply_snapshots = latest, self._keep(request)
        request.reply_checkpoint = request.num_computed_tokens + _REACH
        self._touch_snapshots_near(request, request.num_prompt_tokens)  # or long replies would push those out

    def _touch_snapshots_near(self, request: EngineRequest, length: int) -> None:
        """Counts as used the snapshots that serve prompts which leave the request shortly before that length.

        Some may be an earlier request's, such as when a chat's turns are short.
        """
        earliest = self._touch_snapshot_for(request, max(length - _REACH, 0))
        if earliest + _MAX_RECOMPUTED < length:
            self._touch_snapshot_for(request, earliest + _MAX_RECOMPUTED)
        self._touch_snapshot_for(request, length)

    def _touch_snapshot_for(self, request: EngineRequest, length: int) -> int:
        match = self.cache.match(request.tokens[:length], length)
        self.cache.touch(match.key)
        return match.length


def _shared(leader: EngineRequest, follower: EngineRequest, least: int) -> int:
    """How many of the leader's tokens the follower could take, or 0 if that is under `least`."""
    last = slice(least - MIN_SHARED_TOKENS, least)  # where most pairs differ already
    if follower.next_output_row < least or leader.tokens[last] != follower.tokens[last]:
        return 0
    shared = min(shared_length(leader.tokens, follower.tokens), follower.next_output_row)
    return shared if shared >= least else 0
