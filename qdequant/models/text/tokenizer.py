"""A file's vocabulary: the ids of a text, and the bytes of an id."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gguf import TokenType

from qdequant.arguments import integer
from qdequant.errors import FormatError
from qdequant.models.text.byte_level import ByteLevel
from qdequant.models.text.keys import has_vocabulary, setting, stated_id, token_numbers, token_texts
from qdequant.models.text.ranked_pieces import RankedPieces
from qdequant.models.text.sentencepiece import SentencePiece
from qdequant.models.text.specials import Specials

_PIECES = {"llama": SentencePiece, "gemma4": RankedPieces}


class Tokenizer:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        if not has_vocabulary(metadata):
            raise ValueError("the file has no vocabulary, so its model takes and gives only token ids")
        if (kind := setting(metadata, "model", "")) not in ("gpt2", *_PIECES):
            raise NotImplementedError(
                f"the tokenizer must be 'gpt2' (byte-level BPE), 'llama' (SentencePiece) or 'gemma4', found {kind!r}"
            )
        self._metadata, self._texts = metadata, token_texts(metadata)
        self._types = token_numbers(metadata, "token_type", TokenType.NORMAL)
        self.specials = Specials(metadata)
        self._merger = ByteLevel(metadata) if kind == "gpt2" else _PIECES[kind](metadata, self.specials.controls)
        # Gemma 4 needs its start token, although its first files say otherwise.
        adds_bos = setting(metadata, "add_bos_token", self._merger.adds_bos) or kind == "gemma4"
        self.start = [self._stated("bos")] if adds_bos else []
        self.end = [self._stated("eos")] if setting(metadata, "add_eos_token", False) else []
        """What the file wants before and behind a text: one id or none."""

    def encode(self, parts: Iterable[str | int]) -> list[int]:
        """The ids of the parts that `Specials.split` gives, with the start token once."""
        ids = self.encode_bare(parts)
        return ids if ids[:1] == self.start else self.start + ids

    def encode_bare(self, parts: Iterable[str | int]) -> list[int]:
        """As `encode`, without the start token."""
        ids: list[int] = []
        for part in parts:
            ids += self._merger.encode(part) if isinstance(part, str) else [part]
        return ids

    def spell(self, tokens: Iterable[int], *, may_be_whole: bool) -> Iterator[bytes]:
        """Each token's bytes. A whole text begins with the start token, and loses the spaces that `encode` added."""
        unpads = follows_special = False
        for i, given in enumerate(tokens):
            token = integer(given, "a token id", 0, len(self._texts) - 1)
            if i == 0:
                unpads = follows_special = may_be_whole and self._merger.adds_space and self.start in ([], [token])
            text = self._texts[token]
            is_special = text in self.specials.ids
            if token in self.start or token in self.end or self._types[token] == TokenType.UNUSED:
                yield b""
            elif is_special:
                yield text.encode(errors="surrogateescape")
            else:
                yield self._merger.spell(text).removeprefix(b" " if unpads and follows_special else b"")
            follows_special = is_special or token in self.start

    def text_of(self, role: str) -> str:
        token = stated_id(self._metadata, role)
        return "" if token is None else self._texts[token]

    def _stated(self, role: str) -> int:
        if (token := stated_id(self._metadata, role)) is None:
            raise FormatError(f"tokenizer.ggml.{role}_token_id must be the id of a token")
        return token


def check_text(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a str, found {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} must be valid Unicode, found the surrogate {text[error.start]!r}") from None
    return text
