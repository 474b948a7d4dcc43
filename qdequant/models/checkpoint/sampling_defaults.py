"""The sampling that a file recommends, in its `general.sampling` keys, and the tokens that it suppresses."""

import math
from collections.abc import Mapping
from typing import Any

from qdequant.errors import FormatError

ALL_TOKENS = 2**31 - 1
"""A `top_k` that no vocabulary reaches."""


def with_file_defaults(options: Mapping[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The options, with the file's temperature and cuts where they give none. A key that cannot matter is not read.

    As to llama.cpp, a value past either end of its range means the same as that end.
    """

    def number(key: str, low: float = -math.inf, high: float = math.inf) -> float | None:
        if (value := metadata.get(f"general.sampling.{key}")) is None:
            return None
        if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
            raise FormatError(f"general.sampling.{key} must be a finite number, found {value!r:.80}")
        return float(min(max(value, low), high))

    def count(key: str) -> int | None:
        if (value := number(key, high=ALL_TOKENS)) is None:
            return None
        if not value.is_integer():
            raise FormatError(f"general.sampling.{key} must be an integer, found {value!r}")
        return int(value) if value >= 1 else ALL_TOKENS

    options = dict(options)
    if options.get("temperature") is None:
        options["temperature"] = number("temp", low=0)
    for cut in ("top_k", "top_p", "min_p") if options["temperature"] else ():
        if options.get(cut) is None:
            options[cut] = count(cut) if cut == "top_k" else number(cut, 0, 1)
    return options


def suppressed_tokens(metadata: Mapping[str, Any], vocab_size: int) -> list[int]:
    """Those that must never be sampled, such as the markers of images in Gemma 4 12B."""
    tokens = metadata.get(key := "tokenizer.ggml.suppress_tokens", [])
    if not isinstance(tokens, list) or any(type(token) is not int for token in tokens):
        raise FormatError(f"{key} must list token ids, found {tokens!r:.80}")
    return [token for token in tokens if 0 <= token < vocab_size]
