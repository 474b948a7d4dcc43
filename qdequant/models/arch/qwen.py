"""Qwen2 and 2.5, whose projections have biases; and Qwen3, which has norms on its heads and may have experts."""

from qdequant.models.layers.attention import Attention
from qdequant.models.layers.context import LayerLoader
from qdequant.models.layers.decoder import Decoder, ResidualBlock
from qdequant.models.layers.mlp import MLP
from qdequant.models.layers.moe import MoE
from qdequant.models.layers.norm import RMSNorm
from qdequant.models.layers.rope import Rope


def build(model: LayerLoader) -> Decoder:
    config = model.config
    rope, blocks = Rope(model, config.rope), []
    for layer in model.layers():
        attention_norm, mlp_norm = RMSNorm(layer, "attn_norm"), RMSNorm(layer, "ffn_norm")
        attention = Attention(layer, attention_norm.dtype, rope, has_head_norms=config.architecture != "qwen2")
        mlp = MoE(layer, mlp_norm.dtype) if config.num_experts else MLP(layer, mlp_norm.dtype)
        blocks += [ResidualBlock(attention_norm, attention), ResidualBlock(mlp_norm, mlp)]
    return Decoder(model, blocks)
