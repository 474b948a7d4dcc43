"""Qwen3.5's text model and Qwen3-Next: three layers of the gated delta rule to each of gated attention."""

from qdequant.models.checkpoint.config import Config
from qdequant.models.layers.attention import Attention
from qdequant.models.layers.context import LayerLoader
from qdequant.models.layers.decoder import Decoder, ResidualBlock
from qdequant.models.layers.delta_rule import DeltaShape
from qdequant.models.layers.gated_delta import GatedDelta
from qdequant.models.layers.mlp import MLP
from qdequant.models.layers.moe import MoE
from qdequant.models.layers.mtp import MtpLayers
from qdequant.models.layers.norm import RMSNorm
from qdequant.models.layers.rope import Rope

_ATTENTION_INTERVAL = 4


def build(model: LayerLoader) -> Decoder:
    config = model.config
    rope, blocks = Rope(model, config.rope), []
    for layer, is_recurrent in zip(model.layers(), recurrent_layers(config), strict=True):
        blocks += [_delta_rule(layer) if is_recurrent else _attention(layer, rope), _feed_forward(layer)]
    return Decoder(model, blocks)


def mtp_layers(layer: LayerLoader) -> MtpLayers:
    return MtpLayers([_attention(layer, Rope(layer, layer.config.rope), separates_queries=True), _feed_forward(layer)])


def recurrent_layers(config: Config) -> list[bool]:
    listed = config.keys.flags("attention.recurrent_layers", config.num_layers)
    return listed or config.all_layers_but_every(config.keys.count("full_attention_interval", _ATTENTION_INTERVAL))


def _delta_rule(layer: LayerLoader) -> ResidualBlock:
    norm = RMSNorm(layer, "attn_norm")
    return ResidualBlock(norm, GatedDelta(layer, norm.dtype, delta_shape(layer.config)))


def _attention(layer: LayerLoader, rope: Rope, separates_queries: bool = False) -> ResidualBlock:
    norm = RMSNorm(layer, "attn_norm")
    branch = Attention(layer, norm.dtype, rope, has_head_norms=True, has_gate=True, separates_queries=separates_queries)
    return ResidualBlock(norm, branch)


def _feed_forward(layer: LayerLoader) -> ResidualBlock:
    norm = RMSNorm(layer, "post_attention_norm")
    mlp = MoE(layer, norm.dtype, shared_expert="gated") if layer.config.num_experts else MLP(layer, norm.dtype)
    return ResidualBlock(norm, mlp)


def delta_shape(config: Config) -> DeltaShape:
    sizes = ("group_count", "time_step_rank", "state_size", "conv_kernel")
    key_heads, value_heads, head_dim, taps = (config.keys.count(f"ssm.{size}") for size in sizes)
    config.keys.one_of("ssm.inner_size", value_heads * head_dim)
    is_grouped = config.architecture == "qwen3next"  # the converter reorders Qwen3.5's heads, but not these
    return DeltaShape(key_heads, value_heads, head_dim, taps, config.epsilon, has_grouped_heads=is_grouped)
