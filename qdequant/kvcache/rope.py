"""RoPE as a model's cache applies it, on the way from the projections to the pages."""

from typing import Any, NamedTuple

from qdequant.device import Array


class RopeLayout(NamedTuple):
    """What the kernels of kernels/kvcache/rope.cu are compiled for."""

    turned: int
    """The first so many of a head's channels turn."""
    interleaved: bool
    """Whether a channel turns with its neighbour, and not with one of the other half."""
    has_norms: bool
    """Whether each head of queries and keys is normalized first. A latent layer has its own way."""
    normalizes_values: bool = False
    """Whether each head of values is, with no weights."""


class Projections(NamedTuple):
    """Each is (rows, heads, width) in float32, before its norm and RoPE."""

    q: Array
    k: Array = None
    """None in a layer that reads another's keys and values."""
    v: Array = None
    """None in a latent layer too."""
    q_tail: Array = None
    """In a latent layer, the queries' channels that turn. `q` has the others, and may be float16."""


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

    @property
    def fields(self) -> tuple[Any, ...]:
        """Those of `ROPE`."""
        return self.frequencies, self.magnitude, self.epsilon, *self.temperature
