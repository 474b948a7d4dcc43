"""The gated feed-forward network."""

from typing import Any

from qdequant.device import Array
from qdequant.models.layers.context import ForwardContext, LayerLoader
from qdequant.models.layers.linear import Linear, Routing
from qdequant.models.layers.norm import Normalized
from qdequant.models.layers.pointwise import GATE_ACTIVATIONS, Gate
from qdequant.ops.linear.call import ACTIVATIONS


class MLP:
    """`down(activation(gate(x)) * up(x))`. With the suffix "_exps", each matrix is a stack of experts.

    With `exposes_intermediate`, the input of `down` is always float32, for the caller to change.
    """

    def __init__(
        self,
        loader: LayerLoader,
        x_dtype: str,
        activation: str = "silu",
        *,
        suffix: str = "",
        adds_to_residual: bool = True,
        exposes_intermediate: bool = False,
    ) -> None:
        config, is_routed = loader.config, suffix == "_exps"
        experts, per_token = ((config.num_experts,), config.experts_per_token) if is_routed else ((), 0)
        up, gate, both, down = (f"ffn_{name}{suffix}" for name in ("up", "gate", "gate_up", "down"))
        is_stacked = activation in GATE_ACTIVATIONS and loader.has(f"{both}.weight")
        # One product does it all wherever `linear` has the activation, and the file two matrices with no gate's bias.
        is_apart = activation in GATE_ACTIVATIONS and (activation not in ACTIVATIONS or loader.has(f"{gate}.bias"))
        self.down = Linear.load(
            loader.without_auto_int8() if loader.is_early else loader,  # for their size, these err the most
            down,
            (*experts, config.hidden_size, None),
            "float32",
            experts_per_token=per_token,
            sums_experts=is_routed,
            adds_to_residual=adds_to_residual,
            takes_intermediate=not (is_stacked or is_apart or exposes_intermediate),
        )

        def load(name: str, stacked: int = 1, **fused: Any) -> Linear:
            shape = *experts, stacked * self.down.in_features, config.hidden_size
            return Linear.load(loader, name, shape, x_dtype, experts_per_token=per_token, **fused)

        self._gate, self._activation = None, None
        if is_stacked:
            self._up, self._activation = load(both, stacked=2), Gate(loader, activation)
        elif is_apart:
            self._up, self._gate, self._activation = load(up), load(gate), Gate(loader, activation)
        else:
            self._up = load(up, gate=gate, activation=activation, gives_intermediate=self.down.takes_intermediate)

    def __call__(self, x: Normalized, context: ForwardContext, residual: Array) -> Array:
        return self.down(self.intermediate(x, context), context, residual)

    def intermediate(self, x: Array | Normalized, context: ForwardContext, routing: Routing | None = None) -> Array:
        """The input of `down`."""
        up, size = self._up(x, context, routing=routing), self.down.in_features
        if self._activation is None:
            return up
        if self._gate is None:
            return self._activation(up[..., size:], up[..., :size])
        return self._activation(up, self._gate(x, context, routing=routing))
