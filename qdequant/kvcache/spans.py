"""Cuts the positions of decoding sequences into parts, so that every multiprocessor has about as much to do."""

from collections.abc import Collection

MAX_PARTS = 64
"""The most parts of one sequence. A single block merges them."""

_FINE_WAVES = 2  # as many as are resident at once
_EVEN_ENOUGH = 1.2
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
        return self._is_even_in_one_wave([1] * min(sequences, self._wave + 1))

    def split(self, lengths: dict[int, int]) -> list[tuple[int, int, int]]:
        """(key, part, parts) for each span. The longest sequences come first, and so those that are split.

        One wave has the least to merge, and is taken if its spans come out even. Otherwise the GPU balances finer ones.
        """
        total = sum(lengths.values())
        budget = self._wave if self._is_even_in_one_wave(lengths.values()) else self.budget(len(lengths))
        longest_first = sorted(lengths, key=lengths.__getitem__, reverse=True)
        spans: list[tuple[int, int, int]] = []
        for rank, key in enumerate(longest_first):
            parts = min(lengths[key] * budget // total, MAX_PARTS)
            if parts <= 1:
                return spans + [(whole, 0, 1) for whole in longest_first[rank:]]
            spans += [(key, part, parts) for part in range(parts)]
        return spans

    def _is_even_in_one_wave(self, lengths: Collection[int]) -> bool:
        if len(lengths) > self._wave:
            return False
        total = sum(lengths)
        longest_span = _EVEN_ENOUGH * total / self._wave
        return all(length <= longest_span * max(length * self._wave // total, 1) for length in lengths)
