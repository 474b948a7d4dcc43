"""Llama 2 and 3, Mistral, Mixtral and SmolLM. Biases and a tied output head go by what the file holds."""

from qdequant.models.layers.attention import Attention
from qdequant.models.layers.context import LayerLoader
from qdequant.models.layers.decoder import Decoder, ResidualBlock
from qdequant.models.layers.mlp import MLP
from qdequant.models.layers.moe import MoE
from qdequant.models.layers.norm import RMSNorm
from qdequant.models.layers.rope import Rope


def build(model: LayerLoader) -> Decoder:
    return build_with(model, Rope(model, model.config.rope, is_interleaved=True))


def build_with(model: LayerLoader, rope: Rope) -> Decoder:
    blocks = []
    for layer in model.layers():
        attention_norm, mlp_norm = RMSNorm(layer, "attn_norm"), RMSNorm(layer, "ffn_norm")
        attention = Attention(layer, attention_norm.dtype, rope)
        mlp = MoE(layer, mlp_norm.dtype) if model.config.num_experts else MLP(layer, mlp_norm.dtype)
        blocks += [ResidualBlock(attention_norm, attention), ResidualBlock(mlp_norm, mlp)]
    return Decoder(model, blocks)
