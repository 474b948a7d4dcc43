"""What a model remembers of its sequences. A seat is the place of one, in the K/V cache and the recurrent state."""

import heapq
from collections.abc import Mapping
from typing import Any

from qdequant.device import Backend
from qdequant.kvcache import KVCache, SequenceHandle
from qdequant.models.delta import DeltaRule
from qdequant.models.settings import Settings
from qdequant.sizes import ceil_div

PAGE_SIZE = 128


class Seats:
    def __init__(self, backend: Backend, settings: Settings, capacity: int, count: int, **widths: Any) -> None:
        windows = [size for size, recurs in zip(settings.windows, settings.are_recurrent, strict=True) if not recurs]
        pages = ceil_div(capacity, PAGE_SIZE) + count - 1  # each sequence may leave one nearly empty
        self.cache = KVCache(
            len(windows),
            settings.kv_heads,
            settings.head_dim,
            capacity=pages * PAGE_SIZE,
            max_sequences=count,
            page_size=PAGE_SIZE,
            window=windows,
            **widths,
        )
        self.delta_rule = settings.delta and DeltaRule(backend, settings.delta, sum(settings.are_recurrent), count)
        self.count = count
        self._sequences: dict[int, SequenceHandle] = {}
        self._free_seats = list(range(count))

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes + (self.delta_rule.nbytes if self.delta_rule else 0)

    @property
    def free(self) -> int:
        return self.count - len(self._sequences)

    def take(self, copy_of: int | None = None) -> int:
        """An empty seat, or one that shares all that another holds."""
        seat = heapq.heappop(self._free_seats)
        if copy_of is None:
            self._sequences[seat] = self.cache.new_sequence()
            return seat
        self._sequences[seat] = self.cache.fork(self._sequences[copy_of])
        if self.delta_rule:
            self.delta_rule.copy_state(copy_of, seat)
        return seat

    def leave(self, seat: int) -> None:
        self.cache.free(self._sequences.pop(seat))
        heapq.heappush(self._free_seats, seat)

    def leave_all(self) -> None:
        for seat in list(self._sequences):
            self.leave(seat)
        self._free_seats = list(range(self.count))

    def pages_left_after(self, rows: Mapping[int, int]) -> int:
        """If each of those seats gained so many positions. Negative if they cannot."""
        return self.cache.free_pages - self.cache.pages_needed(self._by_sequence(rows))

    def plan(self, rows: Mapping[int, int], pad_to: int) -> None:
        self.cache.plan(self._by_sequence(rows), pad_to=pad_to)

    def _by_sequence(self, rows: Mapping[int, int]) -> dict[SequenceHandle, int]:
        return {self._sequences[seat]: count for seat, count in rows.items()}
