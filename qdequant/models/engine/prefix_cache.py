"""Snapshots of sequences that outlive their requests, found by the tokens that they begin with."""

import bisect
import collections
from typing import NamedTuple

import numpy as np

from qdequant.models.engine.request import TokenArray
from qdequant.models.engine.state import StateStore

MIN_TOKENS = 16
"""A shorter prefix costs more to copy than to compute."""


class Match(NamedTuple):
    key: bytes = b""
    """The snapshot to copy from, if `length` is not 0."""
    length: int = 0
    longest_shared: int = 0
    """The most tokens that any snapshot has in common with the request, whether or not it can be cut there."""


def shared_length(first: bytes | TokenArray, second: bytes | TokenArray) -> int:
    """How many tokens two sequences begin with in common."""
    a, b = np.frombuffer(first, np.int32), np.frombuffer(second, np.int32)
    differs = a[: len(b)] != b[: len(a)]
    return int(differs.argmax()) if differs.any() else len(differs)


class PrefixCache:
    """A snapshot's key is the bytes of its tokens. In sorted order, those that share most with a key lie next to it.

    Snapshots share pages with each other and with running requests. They take no room from those: whoever lacks a page
    evicts them, the least recently used first.
    """

    def __init__(self, state: StateStore) -> None:
        self._state, self._keys = state, list[bytes]()
        self._slots = collections.OrderedDict[bytes, int]()
        """By key, the least recently used first."""
        self._free_slots = list(range(state.num_slots, state.num_slots + state.num_snapshots))

    def slot_of(self, key: bytes) -> int:
        return self._slots[key]

    def match(self, tokens: TokenArray, limit: int) -> Match:
        """The snapshot from which a request can copy the most of its first `limit` tokens."""
        key, best, longest = tokens[:limit].tobytes(), Match(length=MIN_TOKENS - 1), 0
        place = bisect.bisect_left(self._keys, key)
        for outward in range(place, len(self._keys)), range(place - 1, -1, -1):
            for other in map(self._keys.__getitem__, outward):
                if (shared := shared_length(key, other)) <= best.length:
                    break
                longest = max(longest, shared)
                if (length := self._state.usable_length(self._slots[other], shared, len(tokens))) > best.length:
                    best = Match(other, length)
        return best._replace(longest_shared=longest) if best.key else Match(longest_shared=longest)

    def restore(self, match: Match, slot: int) -> None:
        self._state.copy(self._slots[match.key], slot, match.length)
        self._slots.move_to_end(match.key)

    def take_slot(self) -> int | None:
        """A slot for a snapshot that a step will write, which `insert` must get next. None if all are so taken."""
        if not self._free_slots:
            self.evict()
        return self._free_slots.pop() if self._free_slots else None

    def insert(self, tokens: TokenArray, source: int, slot: int | None = None) -> bytes:
        """Keeps the state that `source` has for `tokens`, unless a snapshot serves for them already. Gives the key."""
        key = tokens.tobytes()
        place = bisect.bisect_left(self._keys, key)
        follower = self._keys[place] if place < len(self._keys) else b""
        if len(tokens) < MIN_TOKENS or (follower.startswith(key) if self._state.can_rewind else follower == key):
            self._free_slots += [] if slot is None else [slot]
            if follower.startswith(key) and len(tokens) >= MIN_TOKENS:
                self._slots.move_to_end(follower)
            return key
        if self._state.can_rewind and place and key.startswith(self._keys[place - 1]):
            self.discard(self._keys[place - 1])
        if (slot := self.take_slot() if slot is None else slot) is not None:
            self._state.copy(source, slot, len(tokens))
            self._slots[key] = slot
            bisect.insort(self._keys, key)
        return key

    def evict(self) -> bool:
        """Drops the least recently used snapshot. False if there is none."""
        if not self._slots:
            return False
        self.discard(next(iter(self._slots)))
        return True

    def discard(self, key: bytes) -> None:
        if (slot := self._slots.pop(key, None)) is not None:
            del self._keys[bisect.bisect_left(self._keys, key)]
            self._state.free(slot)
            self._free_slots.append(slot)
