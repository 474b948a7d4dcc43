"""Cuts the positions of decoding sequences into parts, so that every multiprocessor has about as much to do."""

import heapq
from collections.abc import Sequence

MAX_PARTS = 64
"""The most parts of one sequence. A single block merges them."""

_FINE_WAVES = 2  # as many as are resident at once
_EVEN_ENOUGH = 1.2
_WAVE_POSITIONS = 400  # the fixed cost of a second wave, as the positions that a block reads in that time
_SPANS_TO_SPARE = 8  # with this many to a sequence, rounding its share down costs little


class Splitter:
    """A span is one part of one sequence, and takes `blocks_per_span` blocks. A wave of them fills the GPU once."""

    def __init__(self, multiprocessors: int, blocks_per_span: int) -> None:
        self._wave = max(multiprocessors // blocks_per_span, 1)
        self.largest_budget = _FINE_WAVES * self._wave

    def budget(self, sequences: int) -> int:
        """The most spans that split sequences have together. Each of the others adds one."""
        return self._wave if sequences <= max(self._wave // _SPANS_TO_SPARE, 1) else self.largest_budget

    def fills_one_wave(self, sequences: int) -> bool:
        """Whether that many sequences of one length make a single, nearly full wave."""
        return _EVEN_ENOUGH * sequences * (self._wave // max(sequences, 1)) >= self._wave

    def split(self, lengths: dict[int, int]) -> list[tuple[int, int, int]]:
        """(key, part, parts) for each span. The longest sequences come first, and so those that are split.

        One wave has the least to merge, and is taken if its spans are even or short. Else the GPU balances finer ones.
        """
        keys = sorted(lengths, key=lengths.__getitem__, reverse=True)
        falling = [lengths[key] for key in keys]
        counts = self._parts_in_one_wave(falling) or self._parts_by_length(falling)
        spans: list[tuple[int, int, int]] = []
        for rank, parts in enumerate(min(count, MAX_PARTS) for count in counts):
            if parts <= 1:
                return spans + [(whole, 0, 1) for whole in keys[rank:]]
            spans += [(keys[rank], part, parts) for part in range(parts)]
        return spans

    def _parts_by_length(self, lengths: Sequence[int]) -> list[int]:
        budget, total = self.budget(len(lengths)), sum(lengths)
        return [length * budget // total for length in lengths]

    def _parts_in_one_wave(self, lengths: Sequence[int]) -> list[int] | None:
        """Those that make the longest span shortest, unless that is still too long."""
        spare, total = self._wave - len(lengths), sum(lengths)
        if spare < 0 or not lengths:
            return None
        counts = [1 + length * spare // total for length in lengths]
        longest_spans = sorted((-length / counts[rank], rank) for rank, length in enumerate(lengths))
        for _ in range(self._wave - sum(counts)):
            _, rank = longest_spans[0]
            counts[rank] += 1
            heapq.heapreplace(longest_spans, (-lengths[rank] / counts[rank], rank))
        return counts if -longest_spans[0][0] <= _EVEN_ENOUGH * total / self._wave + _WAVE_POSITIONS else None
