"""RoPE's frequencies and magnitude, with linear and YaRN scaling as transformers computes them."""

import math
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from qdequant.errors import FormatError
from qdequant.models.checkpoint.keys import Keys

DEFAULT_BASE = 10000.0
_DEFAULT_BETA_FAST, _DEFAULT_BETA_SLOW = 32.0, 1.0
_CIRCLE = 2**32
_TEXT_AXES = 3
"""Qwen3.5 deals its pairs out in turn to time, height and width, which are all the same for text."""


class Yarn(NamedTuple):
    original_context: int
    beta_fast: float
    """A pair that turns this often in the original context, or more, keeps its frequency."""
    beta_slow: float
    """A pair that turns this often, or less, is slowed by the whole factor."""
    truncate: bool
    """Whether the ramp between those two pairs is widened to whole pairs."""
    attention_factor: float


class RopeConfig(NamedTuple):
    channels: int
    """The first so many of a head turn."""
    base: float
    factor: float
    """How many times scaling lengthens the context."""
    yarn: Yarn | None
    gain: float

    @property
    def magnitude(self) -> float:
        """The factor on the channels that turn, in both queries and keys."""
        return self.gain * (self.yarn.attention_factor if self.yarn else 1)

    def frequencies(self, divisors: npt.NDArray[np.float32] | None) -> npt.NDArray[np.uint32]:
        """Each pair's turn from one position to the next, at 2^32 to the circle. Llama 3's files have `divisors`."""
        pairs = np.arange(self.channels // 2)
        plain = self.base ** (-2 * pairs / self.channels) / (1 if divisors is None else divisors)
        slowed_share = self._ramp(self.yarn, pairs) if self.yarn else 1
        radians = plain * (1 - slowed_share + slowed_share / self.factor)
        return np.asarray(np.rint(radians / math.tau * _CIRCLE) % _CIRCLE, np.uint32)

    def _ramp(self, yarn: Yarn, pairs: npt.NDArray[np.int64]) -> npt.NDArray[np.float64]:
        def pair_that_makes(turns: float) -> float:
            return self.channels / 2 * math.log(yarn.original_context / (turns * math.tau), self.base)

        first, last = pair_that_makes(yarn.beta_fast), pair_that_makes(yarn.beta_slow)
        if yarn.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.channels - 1)
        return np.clip((pairs - first) / (last - first or 0.001), 0, 1)


def read_rope(keys: Keys, head_dim: int, suffix: str = "") -> RopeConfig:
    """The keys of a window's own channels and base have the suffix "_swa"."""
    channels = keys.count(key := f"rope.dimension_count{suffix}", head_dim)
    if channels % 4 or channels > head_dim:
        name = keys.name(key)
        raise NotImplementedError(f"{name} must be a multiple of 4, up to the head's {head_dim}, found {channels}")
    _check_sections(keys)
    base = _base(keys, f"rope.freq_base{suffix}", DEFAULT_BASE)
    return RopeConfig(channels, base, *_read_scaling(keys), gain=keys.number("rope.scaling.attn_factor", 1))


def scaled_context(keys: Keys) -> int:
    """The context that YaRN reaches, or 0 without YaRN."""
    factor, yarn = _read_scaling(keys)
    return int(yarn.original_context * factor) if yarn else 0


def yarn_mscale(factor: float, multiplier: float) -> float:
    """What YaRN multiplies a query or a key by, to make up for so many more positions."""
    return 1 + 0.1 * multiplier * math.log(max(factor, 1))


def local_rope(keys: Keys, rope: RopeConfig) -> RopeConfig:
    """The RoPE of the layers with a window, which is `rope` unless the file gives them a base of their own."""
    return rope._replace(base=_base(keys, "rope.freq_base_swa", rope.base))


def _read_scaling(keys: Keys) -> tuple[float, Yarn | None]:
    scaling = keys.one_of("rope.scaling.type", "linear", "none", "yarn")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0)) or 1
    return 1 if scaling == "none" else factor, _read_yarn(keys, factor) if scaling == "yarn" else None


def _read_yarn(keys: Keys, factor: float) -> Yarn:
    # YaRN's reference code weighs the ramp by this and transformers does not, so any other value is ambiguous.
    keys.one_of("rope.scaling.yarn_ext_factor", 1, -1)
    usual_attention_factor = yarn_mscale(factor, 1) / yarn_mscale(
        factor, keys.number("rope.scaling.yarn_log_multiplier", 0)
    )
    return Yarn(
        keys.count("rope.scaling.original_context_length", 0, least=0) or keys.count("context_length"),
        keys.number("rope.scaling.yarn_beta_fast", 0) or _DEFAULT_BETA_FAST,
        keys.number("rope.scaling.yarn_beta_slow", 0) or _DEFAULT_BETA_SLOW,
        keys.one_of("rope.scaling.yarn_truncate", True, False),
        keys.number("rope.scaling.yarn_attn_factor", usual_attention_factor),
    )


def _base(keys: Keys, key: str, default: float) -> float:
    if (base := keys.number(key, default)) <= 1:
        raise FormatError(f"{keys.name(key)} must be over 1, found {base}")
    return base


def _check_sections(keys: Keys) -> None:
    """However the pairs are dealt out to the axes of text, all turn alike. Those of a further axis would not turn."""
    sections = keys.get("rope.dimension_sections", [])
    if not isinstance(sections, list) or any(sections[_TEXT_AXES:]):
        name = keys.name("rope.dimension_sections")
        raise NotImplementedError(f"{name} must give pairs to only the first {_TEXT_AXES} axes, found {sections!r}")
