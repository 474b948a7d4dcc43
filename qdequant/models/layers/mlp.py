"""The gated feed-forward network."""

from typing import Any

from qdequant.device import Array
from qdequant.models.layers.context import ForwardContext, LayerLoader
from qdequant.models.layers.linear import Linear, Routing
from qdequant.models.layers.norm import Normalized
from qdequant.models.layers.pointwise import Gate
from qdequant.ops.linear.call import ACTIVATIONS, ExpertPool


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
        pool: ExpertPool | None = None,
    ) -> None:
        config, is_routed = loader.config, suffix == "_exps"
        experts, per_token = ((config.num_experts,), config.experts_per_token) if is_routed else ((), 0)
        up, gate, down = (f"ffn_{name}{suffix}" for name in ("up", "gate", "down"))
        # One product does it all wherever `linear` has the activation, and the gate has no bias.
        is_apart = activation not in ACTIVATIONS or loader.has(f"{gate}.bias")
        self.down = Linear.load(
            loader.without_auto_int8() if loader.is_early else loader,  # for their size, these err the most
            down,
            (*experts, config.hidden_size, None),
            "float32",
            experts_per_token=per_token,
            pool=pool,
            sums_experts=is_routed,
            adds_to_residual=adds_to_residual,
            takes_intermediate=not (is_apart or exposes_intermediate),
        )

        def load(name: str, **fused: Any) -> Linear:
            shape = *experts, self.down.in_features, config.hidden_size
            return Linear.load(loader, name, shape, x_dtype, experts_per_token=per_token, pool=pool, **fused)

        self._gate = (load(gate), Gate(loader, activation)) if is_apart else None
        if is_apart:
            self._up = load(up)
        else:
            self._up = load(up, gate=gate, activation=activation, gives_intermediate=self.down.takes_intermediate)
        self.matrices = [*self._up.matrices, *(self._gate[0].matrices if self._gate else ()), *self.down.matrices]

    def __call__(self, x: Array | Normalized, context: ForwardContext, residual: Array) -> Array:
        return self.down(self.intermediate(x, context), context, residual)

    def intermediate(self, x: Array | Normalized, context: ForwardContext, routing: Routing | None = None) -> Array:
        """The input of `down`."""
        up = self._up(x, context, routing=routing)
        if self._gate is None:
            return up
        gate, activation = self._gate
        return activation(up, gate(x, context, routing=routing))
