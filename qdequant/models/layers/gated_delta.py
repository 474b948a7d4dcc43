"""Qwen3.5's recurrent layer: the gated delta rule between its projections."""

from qdequant.device import Array
from qdequant.models.layers.context import ForwardContext, LayerLoader
from qdequant.models.layers.delta_rule import DeltaRule, DeltaShape, DeltaWeights
from qdequant.models.layers.linear import Linear, MergedLinear
from qdequant.models.layers.norm import Normalized


class GatedDelta:
    def __init__(self, loader: LayerLoader, x_dtype: str, shape: DeltaShape) -> None:
        shape = shape._replace(max_drafts=loader.states.max_drafts)
        self._rule, self._state_layer = DeltaRule(loader.kernels, shape), len(loader.states.recurrent)
        loader.states.recurrent.append(shape)

        heads, values = shape.value_heads, shape.value_heads * shape.head_dim
        sizes = {"attn_qkv": shape.channels, "attn_gate": values}
        self._qkv_and_gate = MergedLinear(loader, x_dtype, sizes, fused="attn_qkv_gate")
        self._rates = MergedLinear(loader, x_dtype, {"ssm_beta": heads, "ssm_alpha": heads}, fused="ssm_beta_alpha")
        self._vectors = (
            loader.vector("ssm_conv1d.weight", shape.channels, shape.taps),
            loader.vector("ssm_dt.bias", heads),
            loader.vector("ssm_a", heads),
            loader.vector("ssm_norm.weight", shape.head_dim),
        )
        output_shape = loader.config.hidden_size, values
        self._output = Linear.load(loader, "ssm_out", output_shape, "float32", adds_to_residual=True)

    def __call__(self, x: Normalized, context: ForwardContext, residual: Array) -> Array:
        weights, inputs = DeltaWeights(*(vector.array for vector in self._vectors)), self._qkv_and_gate(x)
        states, entries = context.recurrent_states, context.entries
        return self._output(self._rule(states, self._state_layer, weights, entries, *inputs, *self._rates(x)), residual)
