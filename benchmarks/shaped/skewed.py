"""Sparse models whose picks spread and repeat as trained models' do, even on random tokens.

A router's logit is the sum of a constant, a topic and the token's own part. The topic is the first layer's attention,
which averages the recent tokens. All else adds little to the stream, so that the mixture is the same at any depth.

The gains are fitted to what is reported of Qwen3-30B-A3B: with 19%, 38% and 64% of the experts cached, LRU hits 74%,
89% and 96%. They suit the blocks that a whole file draws from all-types.gguf. Other draws move the first by 5 points.
"""

import math
from typing import Any, ClassVar

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as T
from numpy.typing import NDArray

from benchmarks.shaped import llama
from benchmarks.shaped.shape import (
    Family,
    Keys,
    Parts,
    Shape,
    Yarn,
    attention,
    mlp_or_experts,
    router,
    vectors,
    without,
)

_FAINT = 1e-4
_FLIPPED_SHARE = 0.007
"""Of the norm weights before each router, so that the layer before foretells only as many picks as in Granite."""


class _Skewed(Family):
    routed_norm: ClassVar[str]
    routed_gain: ClassVar[float]
    topic_gain: ClassVar[float]

    def floats(self, part: str, sizes: tuple[int, ...], random: np.random.Generator) -> NDArray[Any]:
        if part == self.routed_norm:
            return np.where(random.random(sizes) < _FLIPPED_SHARE, -self.routed_gain, self.routed_gain)
        if part == "ffn_gate_inp":  # for logits with a variance of 1
            return random.standard_normal(sizes) / (self.routed_gain * math.sqrt(sizes[1]))
        if part == "attn_norm" or part.endswith(".bias"):
            return np.full(sizes, _FAINT)
        return super().floats(part, sizes, random)

    def planted(self, shape: Shape, name: str, values: NDArray[Any]) -> NDArray[Any]:
        return np.full_like(values, self.topic_gain) if name == "blk.0.attn_norm.weight" else values


class SkewedQwen3(_Skewed, llama.Llama):
    """Has no biases and no window. Constant channels in the embedding stand in for the first, RoPE for the second."""

    routed_norm, routed_gain, topic_gain = "ffn_norm", 0.01, 0.0184
    constant, topic_tokens = 0.028, 36

    def planted(self, shape: Shape, name: str, values: NDArray[Any]) -> NDArray[Any]:
        match name.removesuffix(".weight"):
            case "token_embd":
                return _with_first_block(_centered(values, T.Q4_K), self.constant)
            case "blk.0.attn_q" | "blk.0.attn_k":  # which leaves all ones after the heads' norms
                return _with_first_block(np.zeros_like(values), 1)
            case "blk.0.attn_q_norm" | "blk.0.attn_k_norm":
                return recency_weights(shape, self.topic_tokens)
        return super().planted(shape, name, values)


class SkewedGptOss(_Skewed):
    """Its topic is the mean over the first layer's window, and its constant is the router's bias."""

    routed_norm, routed_gain, topic_gain = "post_attention_norm", 0.001, 0.0212
    bias_spread = 0.4

    def keys(self, shape: Shape) -> Keys:
        return without(super().keys(shape), "rope.dimension_count", "rope.scaling.yarn_log_multiplier")

    def layer_parts(self, shape: Shape, layer: int) -> Parts:
        matrices = attention(shape) | router(shape) | mlp_or_experts(shape)
        biases = {f"{part}.bias": sizes[:-1] for part, sizes in matrices.items()}
        norms = vectors(shape.width, "attn_norm", "post_attention_norm")
        return norms | matrices | biases | {"attn_sinks": (shape.heads,)}

    def floats(self, part: str, sizes: tuple[int, ...], random: np.random.Generator) -> NDArray[Any]:
        if part == "ffn_gate_inp.bias":
            return random.normal(0, self.bias_spread, sizes)
        return super().floats(part, sizes, random)

    def planted(self, shape: Shape, name: str, values: NDArray[Any]) -> NDArray[Any]:
        return _centered(values, T.Q8_0) if name == "token_embd.weight" else super().planted(shape, name, values)


def recency_weights(shape: Shape, tokens: float) -> NDArray[np.float32]:
    """A query that, as its own key, makes attention fall by e for each so many tokens of distance.

    RoPE makes the score a sum of cosines of the distance. With a Cauchy spectrum, that is a falling exponential, and
    its first stretch is a straight line.
    """
    pairs, peak_score = shape.head_dim // 2, 32
    frequencies = shape.rope_base ** -(np.arange(pairs) / pairs)
    spectrum = frequencies / (frequencies**2 + (peak_score * tokens) ** -2)
    scores = peak_score * spectrum / spectrum.sum()
    return np.tile(np.sqrt(scores * math.sqrt(shape.head_dim) / 2), 2).astype(np.float32)


def _centered(rows: NDArray[np.uint8], type: T) -> NDArray[np.uint8]:
    """Negates half of the blocks. Their mean would survive attention's average, and drown the topic."""
    blocks = rows.reshape(-1, GGML_QUANT_SIZES[type][1]).copy()
    signs = np.random.default_rng(0).integers(2, size=(len(blocks), 1), dtype=np.uint8) << 7
    blocks[:, {T.Q8_0: [1], T.Q4_K: [1, 3]}[type]] ^= signs  # the high bytes of the float16 scales
    return blocks.reshape(rows.shape)


def _with_first_block(rows: NDArray[np.uint8], value: float) -> NDArray[np.uint8]:
    """Fills the first block of each row of Q4_K with the value."""
    scales_and_minimums, codes = [1] * 4 + [0] * 4 + [1] * 4, [0x11] * 128
    block = [*np.array([value, 0], np.float16).tobytes(), *scales_and_minimums, *codes]
    rows[:, : len(block)] = block
    return rows


SHAPES = {
    "qwen3-30b-a3b-skewed": llama.SHAPES["qwen3-30b-a3b"]._replace(family=SkewedQwen3(has_head_norms=True)),
    "gpt-oss-120b-skewed": Shape(
        "gpt-oss",
        SkewedGptOss(),
        layers=36,
        width=2880,
        heads=64,
        kv_heads=8,
        ffn=2880,
        vocabulary=201088,
        mix="MXFP4_MOE",
        head_dim=64,
        rope_dims=64,
        rope_base=1.5e5,
        yarn=Yarn(factor=32.0, original_context=4096, log_multiplier=0.0),
        experts=128,
        used_experts=4,
        window=128,
        default_layers=12,
    ),
}
