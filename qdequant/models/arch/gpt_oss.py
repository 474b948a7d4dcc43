"""gpt-oss: every other layer has a window, attention has sinks, and the experts have a clamped activation."""

from qdequant.models.checkpoint.rope import local_rope
from qdequant.models.layers.attention import Attention
from qdequant.models.layers.context import LayerLoader
from qdequant.models.layers.decoder import Decoder, ResidualBlock
from qdequant.models.layers.moe import MoE
from qdequant.models.layers.norm import RMSNorm
from qdequant.models.layers.rope import Rope

_GLOBAL_INTERVAL = 2


def build(model: LayerLoader) -> Decoder:
    config, blocks = model.config, []
    global_rope, window_rope = Rope(model, config.rope), Rope(model, local_rope(config.keys, config.rope))
    for layer, window in zip(model.layers(), config.windows(_GLOBAL_INTERVAL), strict=True):
        attention_norm, moe_norm = RMSNorm(layer, "attn_norm"), RMSNorm(layer, "post_attention_norm")
        rope = window_rope if window else global_rope
        attention = Attention(layer, attention_norm.dtype, rope, window=window, has_sinks=True)
        moe = MoE(layer, moe_norm.dtype, "clamped")
        blocks += [ResidualBlock(attention_norm, attention), ResidualBlock(moe_norm, moe)]
    return Decoder(model, blocks)
