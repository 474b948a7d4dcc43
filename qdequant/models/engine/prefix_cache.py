"""Snapshots of sequences that outlive their requests, found by the tokens that they begin with."""

import bisect
import collections
import heapq
import itertools
import operator
import sys
from collections.abc import Container, Iterator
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
    is_rounded: bool = False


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
        self._shortest_copies = dict[bytes, int]()
        """By key. A request that shares fewer tokens with a snapshot has no use for it, and need not compare."""
        self._branches = set[bytes]()
        """The keys after which prompts have been seen to differ."""
        self._rounded = set[bytes]()
        """The keys whose state may come from products in 8 bits. Such a snapshot never stands in for an exact one."""

    def slot_of(self, key: bytes) -> int:
        return self._slots[key]

    def match(self, tokens: TokenArray, limit: int, takes_rounded: bool = True) -> Match:
        """The snapshot from which a request can copy the most of its first `limit` tokens."""
        wanted, best_key, best_length, longest = tokens[:limit].tobytes(), b"", 0, 0
        place = bisect.bisect_left(self._keys, wanted)
        start = tokens[:MIN_TOKENS].tobytes()
        if not any(key.startswith(start) for key in self._keys[max(place - 1, 0) : place + 1]):
            return Match()  # at once, since a new prompt's first token waits for this
        places = range(place, len(self._keys)), range(place - 1, -1, -1)
        sides = [self._candidates(wanted, side, () if takes_rounded else self._rounded) for side in places]
        for shared, key in heapq.merge(*sides, key=operator.itemgetter(0), reverse=True):
            if shared < MIN_TOKENS or shared <= best_length:
                break
            longest = max(longest, shared)
            if (length := self._state.usable_length(self._slots[key], shared, len(tokens))) > best_length:
                best_key, best_length = key, length
        return Match(best_key, best_length, longest, best_key in self._rounded)

    def restore(self, match: Match, slot: int) -> None:
        self._state.copy(self._slots[match.key], slot, match.length)
        self.touch(match.key)

    def touch(self, key: bytes) -> None:
        """Makes the snapshot the last to be evicted, if it exists."""
        if key in self._slots:
            self._slots.move_to_end(key)

    def mark_branch(self, key: bytes) -> None:
        if key in self._slots:
            self._branches.add(key)

    def touch_branches(self, key: bytes) -> None:
        """Touches the branches that the key begins with, the shortest last, since that serves the most."""
        for branch in sorted(filter(key.startswith, self._branches), reverse=True):
            self.touch(branch)

    def demote(self, key: bytes) -> None:
        """Makes the snapshot the next to be evicted, if it exists."""
        if key in self._slots:
            self._slots.move_to_end(key, last=False)

    def take_slot(self) -> int | None:
        """A slot for a snapshot that a step will write, which `insert` must then get. None if all are so taken."""
        if not self._free_slots:
            self.evict()
        return self._free_slots.pop() if self._free_slots else None

    def insert(self, tokens: TokenArray, source: int, slot: int | None = None, is_rounded: bool = False) -> bytes:
        """Keeps the state that the slot `source` has for `tokens`, unless a snapshot serves already. Gives the key.

        `slot` is from `take_slot`, and a step has written the recurrent state there.
        """
        if slot is not None:
            self._free_slots.append(slot)  # to be taken again below, unless it is not needed
        key, can_rewind = tokens.tobytes(), self._state.can_rewind
        if len(tokens) < MIN_TOKENS:
            return key
        place = bisect.bisect_left(self._keys, key)
        longer = self._keys[place] if place < len(self._keys) else b""
        shorter = self._keys[place - 1] if place and can_rewind else b""
        if longer == key or (can_rewind and longer.startswith(key)):
            if is_rounded or longer not in self._rounded:
                self.touch(longer)
                return key
            if longer == key:
                self._drop(key)
        if shorter and key.startswith(shorter) and (shorter in self._rounded or not is_rounded):
            self._drop(shorter)
        if (target := self.take_slot()) is not None:
            self._state.copy(source, target, len(tokens), with_recurrent=slot is None)
            self._slots[key], self._shortest_copies[key] = target, self._state.shortest_copy(target)
            if is_rounded:
                self._rounded.add(key)
            bisect.insort(self._keys, key)
        return key

    def evict(self, spared: Container[bytes] = ()) -> bool:
        """Drops the least recently used snapshot that is not spared. False if there is none."""
        key = next((key for key in self._slots if key not in spared), None)
        if key is not None:
            self._drop(key)
        return key is not None

    def clear(self) -> None:
        for key in list(self._slots):
            self._drop(key)

    def _drop(self, key: bytes) -> None:
        slot = self._slots.pop(key)
        self._branches.discard(key)
        self._rounded.discard(key)
        del self._keys[bisect.bisect_left(self._keys, key)], self._shortest_copies[key]
        self._state.free(slot)
        self._free_slots.append(slot)

    def _candidates(self, wanted: bytes, places: range, left_out: Container[bytes]) -> Iterator[tuple[int, bytes]]:
        """Keys, each after the number of tokens that it shares with `wanted`. That number falls along `places`."""
        shared, keys = sys.maxsize, (key for key in map(self._keys.__getitem__, places) if key not in left_out)
        for key in itertools.islice(keys, 1 if self._state.can_rewind else None):
            if self._shortest_copies[key] <= shared:
                shared = shared_length(wanted, key)
                yield shared, key
