"""The Qwen models in which most layers have the gated delta rule in place of attention."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from gguf import GGMLQuantizationType as T
from numpy.typing import NDArray

from benchmarks.shaped.shape import (
    ROUTED_NORM_WEIGHT,
    DeltaRule,
    Family,
    Keys,
    Parts,
    Shape,
    attention,
    head_norms,
    mlp,
    mlp_or_experts,
    mtp,
    router,
    vectors,
    without,
)


class Qwen35(Family):
    def keys(self, shape: Shape) -> Keys:
        keys, rule = super().keys(shape), _rule(shape)
        if shape.experts:
            keys["expert_shared_feed_forward_length"] = shape.expert_ffn or shape.ffn
        if shape.has_mtp:
            keys["nextn_predict_layers"] = 1
        return keys | {
            "ssm.conv_kernel": rule.taps,
            "ssm.state_size": rule.head_dim,
            "ssm.group_count": rule.key_heads,
            "ssm.time_step_rank": rule.value_heads,
            "ssm.inner_size": rule.value_heads * rule.head_dim,
            "full_attention_interval": rule.attention_interval,
        }

    def layer_parts(self, shape: Shape, layer: int) -> Parts:
        width, attends = shape.width, _attends(shape, layer)
        parts = {
            "attn_norm": (width,),
            **(attention(shape, is_gated=True) if attends else _delta_rule(_rule(shape), width)),
            "post_attention_norm": (width,),
            **mlp_or_experts(shape),
            **(head_norms(shape) if attends else {}),
        }
        if shape.experts:
            parts |= router(shape) | mlp(width, shape.expert_ffn or shape.ffn, "_shexp")
            parts["ffn_gate_inp_shexp"] = (width,)
        return parts | mtp(width) if layer == shape.layers else parts

    def floats(self, part: str, sizes: tuple[int, ...], random: np.random.Generator) -> NDArray[Any]:
        if part == "ssm_a":  # negative, or the state would grow without bound
            return -np.geomspace(0.01, 4, sizes[0])
        return super().floats(part, sizes, random)


class Qwen3Next(Qwen35):
    fewest_layers = 4
    constants: ClassVar[Mapping[str, float]] = {"post_attention_norm": ROUTED_NORM_WEIGHT}
    stacks: ClassVar[Mapping[str, tuple[str, str]]] = {"ssm_ba": ("ssm_beta", "ssm_alpha")}
    """Matrices that hold the rows of two which read the same input."""

    def keys(self, shape: Shape) -> Keys:
        recurrent = [not _attends(shape, layer) for layer in range(shape.stored_layers)]
        return super().keys(shape) | {"attention.recurrent_layers": recurrent}

    def layer_parts(self, shape: Shape, layer: int) -> Parts:
        parts = super().layer_parts(shape, layer) | {"ffn_gate_inp_shexp": (1, shape.width)}
        for stack, (first, second) in self.stacks.items():
            if first in parts:
                parts[stack] = (parts.pop(first)[0] + parts.pop(second)[0], shape.width)
        return parts


@dataclass(frozen=True)
class Qwen4Exp(Qwen3Next):
    """Has hyper-connections in place of norms, an indexer for sparse attention, and a table of hashed n-grams."""

    ngram_head_rows: int
    """The least that each head has in the table. The published model's 20 million would take 35 GB."""
    streams: int = 4
    stream_rank: int = 320
    indexer_heads: int = 4
    indexer_dim: int = 128
    ngram_layer: int = 1
    ngram_heads: int = 16
    ngram_taps: int = 4

    # The gates that mix the streams halve them.
    constants: ClassVar[Mapping[str, float]] = {"hc_ffn_norm": 2 * ROUTED_NORM_WEIGHT}
    stacks: ClassVar[Mapping[str, tuple[str, str]]] = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }

    def keys(self, shape: Shape) -> Keys:
        sizes = self._head_sizes()
        return (
            without(super().keys(shape), "feed_forward_length")
            | {
                "hyper_connection.count": self.streams,
                "hyper_connection.low_rank": self.stream_rank,
                "attention.indexer.head_count": self.indexer_heads,
                "attention.indexer.key_length": self.indexer_dim,
                "attention.indexer.top_k": 2048,
                "attention.compress_ratios": [
                    4 if _attends(shape, layer) else 0 for layer in range(shape.stored_layers)
                ],
                "embedding_length_per_layer_input": shape.width // self.ngram_heads,
                "ple.layers": [self.ngram_layer],
                "ple.ngram_size": 3,
                "ple.heads_per_ngram": self.ngram_heads // 2,  # for pairs and for triples
                "ple.conv_kernel": self.ngram_taps,
                "ple.eos_token_id": 248044,
                "ple.image_token_id": 248056,
                "ple.layer_multipliers": np.array([23703573157769, 20109073645365, 8052911324071], np.uint64),
                "ple.head_offsets": np.cumsum([0, *sizes[:-1]], dtype=np.uint64),
                "ple.head_vocab_sizes": np.array(sizes, np.uint64),
            }
        )

    def outer_parts(self, shape: Shape) -> Parts:
        table = math.ceil(sum(self._head_sizes()) / 128) * 128, shape.width // self.ngram_heads
        parts = without(super().outer_parts(shape), "output_norm")
        return parts | self._mixer("output_hc", shape) | {"per_layer_token_embd": table}

    def layer_parts(self, shape: Shape, layer: int) -> Parts:
        width, all_streams = shape.width, self.streams * shape.width
        parts = without(super().layer_parts(shape, layer), "attn_norm", "post_attention_norm", "nextn.shared_head_norm")
        for name in ("hc_attn", "hc_ffn"):
            parts |= without(self._mixer(name, shape), f"{name}_down")
            parts[f"{name}_down_inject"] = (self.stream_rank + self.streams, all_streams)
        if _attends(shape, layer):
            parts["indexer.q_proj"] = (self.indexer_heads * self.indexer_dim, width)
            parts["indexer.k_proj"] = (self.indexer_dim, width)
            parts |= vectors(self.indexer_dim, "indexer.q_norm", "indexer.k_norm")
        if layer == self.ngram_layer:
            parts |= {"ple_key": (all_streams, width), "ple_value": (width, width)}
            parts |= vectors(all_streams, "ple_norm_key", "ple_norm_query", "ple_norm_conv")
            parts["ple_conv1d"] = (all_streams, self.ngram_taps)
        if layer == shape.layers:
            parts |= self._mixer("nextn.hc_head", shape) | {"nextn.hnorm": (all_streams,)}
        return parts

    def _mixer(self, name: str, shape: Shape) -> Parts:
        inputs, rank = self.streams * shape.width, self.stream_rank
        return {f"{name}_norm": (inputs,), f"{name}_down": (rank, inputs), f"{name}_up": (inputs, rank)}

    def _head_sizes(self) -> list[int]:
        """Successive primes, so that n-grams which collide in one head part in the others."""
        candidates = itertools.count(self.ngram_head_rows)
        primes = (n for n in candidates if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))
        return list(itertools.islice(primes, self.ngram_heads))


def _rule(shape: Shape) -> DeltaRule:
    assert shape.delta_rule
    return shape.delta_rule


def _attends(shape: Shape, layer: int) -> bool:
    return layer == shape.layers or (layer + 1) % _rule(shape).attention_interval == 0


def _delta_rule(rule: DeltaRule, width: int) -> Parts:
    keys, values = rule.key_heads * rule.head_dim, rule.value_heads * rule.head_dim
    return {
        "attn_qkv": (2 * keys + values, width),
        "attn_gate": (values, width),
        "ssm_conv1d": (2 * keys + values, rule.taps),
        "ssm_alpha": (rule.value_heads, width),
        "ssm_beta": (rule.value_heads, width),
        "ssm_a": (rule.value_heads,),
        "ssm_dt.bias": (rule.value_heads,),
        "ssm_norm": (rule.head_dim,),
        "ssm_out": (width, values),
    }


def _dynamic_2_bit(layer: int, layers: int) -> dict[str, T]:
    """Like the published mixes, whose types vary from layer to layer and are finer for what writes to the stream."""

    def in_turn(*types: T) -> T:
        return types[layer % len(types)]

    return {
        "token_embd": T.Q2_K,
        "output": T.Q4_K,
        **dict.fromkeys(("attn_q", "attn_k", "attn_qkv"), in_turn(T.IQ2_XXS, T.IQ2_XS, T.IQ2_S)),
        "attn_v": T.IQ3_XXS,
        "attn_output": T.IQ3_S,
        "attn_gate": T.IQ3_XXS,
        "ssm_alpha": T.Q8_0,
        "ssm_beta": T.Q8_0,
        "ssm_out": T.Q4_K,
        **dict.fromkeys(("ffn_gate", "ffn_up"), in_turn(T.IQ2_XXS, T.IQ2_S, T.IQ2_XS, T.IQ2_XXS, T.IQ3_XXS)),
        "ffn_down": in_turn(T.IQ3_S, T.Q2_K, T.IQ2_S, T.IQ3_XXS, T.Q2_K),
    }


_RULE = DeltaRule(key_heads=16, value_heads=32, head_dim=128, taps=4, attention_interval=4)
_9B = Shape(
    "qwen35",
    Qwen35(),
    layers=32,
    width=4096,
    heads=16,
    kv_heads=4,
    ffn=12288,
    vocabulary=248320,
    head_dim=256,
    rope_dims=64,
    rope_base=1e7,
    rope_sections=(11, 11, 10, 0),
    context=262144,
    epsilon=1e-6,
    delta_rule=_RULE,
)
_27B = _9B._replace(layers=64, width=5120, heads=24, ffn=17408, delta_rule=_RULE._replace(value_heads=48), has_mtp=True)
_35B = _9B._replace(
    architecture="qwen35moe", layers=40, width=2048, kv_heads=2, ffn=512, experts=256, used_experts=8, has_mtp=True
)
_NEXT = _35B._replace(layers=48, experts=512, used_experts=10)

SHAPES = {
    "qwen3.5-9b": _9B._replace(mix=_dynamic_2_bit),
    "qwen3.5-27b": _27B,
    "qwen3.5-27b-iq3": _27B._replace(mix="IQ3_M"),
    "qwen3.5-35b-a3b": _35B,
    "qwen3-next-80b": _NEXT._replace(
        architecture="qwen3next",
        family=Qwen3Next(),
        ffn=5120,
        expert_ffn=512,
        vocabulary=151936,
        rope_sections=(),
        default_layers=16,
    ),
    "qwen3.8-flash-next": _NEXT._replace(
        architecture="qwen4exp",
        family=Qwen4Exp(ngram_head_rows=500_000),
        width=2560,
        heads=24,
        ffn=640,
        delta_rule=_27B.delta_rule,
        default_layers=8,
    ),
}
