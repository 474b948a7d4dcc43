"""Qwen3.5's recurrent layer: the gated delta rule between its projections."""

from qdequant.device import Array
from qdequant.models.layers.context import ForwardContext, LayerLoader
from qdequant.models.layers.delta_rule import DeltaRule, DeltaShape, DeltaWeights
from qdequant.models.layers.linear import Linear
from qdequant.models.layers.merged_linear import MergedLinear
from qdequant.models.layers.norm import Normalized
from qdequant.ptx import VECTOR_BYTES, WORD_BYTES

_VECTOR_FLOATS = VECTOR_BYTES // WORD_BYTES


class GatedDelta:
    def __init__(self, loader: LayerLoader, x_dtype: str, shape: DeltaShape) -> None:
        shape = shape._replace(max_drafts=loader.states.max_drafts)
        self._rule, self._state_layer = DeltaRule(loader.kernels, shape), loader.states.add_recurrent(shape)

        loader = loader.without_auto_int8()
        heads, values = shape.value_heads, shape.value_heads * shape.head_dim
        groups = {
            "attn_qkv_gate": {"attn_qkv": shape.channels, "attn_gate": values},
            "ssm_beta_alpha": {"ssm_beta": heads, "ssm_alpha": heads},
        }
        # The small matrices share a launch with the large, unless that would leave the results' rows unaligned.
        if heads % _VECTOR_FLOATS == 0 and not any(loader.has(f"{fused}.weight") for fused in groups):
            self._projections = [MergedLinear(loader, x_dtype, groups["attn_qkv_gate"] | groups["ssm_beta_alpha"])]
        else:
            self._projections = [MergedLinear(loader, x_dtype, sizes, fused) for fused, sizes in groups.items()]
        self._vectors = (
            loader.vector("ssm_conv1d.weight", shape.channels, shape.taps),
            loader.vector("ssm_dt.bias", heads),
            loader.vector("ssm_a", heads),
            loader.vector("ssm_norm.weight", shape.head_dim),
        )
        output_shape = loader.config.hidden_size, values
        self._output = Linear.load(loader, "ssm_out", output_shape, "float32", adds_to_residual=True)

    def __call__(self, x: Normalized, context: ForwardContext, residual: Array) -> Array:
        inputs = [result for projection in self._projections for result in projection(x, context)]
        weights, states = DeltaWeights(*(vector.array for vector in self._vectors)), context.recurrent_states
        return self._output(self._rule(states, self._state_layer, weights, context.entries, *inputs), context, residual)
