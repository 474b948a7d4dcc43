"""Gemma 4: local and global layers with heads of two sizes, and experts or per-layer inputs in some models."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from benchmarks.shaped.shape import Family, Keys, Parts, Shape, attention, head_norms, mlp, router, vectors, without

_GLOBAL_HEAD_DIM = 512


@dataclass(frozen=True)
class Gemma4(Family):
    """The shape's heads are those of the local layers."""

    global_interval: int = 6
    global_kv_heads: int = 0
    """If given, the global layers have so many, and take their values from the keys' matrix."""
    sharing_layers: int = 0
    """The last ones, which read the keys and values of earlier layers. Their files keep the unused matrices."""
    sharing_ffn_factor: int = 1
    layer_input_width: int = 0

    fewest_layers = 2
    # Under a scale below 1 a token's embedding fades, or the tied output would always repeat that token.
    constants: ClassVar[Mapping[str, float]] = {
        "layer_output_scale": 0.8,
        "post_ffw_norm": 1.0,
        "ffn_gate_inp.scale": 4.0,
        "ffn_down_exps.scale": 1.0,
    }

    def scaled(self, share: float) -> "Gemma4":
        return replace(self, sharing_layers=round(self.sharing_layers * share))

    def keys(self, shape: Shape) -> Keys:
        layers = [self._sizes(shape, layer) for layer in range(shape.layers)]
        return super().keys(shape) | {
            "feed_forward_length": [layer.ffn for layer in layers] if self.sharing_ffn_factor > 1 else shape.ffn,
            "attention.head_count_kv": [layer.kv_heads for layer in layers] if self.global_kv_heads else shape.kv_heads,
            **dict.fromkeys(("attention.key_length", "attention.value_length"), _GLOBAL_HEAD_DIM),
            **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa"), shape.head_dim),
            "rope.dimension_count": _GLOBAL_HEAD_DIM,
            "rope.dimension_count_swa": shape.rope_dims,
            "rope.freq_base_swa": 1e4,
            "attention.sliding_window_pattern": [layer.window > 0 for layer in layers],
            "attention.shared_kv_layers": shape.layers - self._caching_layers(shape),
            "embedding_length_per_layer_input": self.layer_input_width,
            "final_logit_softcapping": 30.0,
        }

    def outer_parts(self, shape: Shape) -> Parts:
        parts = super().outer_parts(shape) | {"rope_freqs": (_GLOBAL_HEAD_DIM // 2,)}
        if inputs := self.layer_input_width:
            parts["per_layer_token_embd"] = (shape.vocabulary, shape.layers * inputs)
            parts["per_layer_model_proj"] = (shape.layers * inputs, shape.width)
            parts["per_layer_proj_norm"] = (inputs,)
        return parts

    def layer_parts(self, shape: Shape, layer: int) -> Parts:
        own, width = self._sizes(shape, layer), shape.width
        parts = attention(own) | head_norms(own) | mlp(width, own.ffn) | {"layer_output_scale": (1,)}
        parts |= vectors(width, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
        if shape.experts:
            parts |= router(shape) | {
                **vectors(width, "ffn_gate_inp.scale", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"),
                "ffn_gate_up_exps": (shape.experts, 2 * shape.expert_ffn, width),
                "ffn_down_exps": (shape.experts, width, shape.expert_ffn),
                "ffn_down_exps.scale": (shape.experts,),
            }
        if inputs := self.layer_input_width:
            parts |= {"inp_gate": (inputs, width), "proj": (width, inputs), "post_norm": (width,)}
        return without(parts, "attn_v") if self.global_kv_heads and not own.window else parts

    def floats(self, part: str, sizes: tuple[int, ...], random: np.random.Generator) -> NDArray[Any]:
        if part == "rope_freqs":  # divisors, which leave only a quarter of the pairs turning
            return np.where(np.arange(sizes[0]) < sizes[0] // 4, 1.0, 1e30)
        return super().floats(part, sizes, random)

    def _caching_layers(self, shape: Shape) -> int:
        return max(shape.layers - self.sharing_layers, self.fewest_layers)

    def _sizes(self, shape: Shape, layer: int) -> Shape:
        """Those of one layer. The caching layers, like the sharing ones, end with a local and a global layer."""
        end = self._caching_layers(shape)
        if layer >= end:
            end, shape = shape.layers, shape._replace(ffn=shape.ffn * self.sharing_ffn_factor)
        if (end - 1 - layer) % self.global_interval:
            return shape
        return shape._replace(window=0, head_dim=_GLOBAL_HEAD_DIM, kv_heads=self.global_kv_heads or shape.kv_heads)


_12B = Shape(
    "gemma4",
    Gemma4(global_kv_heads=1),
    layers=48,
    width=3840,
    heads=16,
    kv_heads=8,
    ffn=15360,
    vocabulary=262144,
    head_dim=256,
    rope_dims=256,
    rope_base=1e6,
    context=262144,
    epsilon=1e-6,
    window=1024,
    has_tied_output=True,
)
_EDGE = _12B._replace(heads=8, context=131072, window=512)

SHAPES = {
    "gemma4-e2b": _EDGE._replace(
        family=Gemma4(global_interval=5, sharing_layers=20, sharing_ffn_factor=2, layer_input_width=256),
        layers=35,
        width=1536,
        kv_heads=1,
        ffn=6144,
    ),
    "gemma4-e4b": _EDGE._replace(
        family=Gemma4(sharing_layers=18, layer_input_width=256), layers=42, width=2560, kv_heads=2, ffn=10240
    ),
    "gemma4-12b": _12B,
    "gemma4-26b-a4b": _12B._replace(
        family=Gemma4(global_kv_heads=2), layers=30, width=2816, ffn=2112, experts=128, used_experts=8, expert_ffn=704
    ),
    "gemma4-31b": _12B._replace(
        family=Gemma4(global_kv_heads=4), layers=60, width=5376, heads=32, kv_heads=16, ffn=21504
    ),
}
