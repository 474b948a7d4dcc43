"""RoPE's frequencies, with linear and YaRN scaling as llama.cpp computes them."""

import math
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from qdequant.errors import FormatError
from qdequant.models.keys import Keys

_DEFAULT_BASE = 10000.0
_YARN_FAST_TURNS, _YARN_SLOW_TURNS = 32.0, 1.0
"""A pair that turns this often in the original context keeps its frequency, or is slowed by the whole factor."""
_CIRCLE = 2**32
_TEXT_AXES = 3
"""Qwen3.5 deals its pairs out in turn to time, height and width, which are all the same for text."""


class Rope(NamedTuple):
    channels: int
    """The first so many of a head turn."""
    base: float
    slowing: float
    yarn_context: int
    """The original context, or 0 without YaRN."""
    gain: float

    @property
    def magnitude(self) -> float:
        return self.gain * (1 + 0.1 * math.log(self.slowing) if self.yarn_context and self.slowing > 1 else 1)

    def frequencies(self, divisors: npt.NDArray[np.float32] | None) -> npt.NDArray[np.uint32]:
        """Each pair's turn from one position to the next, at 2^32 to the circle. Llama 3's files have `divisors`."""
        pairs = np.arange(self.channels // 2)
        plain = self.base ** (-2 * pairs / self.channels) / (1 if divisors is None else divisors)
        slowed_share = self._yarn_ramp(pairs) if self.yarn_context else 1
        radians = plain * (1 - slowed_share + slowed_share / self.slowing)
        return np.asarray(np.rint(radians / math.tau * _CIRCLE) % _CIRCLE, np.uint32)

    def _yarn_ramp(self, pairs: npt.NDArray[np.int64]) -> npt.NDArray[np.float64]:
        def pair_that_makes(turns: float) -> float:
            return self.channels / 2 * math.log(self.yarn_context / (turns * math.tau), self.base)

        first = max(math.floor(pair_that_makes(_YARN_FAST_TURNS)), 0)
        last = min(math.ceil(pair_that_makes(_YARN_SLOW_TURNS)), self.channels - 1)
        return np.clip((pairs - first) / max(last - first, 0.001), 0, 1)


def read_rope(keys: Keys, head_dim: int, context: int) -> Rope:
    channels = keys.count("rope.dimension_count", head_dim)
    if channels % 4 or channels > head_dim:
        name = keys.name("rope.dimension_count")
        raise NotImplementedError(f"{name} must be a multiple of 4, up to the head's {head_dim}, found {channels}")
    _check_sections(keys, channels // 2)
    keys.one_of("rope.dimension_count_swa", channels)
    keys.one_of("rope.scaling.yarn_beta_fast", _YARN_FAST_TURNS)
    keys.one_of("rope.scaling.yarn_beta_slow", _YARN_SLOW_TURNS)
    scaling = keys.one_of("rope.scaling.type", "linear", "none", "yarn")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0))
    original = keys.count("rope.scaling.original_context_length", 0, least=0) or context
    return Rope(
        channels,
        _base(keys, "rope.freq_base", _DEFAULT_BASE),
        slowing=1 if scaling == "none" else factor or 1,
        yarn_context=original if scaling == "yarn" else 0,
        gain=keys.number("rope.scaling.attn_factor", 1),
    )


def local_rope(keys: Keys, rope: Rope, is_plain: bool) -> Rope:
    """That of the layers with a window."""
    if is_plain:
        rope = rope._replace(base=_DEFAULT_BASE, slowing=1)
    return rope._replace(base=_base(keys, "rope.freq_base_swa", rope.base))


def _base(keys: Keys, key: str, default: float) -> float:
    if (base := keys.number(key, default)) <= 1:
        raise FormatError(f"{keys.name(key)} must be over 1, found {base}")
    return base


def _check_sections(keys: Keys, pairs: int) -> None:
    """A pair that no section of text takes would not turn."""
    sections = keys.get("rope.dimension_sections", [pairs] * _TEXT_AXES)
    is_valid = isinstance(sections, list) and len(sections) >= _TEXT_AXES and all(type(n) is int for n in sections)
    places = (pair % sum(sections) for pair in range(pairs))
    if not is_valid or sum(sections) <= 0 or any(at // _TEXT_AXES >= sections[at % _TEXT_AXES] for at in places):
        name = keys.name("rope.dimension_sections")
        raise NotImplementedError(f"{name} must give all {pairs} pairs to a text's position, found {sections!r}")
