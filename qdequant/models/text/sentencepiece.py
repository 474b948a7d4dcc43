"""SentencePiece's BPE, which a GGUF calls "llama".

It merges by the score of the result, and leftmost among equals. `tokenizers` needs a strict order of pairs instead,
which cannot express the ties, and takes seconds to derive from a large vocabulary.
"""

import heapq
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any

from qdequant.models.text.keys import setting, token_numbers, token_texts

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTES = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}


class SentencePiece:
    adds_bos = True

    def __init__(self, metadata: Mapping[str, Any], controls: Collection[str]) -> None:
        self._texts, self._controls = token_texts(metadata), controls
        self._scores = token_numbers(metadata, "scores", 0)
        # Gemma was trained without the space, and ollama's converter leaves out the key that says so.
        is_gemma = str(metadata.get("general.architecture")).startswith("gemma")
        self.adds_space: bool = setting(metadata, "add_space_prefix", not is_gemma)

    def encode(self, text: str) -> list[int]:
        words = self._word_starts.split((" " * self.adds_space + text).replace(" ", SPACE))
        ids = {word: list(self._encode_word(word)) for word in dict.fromkeys(words)}
        return [token for word in words for token in ids[word]]

    @staticmethod
    def spell(token: str) -> bytes:
        return _BYTES.get(token) or token.replace(SPACE, " ").encode(errors="surrogateescape")

    @cached_property
    def _ids(self) -> dict[str, int]:
        """The ids by text, without the control tokens: text that must stay text cannot merge into one."""
        return {text: token for token, text in enumerate(self._texts) if text not in self._controls}

    @cached_property
    def _word_starts(self) -> re.Pattern[str]:
        """The spaces that no token joins to the character before, so that words can be merged alone, and once."""
        inner = (text for text in self._texts if SPACE in text[1:])
        joined = {before for text in inner for before, character in pairwise(text) if character == SPACE}
        return re.compile(f"(?<![{SPACE}{re.escape(''.join(joined))}])(?={SPACE})")

    def _encode_word(self, word: str) -> Iterator[int]:
        for piece in self._merge(word):
            if piece in self._ids:
                yield self._ids[piece]
                continue
            for byte in piece.encode():
                if (token := self._ids.get(f"<0x{byte:02X}>")) is None:
                    raise ValueError(f"the model's vocabulary cannot spell {piece!r}")
                yield token

    def _rank_of(self, word: str, left: int, right: int, end: int) -> float | None:
        """Of the pair of pieces that start at `left` and `right`. The lowest merges first, and None never."""
        return None if (token := self._ids.get(word[left:end])) is None else -self._scores[token]

    def _merge(self, word: str) -> Iterator[str]:
        rank_of = self._rank_of
        # The pieces are a linked list of their starts. One that has merged into the piece before it ends at -1.
        ends, previous = list(range(1, len(word) + 2)), list(range(-1, len(word)))
        pairs: list[tuple[float, int, int, int]] = []

        def offer(left: int, right: int) -> None:
            if left >= 0 and right < len(word) and (rank := rank_of(word, left, right, ends[right])) is not None:
                heapq.heappush(pairs, (rank, left, right, ends[right]))

        for start in range(len(word)):
            offer(start, start + 1)
        while pairs:
            _, left, right, end = heapq.heappop(pairs)
            if ends[left] == right and ends[right] == end:
                ends[left], ends[right], previous[end] = end, -1, left
                offer(previous[left], left)
                offer(left, end)
        return (word[start:end] for start, end in enumerate(ends[:-1]) if end >= 0)
