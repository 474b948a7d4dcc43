"""DeepSeek V2 and its heirs: latent attention, a few dense layers, and then routed and shared experts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from gguf import ExpertGatingFuncType as Gating
from numpy.typing import NDArray

from benchmarks.shaped.shape import (
    ROUTED_NORM_WEIGHT,
    Family,
    Keys,
    Parts,
    Shape,
    Yarn,
    mlp,
    mlp_or_experts,
    mtp,
    router,
    vectors,
    without,
)

_LATENT_DIM = 512


@dataclass(frozen=True)
class DeepSeek2(Family):
    """The shape's `head_dim` is that of a query, with its turning part."""

    query_rank: int | None = 1536
    value_dim: int = 128
    dense_layers: int = 1
    shared_experts: int = 1
    groups: int = 1
    used_groups: int = 1
    gating: Gating = Gating.SIGMOID
    """A sigmoid comes with a bias for the choice, and with weights that are normalized."""
    states_gating: bool = True
    weights_scale: float = 1.0

    fewest_layers = 2
    # Small latents keep the first layer's attention from drowning the embedding, which tells the tokens apart.
    constants: ClassVar[Mapping[str, float]] = {"ffn_norm": ROUTED_NORM_WEIGHT, "attn_kv_a_norm": 0.001}

    def scaled(self, share: float) -> "DeepSeek2":
        """llama.cpp infers a missing rank or gating from the number of layers, so with another both are stated."""
        dense_layers = math.ceil(self.dense_layers * share)
        return replace(self, dense_layers=dense_layers, query_rank=self.query_rank or 0, states_gating=True)

    def keys(self, shape: Shape) -> Keys:
        keys = super().keys(shape) | {
            "attention.key_length": _LATENT_DIM + shape.rope_dims,
            "attention.value_length": _LATENT_DIM,
            "attention.key_length_mla": shape.head_dim,
            "attention.value_length_mla": self.value_dim,
            "attention.q_lora_rank": self.query_rank,
            "attention.kv_lora_rank": _LATENT_DIM,
            "leading_dense_block_count": self.dense_layers,
            "expert_shared_count": self.shared_experts,
            "expert_group_count": self.groups,
            "expert_group_used_count": self.used_groups,
            "expert_gating_func": self.gating.value if self.states_gating else None,
            "expert_weights_scale": self.weights_scale,
            "expert_weights_norm": True if self.gating == Gating.SIGMOID else None,
            "nextn_predict_layers": 1 if shape.has_mtp else None,
        }
        return {key: value for key, value in keys.items() if value is not None}

    def layer_parts(self, shape: Shape, layer: int) -> Parts:
        width = shape.width
        parts = vectors(width, "attn_norm", "ffn_norm") | self._queries(shape) | self._expansion(shape)
        parts["attn_kv_a_mqa"] = (_LATENT_DIM + shape.rope_dims, width)
        parts["attn_kv_a_norm"] = (_LATENT_DIM,)
        parts["attn_output"] = (width, shape.heads * self.value_dim)
        if layer < self.dense_layers:
            return parts | mlp(width, shape.ffn)
        parts |= router(shape) | mlp_or_experts(shape) | mlp(width, self.shared_experts * shape.expert_ffn, "_shexp")
        if self.gating == Gating.SIGMOID:
            parts["exp_probs_b.bias"] = (shape.experts,)
        if layer == shape.layers:
            tables = "nextn.embed_tokens", "nextn.shared_head_head"
            parts |= mtp(width) | dict.fromkeys(tables, (shape.vocabulary, width))
        return parts

    def floats(self, part: str, sizes: tuple[int, ...], random: np.random.Generator) -> NDArray[Any]:
        # Larger logits would saturate a sigmoid, and then, like a larger bias, leave the choice to the bias.
        if part == "ffn_gate_inp":
            return random.normal(0, 1 / (ROUTED_NORM_WEIGHT * math.sqrt(sizes[-1])), sizes)
        if part == "exp_probs_b.bias":
            return random.normal(0, 0.005, sizes)
        return super().floats(part, sizes, random)

    def _queries(self, shape: Shape) -> Parts:
        queries, rank = shape.heads * shape.head_dim, self.query_rank
        if not rank:
            return {"attn_q": (queries, shape.width)}
        return {"attn_q_a": (rank, shape.width), "attn_q_a_norm": (rank,), "attn_q_b": (queries, rank)}

    def _expansion(self, shape: Shape) -> Parts:
        """What turns a latent into each head's key and value."""
        return {
            "attn_k_b": (shape.heads, _LATENT_DIM, shape.head_dim - shape.rope_dims),
            "attn_v_b": (shape.heads, self.value_dim, _LATENT_DIM),
        }


class OlderDeepSeek2(DeepSeek2):
    """As converted before llama.cpp cached latents: one matrix gives keys and values, and several keys are missing."""

    def keys(self, shape: Shape) -> Keys:
        newer = (
            *("attention.key_length_mla", "attention.value_length_mla"),
            *("expert_gating_func", "expert_group_count", "expert_group_used_count"),
            *("rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"),
        )
        return without(super().keys(shape), *newer) | {
            "attention.head_count_kv": shape.heads,
            "attention.key_length": shape.head_dim,
            "attention.value_length": self.value_dim,
        }

    def _expansion(self, shape: Shape) -> Parts:
        return {"attn_kv_b": (shape.heads * (shape.head_dim - shape.rope_dims + self.value_dim), _LATENT_DIM)}


_LITE: dict[str, Any] = {"query_rank": None, "shared_experts": 2, "gating": Gating.SOFTMAX}
_V2_LITE = Shape(
    "deepseek2",
    DeepSeek2(**_LITE),
    layers=27,
    width=2048,
    heads=16,
    kv_heads=1,
    ffn=10944,
    vocabulary=102400,
    head_dim=192,
    rope_dims=64,
    rope_base=1e4,
    yarn=Yarn(40.0, 4096, log_multiplier=0.0707),
    context=163840,
    epsilon=1e-6,
    experts=64,
    used_experts=6,
    expert_ffn=1408,
)
_R1 = _V2_LITE._replace(  # the converter drops its block for multi-token prediction
    family=DeepSeek2(dense_layers=3, groups=8, used_groups=4, weights_scale=2.5),
    layers=61,
    width=7168,
    heads=128,
    ffn=18432,
    vocabulary=129280,
    yarn=Yarn(40.0, 4096, log_multiplier=0.1),
    experts=256,
    used_experts=8,
    expert_ffn=2048,
    default_layers=2,
)

SHAPES = {
    "deepseek-v2-lite": _V2_LITE,
    "deepseek-v2-lite-kv-b": _V2_LITE._replace(family=OlderDeepSeek2(**_LITE)),
    "deepseek-v2": _V2_LITE._replace(
        family=DeepSeek2(shared_experts=2, groups=8, used_groups=3, gating=Gating.SOFTMAX, weights_scale=16.0),
        layers=60,
        width=5120,
        heads=128,
        ffn=12288,
        experts=160,
        expert_ffn=1536,
        default_layers=3,
    ),
    "deepseek-r1": _R1,
    "kimi-k2": _R1._replace(
        family=DeepSeek2(weights_scale=2.827),
        heads=64,
        vocabulary=163840,
        rope_base=5e4,
        yarn=Yarn(32.0, 4096, log_multiplier=0.1, beta_fast=1.0),
        context=131072,
        experts=384,
    ),
    "glm-4.7-flash": Shape(
        "deepseek2",
        DeepSeek2(query_rank=768, value_dim=256, states_gating=False, weights_scale=1.8),
        layers=47,
        width=2048,
        heads=20,
        kv_heads=1,
        ffn=10240,
        vocabulary=154880,
        head_dim=256,
        rope_dims=64,
        rope_base=1e6,
        context=202752,
        experts=64,
        used_experts=4,
        expert_ffn=1536,
        has_mtp=True,
    ),
}
