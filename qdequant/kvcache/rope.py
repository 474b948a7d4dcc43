"""RoPE as a model's cache applies it, on the way from the projections to the pages."""

from typing import NamedTuple

from qdequant.device import Array


class RopeLayout(NamedTuple):
    """What the kernels of kernels/kvcache/rope.cu are compiled for."""

    turned: int
    """The first so many of a head's channels turn."""
    interleaved: bool
    """Whether a channel turns with its neighbour, and not with one of the other half."""
    has_norms: bool
    """Whether each head of queries and keys is normalized first."""


class Temperature(NamedTuple):
    """Queries are multiplied by `1 + scale * log(1 + position // period)`, which sharpens attention in a long text."""

    scale: float = 0.0
    period: int = 1


class RopeWeights(NamedTuple):
    frequencies: Array
    """Each pair's turn from one position to the next, at 2^32 to the circle."""
    magnitude: float
    epsilon: float
    q_norm: Array = None
    k_norm: Array = None
    temperature: Temperature = Temperature()
