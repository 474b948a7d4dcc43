"""A file's RoPE as transformers' `rope_parameters`."""

import math
from typing import Any

import numpy as np

from qdequant.models.checkpoint.rope import RopeConfig
from qdequant.models.checkpoint.weights import Floats

_LLAMA3_CONTEXT, _LLAMA3_LOW, _LLAMA3_HIGH = 8192, 1.0, 4.0
"""What all of Meta's models have. A file keeps only the divisors that follow from these."""
_NEVER_TURNS = 1e29


def rope_parameters(rope: RopeConfig, divisors: Floats | None, context: int, usual_type: str | None) -> dict[str, Any]:
    """The type that the model was published with, where the file shows it, and else one that lists each frequency.

    `usual_type` is the `rope_type` of which the converter makes divisors in this architecture.
    """
    named = None
    if divisors is None:
        named = _scaled(rope)
    elif usual_type and not rope.yarn and rope.factor == rope.gain == 1:
        named = _llama3(rope, divisors) if usual_type == "llama3" else _proportional(divisors)
    return {"rope_theta": rope.base} | (named or _listed(rope, divisors, context))


def share_of(part: int, whole: int) -> float:
    """A `partial_rotary_factor`, whose product with `whole` transformers rounds down."""
    return part / whole if int(part / whole * whole) == part else math.nextafter(part / whole, 1)


def _scaled(rope: RopeConfig) -> dict[str, Any] | None:
    if (yarn := rope.yarn) and yarn.truncate:  # transformers overlooks `truncate` in a layer type's parameters
        return {
            "rope_type": "yarn",
            "factor": float(rope.factor),
            "original_max_position_embeddings": yarn.original_context,
            "beta_fast": yarn.beta_fast,
            "beta_slow": yarn.beta_slow,
            "attention_factor": rope.magnitude,
        }
    if yarn or rope.gain != 1:
        return None
    return {"rope_type": "default"} if rope.factor == 1 else {"rope_type": "linear", "factor": rope.factor}


def _proportional(divisors: Floats) -> dict[str, Any] | None:
    turning = int(np.count_nonzero(divisors < _NEVER_TURNS))
    if (divisors[:turning] != 1).any():
        return None
    return {"rope_type": "proportional", "partial_rotary_factor": share_of(turning, len(divisors))}


def _llama3(rope: RopeConfig, divisors: Floats) -> dict[str, Any] | None:
    factor, wavelengths = float(divisors.max()), math.tau * rope.base ** (np.arange(len(divisors)) / len(divisors))
    kept_share = np.clip((_LLAMA3_CONTEXT / wavelengths - _LLAMA3_LOW) / (_LLAMA3_HIGH - _LLAMA3_LOW), 0, 1)
    if not np.allclose(divisors * (kept_share + (1 - kept_share) / factor), 1, rtol=1e-5, atol=0):
        return None
    return {
        "rope_type": "llama3",
        "factor": factor,
        "original_max_position_embeddings": _LLAMA3_CONTEXT,
        "low_freq_factor": _LLAMA3_LOW,
        "high_freq_factor": _LLAMA3_HIGH,
    }


def _listed(rope: RopeConfig, divisors: Floats | None, context: int) -> dict[str, Any]:
    """LongRoPE has a divisor for each pair and any magnitude. With two equal lists, the length changes nothing."""
    scaling = np.full(rope.channels // 2, float(rope.factor))
    if rope.yarn:
        unscaled, scaled = (own.frequencies(None).clip(min=1) for own in (rope._replace(factor=1), rope))
        scaling = unscaled / scaled
    factors = (scaling if divisors is None else scaling * divisors).tolist()
    return {
        "rope_type": "longrope",
        "factor": 1.0,
        "original_max_position_embeddings": context,
        "short_factor": factors,
        "long_factor": factors,
        "attention_factor": rope.magnitude,
    }
