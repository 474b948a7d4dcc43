"""Gemma 3's text model: five layers with a window to each without, and norms on both sides of a branch."""

import math

from qdequant.models.checkpoint.config import Config
from qdequant.models.checkpoint.rope import DEFAULT_BASE, RopeConfig, local_rope
from qdequant.models.layers.attention import Attention
from qdequant.models.layers.context import LayerLoader
from qdequant.models.layers.decoder import Decoder, ResidualBlock
from qdequant.models.layers.mlp import MLP
from qdequant.models.layers.norm import RMSNorm
from qdequant.models.layers.rope import Rope

GLOBAL_INTERVAL = 6
LAYERS_OF_27B = 62
"""The 27B divides its scores by the root of hidden_size / heads, which is not its heads' size. No key says so."""


def build(model: LayerLoader) -> Decoder:
    config, blocks = model.config, []
    global_rope, window_rope = Rope(model, config.rope), Rope(model, unscaled_rope(config))
    scale = (config.hidden_size // config.heads.queries) ** -0.5 if config.num_layers == LAYERS_OF_27B else None
    for layer, window in zip(model.layers(), config.windows(GLOBAL_INTERVAL), strict=True):
        attention_norm, mlp_norm = RMSNorm(layer, "attn_norm"), RMSNorm(layer, "ffn_norm")
        rope = window_rope if window else global_rope
        attention = Attention(
            layer, attention_norm.dtype, rope, window=window, scale=scale, has_head_norms=True, adds_to_residual=False
        )
        mlp = MLP(layer, mlp_norm.dtype, "gelu_tanh", adds_to_residual=False)
        blocks += [
            ResidualBlock(attention_norm, attention, layer.vector("post_attention_norm.weight", config.hidden_size)),
            ResidualBlock(mlp_norm, mlp, layer.vector("post_ffw_norm.weight", config.hidden_size)),
        ]
    return Decoder(model, blocks, embedding_scale=math.sqrt(config.hidden_size))


def unscaled_rope(config: Config) -> RopeConfig:
    """The layers with a window have the default base and no scaling, whatever the others have."""
    return local_rope(config.keys, config.rope._replace(base=DEFAULT_BASE, factor=1, yarn=None))
