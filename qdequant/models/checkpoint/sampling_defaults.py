"""The sampling that a file recommends, in its `general.sampling` keys."""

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
