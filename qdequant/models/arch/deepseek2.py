"""DeepSeek V2 to R1, Kimi K2 and GLM-4.7-Flash: latent attention, and after a few dense layers many small experts."""

import math

from qdequant.models.checkpoint.config import Config, in_whole_vectors
from qdequant.models.checkpoint.gating import read_gating
from qdequant.models.checkpoint.rope import RopeConfig, read_rope, yarn_mscale
from qdequant.models.layers.context import LayerLoader
from qdequant.models.layers.decoder import Decoder, ResidualBlock
from qdequant.models.layers.latent_attention import LatentAttention, LatentShape
from qdequant.models.layers.mlp import MLP
from qdequant.models.layers.moe import CHOICE_BIAS, MoE
from qdequant.models.layers.mtp import MtpLayers
from qdequant.models.layers.norm import RMSNorm
from qdequant.models.layers.rope import Rope

_KEY_DIM, _RANK, _TURNED = "attention.key_length_mla", "attention.kv_lora_rank", "rope.dimension_count"
_MAX_RANK, _MAX_TURNED = 512, 64
"""The widest row of the K/V cache."""


def build(model: LayerLoader) -> Decoder:
    return Decoder(model, [block for layer in model.layers() for block in _blocks(layer)])


def mtp_layers(layer: LayerLoader) -> MtpLayers:
    return MtpLayers(_blocks(layer))


def _blocks(layer: LayerLoader) -> list[ResidualBlock]:
    config, keys = layer.config, layer.config.keys
    keys.one_of("attention.temperature_scale", 0)
    keys.at_most(_RANK, _MAX_RANK)
    keys.at_most(_TURNED, min(_MAX_TURNED, keys.count(_KEY_DIM) - 1))
    rope = read_rope(keys, in_whole_vectors(keys, _TURNED))
    attention_norm, mlp_norm = RMSNorm(layer, "attn_norm"), RMSNorm(layer, "ffn_norm")
    shape = _latent_shape(config, rope, has_query_rank=not layer.has("attn_q.weight"))
    attention = LatentAttention(layer, attention_norm.dtype, Rope(layer, rope, is_interleaved=True), shape)
    # Not by `leading_dense_block_count`, which the converter leaves at 0 for a config that lists its layers' kinds.
    mlp = _experts(layer, mlp_norm.dtype) if layer.has("ffn_gate_inp.weight") else MLP(layer, mlp_norm.dtype)
    return [ResidualBlock(attention_norm, attention), ResidualBlock(mlp_norm, mlp)]


def _experts(layer: LayerLoader, x_dtype: str) -> MoE:
    gating = read_gating(layer.config, layer.has(CHOICE_BIAS))
    has_shared = layer.config.keys.count("expert_shared_count", least=0)
    return MoE(layer, x_dtype, gating=gating, shared_expert="plain" if has_shared else None)


def _latent_shape(config: Config, rope: RopeConfig, has_query_rank: bool) -> LatentShape:
    keys = config.keys
    rank, key_dim, value_dim = (in_whole_vectors(keys, key) for key in (_RANK, _KEY_DIM, "attention.value_length_mla"))
    query_rank = in_whole_vectors(keys, "attention.q_lora_rank") if has_query_rank else 0
    mscale = yarn_mscale(rope.factor, keys.number("rope.scaling.yarn_log_multiplier", 0)) if rope.yarn else 1
    return LatentShape(
        keys.count("attention.head_count"), query_rank, rank, key_dim, value_dim, mscale**2 / math.sqrt(key_dim)
    )
