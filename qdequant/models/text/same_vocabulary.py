"""Whether two files' token ids mean the same, as they must in a model and its draft."""

import itertools
from typing import NamedTuple

from gguf import TokenType

from qdequant.files.metadata import Metadata
from qdequant.models.text.keys import MARKER, token_numbers, token_texts

_TOKENS = "tokenizer.ggml.tokens"


class Difference(NamedTuple):
    token: int
    one: str | None
    """The token's text, or None in a vocabulary that ends before it."""
    other: str | None


def first_difference(one: Metadata, other: Metadata) -> Difference | None:
    """The first ordinary token of either vocabulary that the other lacks at the same id.

    Special tokens may differ, since a family's models pad to different lengths, and tuning names the spare tokens.
    """
    if _TOKENS in one and _TOKENS in other and (stored := one.encoded(_TOKENS)) and stored == other.encoded(_TOKENS):
        return None  # which takes a tenth of the time to decode them
    kinds = [token_numbers(metadata, "token_type", TokenType.NORMAL) for metadata in (one, other)]
    for token, texts in enumerate(itertools.zip_longest(token_texts(one), token_texts(other))):
        if texts[0] != texts[1]:
            for text, own_kinds in zip(texts, kinds, strict=True):
                if text is not None and _is_ordinary(text, own_kinds[token]):
                    return Difference(token, *texts)
    return None


def _is_ordinary(text: str, kind: int) -> bool:
    """Some converters give special tokens no kind of their own."""
    return kind in (TokenType.NORMAL, TokenType.BYTE) and not MARKER.fullmatch(text)
