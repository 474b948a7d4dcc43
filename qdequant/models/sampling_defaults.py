"""The sampling that a file recommends, in its `general.sampling` keys."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from qdequant.errors import FormatError


class SamplingDefaults(NamedTuple):
    """A field is None where the file is silent. A file may also turn a step off, which gives its neutral value."""

    temperature: float | None = None
    """0 takes the likeliest token."""
    top_k: int | None = None
    """At least 1. Off is ALL_TOKENS."""
    top_p: float | None = None
    """From 0 to 1. Off is 1."""
    min_p: float | None = None
    """From 0 to 1. Off is 0."""
    repeat_penalty: float | None = None
    """Above 0. Off is 1."""
    repeat_last_n: int | None = None
    """How many of the latest tokens the penalty sees. Off is 0, and the whole context ALL_TOKENS."""


ALL_TOKENS = 2**31 - 1
"""A count that no vocabulary or context reaches."""


def sampling_defaults(metadata: Mapping[str, Any]) -> SamplingDefaults:
    """Reads the keys as llama.cpp does, to which a value past either end of its range means the same as that end."""

    def number(key: str, low: float = -math.inf, high: float = math.inf) -> float | None:
        if (value := metadata.get(f"general.sampling.{key}")) is None:
            return None
        if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
            raise FormatError(f"general.sampling.{key} must be a finite number, found {value!r:.80}")
        return float(min(max(value, low), high))

    def count(key: str, least: int) -> int | None:
        if (value := number(key, high=ALL_TOKENS)) is None:
            return None
        if not value.is_integer():
            raise FormatError(f"general.sampling.{key} must be an integer, found {value!r}")
        return int(value) if value >= least else ALL_TOKENS

    if (penalty := number("penalty_repeat")) is not None and penalty <= 0:
        raise FormatError(f"general.sampling.penalty_repeat must be above 0, found {penalty!r}")
    return SamplingDefaults(
        temperature=number("temp", low=0),
        top_k=count("top_k", least=1),
        top_p=number("top_p", 0, 1),
        min_p=number("min_p", 0, 1),
        repeat_penalty=penalty,
        repeat_last_n=count("penalty_last_n", least=0),
    )
