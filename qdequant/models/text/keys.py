"""The `tokenizer.ggml` keys of a file's metadata, checked, and with llama.cpp's defaults."""

import re
from collections.abc import Mapping
from typing import Any

from qdequant.errors import FormatError

MARKER = re.compile(r"<(?!0x..>)[^\s<>\w]*\w[^\s<>]*>|\[[^\s\[\]\w]?\w{3,}[^\s\[\]\w]?\]")
"""The shape of a special token, such as <s>, <|im_end|> or [/INST]."""

_USUAL_IDS = {("llama", "bos"): 1, ("llama", "eos"): 2, ("gpt2", "bos"): 11, ("gpt2", "eos"): 11}


def setting(metadata: Mapping[str, Any], name: str, default: Any) -> Any:
    """The value of a key, which must have the type of its default."""
    value = metadata.get(f"tokenizer.ggml.{name}", default)
    if type(value) is not type(default):
        raise FormatError(f"tokenizer.ggml.{name} must be {type(default).__name__}, found {type(value).__name__}")
    return value


def has_vocabulary(metadata: Mapping[str, Any]) -> bool:
    return setting(metadata, "model", "none") not in ("none", "no_vocab")


def array(metadata: Mapping[str, Any], name: str, of: type | tuple[type, ...]) -> list[Any]:
    items = metadata.get(f"tokenizer.ggml.{name}")
    if not isinstance(items, list) or (items and not isinstance(items[0], of)):
        raise FormatError(f"tokenizer.ggml.{name} is missing, or is not an array of the right type")
    return items


def token_texts(metadata: Mapping[str, Any]) -> list[str]:
    return array(metadata, "tokens", str)


def token_numbers(metadata: Mapping[str, Any], name: str, default: int) -> list[Any]:
    """An array that has a number for each token."""
    count = len(token_texts(metadata))
    if f"tokenizer.ggml.{name}" not in metadata:
        return [default] * count
    numbers = array(metadata, name, (int, float))
    if len(numbers) < count:
        raise FormatError(f"tokenizer.ggml.{name} must have a number for each of {count} tokens, found {len(numbers)}")
    return numbers[:count]


def stated_id(metadata: Mapping[str, Any], role: str) -> int | None:
    """The token in a role such as "bos". An id outside the vocabulary counts as absent."""
    token: int = setting(metadata, f"{role}_token_id", -1)
    return token if 0 <= token < len(token_texts(metadata)) else usual_id(metadata, role)


def stated_ids(metadata: Mapping[str, Any], role: str) -> set[int]:
    """All the tokens in a role. Where a model has several, ollama's converter lists them under a key of its own."""
    listed = array(metadata, f"{role}_token_ids", int) if f"tokenizer.ggml.{role}_token_ids" in metadata else []
    count = len(token_texts(metadata))
    return {token for token in (stated_id(metadata, role), *listed) if token is not None and 0 <= token < count}


def usual_id(metadata: Mapping[str, Any], role: str) -> int | None:
    """llama.cpp's default for a role, unless it is an ordinary token: in most byte-level vocabularies 11 is a comma."""
    texts, token = token_texts(metadata), _USUAL_IDS.get((setting(metadata, "model", "none"), role), -1)
    return token if 0 <= token < len(texts) and MARKER.fullmatch(texts[token]) else None
