"""Ministral 3 and Devstral, text only: a Llama whose queries grow with each multiple of its original context."""

from qdequant.kvcache.rope import Temperature
from qdequant.models.arch import llama
from qdequant.models.layers.context import LayerLoader
from qdequant.models.layers.decoder import Decoder
from qdequant.models.layers.rope import Rope


def build(model: LayerLoader) -> Decoder:
    keys = model.config.keys
    original_context = keys.count("rope.scaling.original_context_length", 0, least=0) or keys.count("context_length")
    temperature = Temperature(keys.number("attention.temperature_scale", 0), original_context)
    return llama.build_with(model, Rope(model, model.config.rope, is_interleaved=True, temperature=temperature))
