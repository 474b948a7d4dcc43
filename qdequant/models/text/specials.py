"""The tokens that are found in a text by their spelling, before the rest of it is merged into tokens."""

from collections.abc import Iterator, Mapping
from typing import Any

from gguf import TokenType

from qdequant.models.text.keys import setting, token_numbers, token_texts
from qdequant.models.text.stops import END_TEXTS

_CONTROL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
_SPECIAL_TYPES = frozenset({*_CONTROL_TYPES, TokenType.USER_DEFINED})
_CONTROL_STARTS = ("<|", "<\N{FULLWIDTH VERTICAL LINE}")
"""Older converters took some such tokens for user-defined ones."""


class Specials:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        texts, types = token_texts(metadata), token_numbers(metadata, "token_type", TokenType.NORMAL)
        found = [i for i, text in enumerate(texts) if text and (types[i] in _SPECIAL_TYPES or text in END_TEXTS)]
        found.sort(key=lambda token: -len(texts[token].encode(errors="surrogateescape")))
        self.ids = {texts[token]: token for token in found}
        """Longest first, which is the order in which llama.cpp looks for them."""
        self.controls = frozenset(
            text
            for text, token in self.ids.items()
            if types[token] in _CONTROL_TYPES or text in END_TEXTS or text.startswith(_CONTROL_STARTS)
        )
        """The others are user-defined: tags such as <think>, but also Gemma's runs of spaces."""
        # No key says that Phi-3's tokens swallow the white space behind them, so llama.cpp goes by the name.
        name = str(metadata.get("general.name", "")).lower()
        is_phi3 = setting(metadata, "model", "") == "llama" and ("phi-3" in name or "phi3" in name)
        self._swallowing = self.ids.keys() - {"<unk>", "<s>", "<|endoftext|>"} if is_phi3 else set()

    def split(self, text: str) -> list[str | int]:
        """The ids of the special tokens, and the texts between them."""
        parts: list[str | int] = [text] if text else []
        for special in self.ids:
            if special in text:
                parts = [piece for part in parts for piece in self._split_at(special, part)]
        return parts

    def _split_at(self, special: str, part: str | int) -> Iterator[str | int]:
        if isinstance(part, int):
            yield part
            return
        for i, piece in enumerate(part.split(special)):
            if i:
                yield self.ids[special]
                if special in self._swallowing:
                    piece = piece.lstrip(" \t\n\v\f\r")
            if piece:
                yield piece
