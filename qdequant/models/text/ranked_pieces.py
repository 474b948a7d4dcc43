"""SentencePiece's tokens with a list of merges in place of their scores, which a GGUF calls "gemma4"."""

import re
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

from qdequant.models.text.keys import array
from qdequant.models.text.sentencepiece import SentencePiece

_LINES_AND_BREAKS = re.compile(r"[^\n]+|\n+")


class RankedPieces(SentencePiece):
    def __init__(self, metadata: Mapping[str, Any], controls: Collection[str]) -> None:
        super().__init__(metadata, controls)
        self._metadata, self.adds_space = metadata, False

    @cached_property
    def _ranks(self) -> dict[str, int]:
        """By the two pieces with a space between them, which no piece has."""
        merges = array(self._metadata, "merges", str)
        return dict(zip(reversed(merges), reversed(range(len(merges))), strict=True))  # the first of equals counts

    def _encode_word(self, word: str) -> Iterator[int]:
        for part in _LINES_AND_BREAKS.findall(word):
            if part[0] == "\n" and part in self._ids:
                yield self._ids[part]
            else:
                yield from super()._encode_word(part)

    def _rank_of(self, word: str, left: int, right: int, end: int) -> float | None:
        return self._ranks.get(f"{word[left:right]} {word[right:end]}") if word[left:end] in self._ids else None
