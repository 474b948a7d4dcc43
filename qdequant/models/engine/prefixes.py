"""Which prefixes of running requests are cached, and when; and what a request can start from.

Keys and values of full attention can be cut anywhere, so one snapshot at a request's end serves every prefix of it. A
window can go back only a little, and a recurrent state not at all. Those also get snapshots at checkpoints:

    where prompts branch      such as after a system prompt
    before a prompt's end     since a chat template often rewrites the last turn
    along the reply           the last two, since the next prompt may not repeat the reply's very end
"""

import collections
from collections.abc import Iterable
from typing import NamedTuple

from qdequant.models.engine.prefix_cache import Match, PrefixCache, shared_length
from qdequant.models.engine.request import EngineRequest, ScheduledRequest
from qdequant.models.engine.state import StateStore

REWRITTEN_TOKENS = 64
"""A prompt that leaves an earlier one within so many tokens of its end computes at most twice as many again."""
MIN_SHARED_TOKENS = 32
"""Fewer are not worth waiting a step for."""
_REPLY_SNAPSHOTS = 2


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
    def __init__(self, state: StateStore) -> None:
        self._state, self.cache = state, PrefixCache(state)

    def find_source(self, request: EngineRequest, older: Iterable[EngineRequest]) -> Source:
        """`older` are running requests. A leader must be older, so that none wait for each other."""
        if not self._takes_part(request):
            return Source()
        match = self.cache.match(request.tokens, request.next_output_row)
        leader, most = None, match.length + MIN_SHARED_TOKENS - 1
        for other in filter(self._takes_part, older):
            if (shared := min(_shared(other, request, most + 1), other.num_tokens)) <= most:
                continue
            if self._state.can_rewind or other.num_computed_tokens <= shared:
                leader, most = other, shared
            else:
                match = match._replace(longest_shared=max(match.longest_shared, shared))
        return Source(match, leader, most) if leader else Source(match)

    def start(self, request: EngineRequest, source: Source, upcoming: Iterable[EngineRequest]) -> None:
        """Gives a request that has a slot its state, or else has it wait for its leader. `upcoming` still wait."""
        match, leader, shared = source
        request.leader, request.num_shared_tokens = leader, shared
        if leader and leader.num_computed_tokens < shared:
            if not self._state.can_rewind:
                leader.checkpoints.add(shared)
            return
        if leader:
            self.keep(leader)
            match = self.cache.match(request.tokens, request.next_output_row)
        if match.length:
            self.cache.restore(match, request.slot)
        else:
            self._state.start(request.slot)
        request.has_state, request.leader, request.num_computed_tokens = True, None, match.length
        if request.num_cached_tokens is None:
            request.num_cached_tokens = match.length
        if self._takes_part(request) and not self._state.can_rewind:
            self._choose_checkpoints(request, match, upcoming)

    def keep(self, request: EngineRequest) -> bytes | None:
        """Caches all that the request has computed."""
        if not (request.has_state and self._takes_part(request)):
            return None
        return self.cache.insert(request.tokens[: request.num_computed_tokens], request.slot)

    def keep_checkpoints(self, requests: Iterable[EngineRequest]) -> None:
        """Caches the state of each running request that stands at a checkpoint."""
        if self._state.can_rewind:
            return
        stride = self._state.snapshot_stride or 1
        for request in (request for request in requests if request.has_state):
            computed = request.num_computed_tokens
            if request.prompt_checkpoint is not None and request.prompt_checkpoint - computed < stride:
                self._pass_prompt_checkpoint(request, computed)
                self.keep(request)
            if computed in request.checkpoints:
                request.checkpoints.remove(computed)
                self.keep(request)
            if request.reply_snapshots is not None and computed >= request.next_reply_checkpoint:
                self._keep_reply(request, request.reply_snapshots)

    def most_rows(self, request: EngineRequest) -> int:
        """How many rows the request can compute before a step must end."""
        stops = [request.num_tokens, *request.checkpoints]
        if request.prompt_checkpoint is not None and not self._state.snapshot_stride:
            stops.append(request.prompt_checkpoint)
        return min(stops) - request.num_computed_tokens

    def with_snapshot(self, scheduled: ScheduledRequest) -> ScheduledRequest:
        """Has the step keep the state at a prompt's checkpoint on its way, so that it need not end there."""
        request, start, num_rows, *_ = scheduled
        if request.prompt_checkpoint is None or request.prompt_checkpoint >= start + num_rows:
            return scheduled
        rows = request.prompt_checkpoint - start
        rows -= rows % self._state.snapshot_stride
        self._pass_prompt_checkpoint(request, start + rows)
        slot = self.cache.take_slot()
        return scheduled if slot is None else scheduled._replace(snapshot_rows=rows, snapshot_slot=slot)

    def keep_snapshot(self, scheduled: ScheduledRequest) -> None:
        """Caches what `with_snapshot` asked of a step that is launched."""
        request, start, _, _, rows, slot = scheduled
        self.cache.insert(request.tokens[: start + rows], request.slot, slot)

    def _takes_part(self, request: EngineRequest) -> bool:
        return self._state.num_snapshots > 0 and request.logits is None

    def _choose_checkpoints(self, request: EngineRequest, match: Match, upcoming: Iterable[EngineRequest]) -> None:
        computed, num_prompt_tokens = request.num_computed_tokens, request.first_output_row + 1
        wanted = {_shared(request, other, computed + MIN_SHARED_TOKENS) for other in filter(self._takes_part, upcoming)}
        if match.longest_shared > computed + 2 * REWRITTEN_TOKENS:
            wanted.add(match.longest_shared)
        last = computed
        for length in sorted(wanted):
            if length >= last + MIN_SHARED_TOKENS:
                request.checkpoints.add(last := length)
        request.checkpoints = {length for length in request.checkpoints if length > computed}
        if request.samples:
            request.prompt_checkpoint = num_prompt_tokens - REWRITTEN_TOKENS + self._state.max_rollback

    def _pass_prompt_checkpoint(self, request: EngineRequest, length: int) -> None:
        request.prompt_checkpoint = None
        if self._state.max_rollback < REWRITTEN_TOKENS:
            request.next_reply_checkpoint, request.reply_snapshots = length + 2 * REWRITTEN_TOKENS, collections.deque()

    def _keep_reply(self, request: EngineRequest, keys: collections.deque[bytes]) -> None:
        if len(keys) == _REPLY_SNAPSHOTS:
            self.cache.discard(keys.popleft())
        keys.append(self.keep(request) or b"")
        request.next_reply_checkpoint = request.num_computed_tokens + REWRITTEN_TOKENS


def _shared(leader: EngineRequest, follower: EngineRequest, least: int) -> int:
    """How many of the leader's tokens the follower could take, or 0 if that is under `least`."""
    last = slice(max(least - MIN_SHARED_TOKENS, 0), least)  # where most pairs differ already
    if follower.next_output_row < least or leader.tokens[last] != follower.tokens[last]:
        return 0
    shared = min(shared_length(leader.tokens, follower.tokens), follower.next_output_row)
    return shared if shared >= least else 0
