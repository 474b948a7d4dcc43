"""Whether two files' token ids mean the same, as they must in a model and its draft."""

import itertools
from typing import NamedTuple

from gguf import TokenType

from qdequant.files.metadata import Metadata
from qdequant.models.text.keys import MARKER, token_numbers, token_texts

_TOKENS, _KINDS = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
_ORDINARY_KINDS = TokenType.NORMAL, TokenType.BYTE
_ARRAY_HEADER_BYTES = 16


class Difference(NamedTuple):
    token: int
    one: str | None
    """The token's text, or None in a vocabulary that ends before it."""
    other: str | None


def first_difference(one: Metadata, other: Metadata) -> Difference | None:
    """The first ordinary token of either vocabulary that the other lacks at the same id.

    Special tokens may differ, since a family's models pad to different lengths, and tuning names the spare tokens.
    """
    if _differ_only_by_padding(one, other):
        return None
    kinds = [token_numbers(metadata, "token_type", TokenType.NORMAL) for metadata in (one, other)]
    for token, texts in enumerate(itertools.zip_longest(token_texts(one), token_texts(other))):
        if texts[0] != texts[1]:
            for text, own_kinds in zip(texts, kinds, strict=True):
                if text is not None and _is_ordinary(text, own_kinds[token]):
                    return Difference(token, *texts)
    return None


def _differ_only_by_padding(one: Metadata, other: Metadata) -> bool:
    """Tells the usual case from the stored bytes, since decoding a large vocabulary takes a quarter of a second."""
    if not all(
        key in metadata and metadata.fields[key].length for metadata in (one, other) for key in (_TOKENS, _KINDS)
    ):
        return False
    shorter, longer = sorted((one, other), key=lambda metadata: metadata.fields[_TOKENS].length or 0)
    start, whole = shorter.encoded(_TOKENS), longer.encoded(_TOKENS)
    if not (start and whole and whole.startswith(start[_ARRAY_HEADER_BYTES:], _ARRAY_HEADER_BYTES)):
        return False
    return not any(kind in _ORDINARY_KINDS for kind in longer[_KINDS][shorter.fields[_TOKENS].length :])


def _is_ordinary(text: str, kind: int) -> bool:
    """Some converters give special tokens no kind of their own."""
    return kind in _ORDINARY_KINDS and not MARKER.fullmatch(text)
