"""Qwen3.8-Flash-Next's text model: Qwen3.5's layers on parallel residual streams, with n-grams and sparse attention."""

import warnings

from qdequant.errors import FormatError
from qdequant.models.arch import qwen35
from qdequant.models.layers.attention import Attention
from qdequant.models.layers.context import LayerLoader
from qdequant.models.layers.decoder import Block, Branch, Decoder
from qdequant.models.layers.gated_delta import GatedDelta
from qdequant.models.layers.indexer import Indexer
from qdequant.models.layers.moe import MoE
from qdequant.models.layers.mtp import MtpLayers
from qdequant.models.layers.ngrams import NgramBlock
from qdequant.models.layers.rope import Rope
from qdequant.models.layers.streams import Mixer, StreamBlock, StreamOutput, Streams


def build(model: LayerLoader) -> Decoder:
    config, streams, keys = model.config, Streams(model), model.config.keys
    ngram_layers = keys.integers("ple.layers") if keys.get("ple.layers", []) else []
    if len(ngram_layers) > 1:  # a file has the hashes of only one
        raise FormatError(f"{keys.name('ple.layers')} must name at most one layer, found {ngram_layers}")
    blocks: list[Block] = [streams]
    for layer, is_recurrent in zip(model.layers(), qwen35.recurrent_layers(config), strict=True):
        if layer.number in ngram_layers:
            blocks.append(NgramBlock(layer, streams))
        blocks += _blocks(layer, streams, is_recurrent)
    return Decoder(model, blocks, output=StreamOutput(model, streams, "output_hc"))


def mtp_layers(layer: LayerLoader) -> MtpLayers:
    streams = Streams(layer)
    return MtpLayers(_blocks(layer, streams, is_recurrent=False), StreamOutput(layer, streams, "nextn.hc_head"))


def _blocks(layer: LayerLoader, streams: Streams, is_recurrent: bool) -> list[StreamBlock]:
    first, second = Mixer(layer, streams, "hc_attn"), Mixer(layer, streams, "hc_ffn")
    branch = _delta_rule(layer, first.dtype) if is_recurrent else _attention(layer, first.dtype)
    experts = MoE(layer, second.dtype, shared_expert="gated")
    return [StreamBlock(layer, first, branch), StreamBlock(layer, second, experts)]


def _delta_rule(layer: LayerLoader, x_dtype: str) -> Branch:
    return GatedDelta(layer, x_dtype, qwen35.delta_shape(layer.config)._replace(has_sigmoid_gate=True))


def _attention(layer: LayerLoader, x_dtype: str) -> Branch:
    keys, rope = layer.config.keys, Rope(layer, layer.config.rope)
    if block_positions := keys.count("attention.compress_ratios", 0, least=0, layer=layer.number):
        indexer = Indexer(layer, x_dtype, rope, block_positions)
    else:
        indexer = None
        _leave_indexer(layer)
    return Attention(layer, x_dtype, rope, has_head_norms=True, has_gate=True, indexer=indexer)


def _leave_indexer(layer: LayerLoader) -> None:
    """A ratio of 0 means dense attention, as in llama.cpp. Its converter writes that with transformers 5.27."""
    if layer.has("indexer.q_proj.weight"):
        layer.weights.leave(f"{layer.prefix}indexer.")
        name = layer.config.keys.name("attention.compress_ratios")
        warnings.warn(f"{name} is 0, so attention is dense, unlike the trained model's in long texts", stacklevel=1)
