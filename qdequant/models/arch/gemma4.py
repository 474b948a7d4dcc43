"""Gemma 4's text models. Layers with a window and those without differ in their heads and in their RoPE.

The sparse one has experts beside each dense MLP. The small ones have per-layer embeddings, and their last layers read
the keys and values of earlier ones.
"""

import math

import numpy as np

from qdequant.errors import FormatError
from qdequant.models.checkpoint.rope import read_rope
from qdequant.models.layers.attention import Attention, SharedAttention
from qdequant.models.layers.context import ForwardContext, LayerLoader
from qdequant.models.layers.decoder import Block, Decoder, ResidualBlock
from qdequant.models.layers.layer_embeddings import SIZE_KEY, LayerEmbeddingBlock, LayerEmbeddings
from qdequant.models.layers.mlp import MLP
from qdequant.models.layers.moe import MoE
from qdequant.models.layers.norm import Norms, Residual, RMSNorm, SummedNorms, read_weight
from qdequant.models.layers.rope import DIVISORS, Rope

GLOBAL_INTERVAL = 6
SHARED_LAYERS = "attention.shared_kv_layers"


def build(model: LayerLoader) -> Decoder:
    config, size = model.config, model.config.hidden_size
    embeddings = LayerEmbeddings(model) if config.keys.count(SIZE_KEY, 0, least=0) else None
    first_shared = config.num_layers - config.keys.count(SHARED_LAYERS, 0, least=0)
    blocks: list[Block] = [embeddings] if embeddings else []
    latest = dict[int | None, Attention]()  # by window
    for layer, window in zip(model.layers(), config.windows(GLOBAL_INTERVAL), strict=True):
        norm, post_norm = RMSNorm(layer, "attn_norm"), layer.vector("post_attention_norm.weight", size)
        if layer.number < first_shared:
            latest[window] = _attention(layer, norm.dtype, window)
            blocks.append(ResidualBlock(norm, latest[window], post_norm))
        elif window in latest:
            blocks.append(ResidualBlock(norm, SharedAttention(layer, norm.dtype, latest[window]), post_norm))
        else:
            name = config.keys.name(SHARED_LAYERS)
            raise FormatError(f"{name} must leave layer {layer.number} an earlier one of its kind, found none")
        blocks.append(_SparseBlock(layer) if layer.has("ffn_gate_inp.weight") else _dense_block(layer))
        if embeddings:
            blocks.append(LayerEmbeddingBlock(layer, embeddings))
        if layer.has("layer_output_scale.weight"):
            blocks.append(_scaling(read_weight(layer, "layer_output_scale", 1).item()))
    return Decoder(model, blocks, embedding_scale=math.sqrt(size))


def _attention(layer: LayerLoader, x_dtype: str, window: int | None) -> Attention:
    suffix = "_swa" if window else ""
    heads = layer.config.heads_of(layer.number, suffix)
    if not window:  # only these say which of its pairs do not turn
        layer.weights.take(DIVISORS, (None,))
    return Attention(
        layer,
        x_dtype,
        Rope(layer, read_rope(layer.config.keys, heads.dim, suffix), takes_divisors=not window),
        heads=heads,
        window=window,
        scale=1,
        has_head_norms=True,
        normalizes_values=True,
        projects_values=bool(window) or layer.has("attn_v.weight") or layer.has("attn_qkv.weight"),
        adds_to_residual=False,
    )


def _dense_block(layer: LayerLoader) -> Block:
    norm, post_norm = RMSNorm(layer, "ffn_norm"), layer.vector("post_ffw_norm.weight", layer.config.hidden_size)
    return ResidualBlock(norm, MLP(layer, norm.dtype, "gelu_tanh", adds_to_residual=False), post_norm)


def _scaling(scale: float) -> Block:
    """The block before leaves a branch, and the norm that adds it takes the scale too."""
    return lambda residual, context: residual._replace(scale=scale)


class _SparseBlock:
    """The dense MLP, the experts and their router each have a norm of the residual. Each result has one more."""

    def __init__(self, layer: LayerLoader) -> None:
        size = layer.config.hidden_size
        router_weight = read_weight(layer, "ffn_gate_inp_norm") / math.sqrt(size)
        weights = [read_weight(layer, "ffn_norm"), read_weight(layer, "pre_ffw_norm_2"), router_weight]
        self._norms = Norms(layer, np.stack(weights))
        self._mlp = MLP(layer, self._norms.dtype, "gelu_tanh", adds_to_residual=False)
        self._moe = MoE(layer, self._norms.dtype, "gelu_tanh", adds_to_residual=False)
        self._sum = SummedNorms(layer, "post_ffw_norm_1", "post_ffw_norm_2")
        self._post_norm = layer.vector("post_ffw_norm.weight", size)

    def __call__(self, residual: Residual, context: ForwardContext) -> Residual:
        for_mlp, for_experts, for_router = self._norms.all_of(residual)
        dense, sparse = self._mlp(for_mlp, context, None), self._moe.routed_by(for_router, for_experts, context)
        return Residual(residual.values, self._sum(dense, sparse), self._post_norm.array)
