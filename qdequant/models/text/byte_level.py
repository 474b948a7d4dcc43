"""Byte-level BPE, which a GGUF calls "gpt2"."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from gguf.vocab import bytes_to_unicode

from qdequant.errors import FormatError
from qdequant.extras import require
from qdequant.models.text.keys import array, token_texts
from qdequant.models.text.pre_tokenizers import find_pre_tokenizer

_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}
"""A token spells each byte as one printable character."""
_LONG_TEXT = 1024


class ByteLevel:
    adds_space = False

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata, self._pre = metadata, find_pre_tokenizer(metadata)
        self.adds_bos = self._pre.adds_bos
        self._library = require("tokenizers")

    def encode(self, text: str) -> list[int]:
        if lost := self._lacking_bytes.intersection(text.encode()):  # BPE would drop them without a word
            character = next(character for character in text if lost.intersection(character.encode()))
            raise ValueError(f"the model's vocabulary cannot spell {character!r}")
        # Only the call for a batch lets other threads run meanwhile, but it starts a pool of its own.
        encoding = self._bpe.encode(text) if len(text) < _LONG_TEXT else self._bpe.encode_batch([text])[0]
        ids: list[int] = encoding.ids
        return ids

    @staticmethod
    def spell(token: str) -> bytes:
        if _BYTES.keys() >= set(token):
            return bytes(_BYTES[character] for character in token)
        return token.encode(errors="surrogateescape")

    @cached_property
    def _lacking_bytes(self) -> set[int]:
        return {_BYTES[token] for token in _BYTES.keys() - token_texts(self._metadata)}

    @cached_property
    def _bpe(self) -> Any:
        description = json.dumps(self._describe())
        try:
            bpe = self._library.Tokenizer.from_str(description)
            return bpe.compile() if hasattr(bpe, "compile") else bpe  # a step of its own since tokenizers 1.0
        except Exception as error:  # the library raises nothing narrower
            raise FormatError(f"the file's tokens and merges do not make a tokenizer: {error}") from error

    def _describe(self) -> dict[str, Any]:
        """The tokenizer as a tokenizer.json, the one way to build it that all versions of the library share."""
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in self._pre.patterns
        ]
        return {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]},
            "model": {
                "type": "BPE",
                "vocab": {text: token for token, text in enumerate(token_texts(self._metadata))},
                "merges": array(self._metadata, "merges", str),
                "ignore_merges": self._pre.whole_words,
            },
            "decoder": byte_level,
        }
