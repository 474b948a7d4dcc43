"""RoPE. The K/V cache applies it, in one kernel with the heads' norms and the append."""

from qdequant.device import Array
from qdequant.errors import FormatError
from qdequant.kvcache.rope import RopeLayout, RopeWeights, Temperature
from qdequant.models.checkpoint.rope import RopeConfig
from qdequant.models.checkpoint.weights import Floats, Weights
from qdequant.models.layers.context import LayerLoader

DIVISORS, _NO_TEMPERATURE = "rope_freqs.weight", Temperature()


def read_divisors(weights: Weights, rope: RopeConfig) -> Floats | None:
    if DIVISORS not in weights:
        return None
    if not ((divisors := weights.values(DIVISORS, (rope.channels // 2,))) > 0).all():
        raise FormatError(f"{DIVISORS} must be positive, found {divisors.min()}")
    return divisors


class Rope:
    """Turns each channel of a head's first half with one of its second, or with its neighbour if `is_interleaved`."""

    def __init__(
        self,
        loader: LayerLoader,
        rope: RopeConfig,
        is_interleaved: bool = False,
        temperature: Temperature = _NO_TEMPERATURE,
        takes_divisors: bool = True,
    ) -> None:
        divisors = read_divisors(loader.weights, rope) if takes_divisors else None
        self._frequencies = loader.weights.keep(rope.frequencies(divisors))
        self._config, self._is_interleaved, self._epsilon = rope, is_interleaved, loader.config.epsilon
        self.channels, self._temperature = rope.channels, temperature

    def layout(self, has_norms: bool, normalizes_values: bool = False) -> RopeLayout:
        return RopeLayout(self._config.channels, self._is_interleaved, has_norms, normalizes_values)

    def weights(self, q_norm: Array, k_norm: Array) -> RopeWeights:
        frequencies, magnitude = self._frequencies.array, self._config.magnitude
        return RopeWeights(frequencies, magnitude, self._epsilon, q_norm, k_norm, self._temperature)
