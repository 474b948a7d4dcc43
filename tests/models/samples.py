"""Small random models of every architecture, and the logits that llama.cpp computes for them.

The scales make every tensor and setting move the logits by over 3e-2, and float16 rounding by about 1e-3. With experts,
the seed is one at which no choice of the router is within 1e-2 of its logits' spread. After any change here, check
both again and run `python -m tests.models.record_logits`.
"""

from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

RECORD = Path(__file__).parents[1] / "data" / "model-logits.npz"
MTP_RECORD = RECORD.with_name("mtp-logits.npz")

VOCABULARY = 96
HEADS, KV_HEADS, HEAD_SIZE = 4, 2, 32
DELTA_KEY_HEADS, DELTA_VALUE_HEADS, DELTA_SIZE, TAPS = 2, 4, 32, 4
TOKENS = np.random.RandomState(0).randint(VOCABULARY, size=80).tolist()
CHAIN = range(33, 37)
"""The positions of the recorded drafts that follow one another."""

_SETTINGS = {
    "vocab_size": VOCABULARY,
    "context_length": 512,
    "block_count": 2,
    "embedding_length": 64,
    "feed_forward_length": 96,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KV_HEADS,
    "attention.key_length": HEAD_SIZE,
    "attention.value_length": HEAD_SIZE,
    # Far above a trained model's, so that it shows in norms of values near 1.
    "attention.layer_norm_rms_epsilon": 0.06,
    "rope.freq_base": 500.0,
}


@dataclass(frozen=True)
class Sample:
    architecture: str
    seed: int
    draw: object  # adds the tensors to a _Weights
    settings: dict  # without the architecture's prefix, over _SETTINGS; None leaves a key out

    def metadata(self):
        settings = _overridden(_SETTINGS, self.settings)
        return {"general.architecture": self.architecture, "tokenizer.ggml.model": "none"} | {
            f"{self.architecture}.{key}": value for key, value in settings.items()
        }

    def tensors(self):
        weights = _Weights(self.seed, _overridden(_SETTINGS, self.settings))
        self.draw(weights)
        return {name: values.astype(np.float32) for name, values in weights.tensors.items()}


class _Weights:
    """Draws tensors in NumPy's order of axes. A matrix multiplies the size of its input by `gain`."""

    def __init__(self, seed, settings):
        self.random = np.random.RandomState(seed)
        self.settings = settings
        self.width = settings["embedding_length"]
        self.blocks = [
            f"blk.{layer}" for layer in range(settings["block_count"] - settings.get("nextn_predict_layers", 0))
        ]
        self.tensors = {}

    def matrix(self, name, *shape, gain=1.0, bias=0.0):
        self.tensors[f"{name}.weight"] = self.random.normal(0, gain / np.sqrt(shape[-1]), shape)
        if bias:
            self.tensors[f"{name}.bias"] = self.random.normal(0, bias, shape[:-1])

    def norm(self, name, size=None, gain=1.0):
        self.tensors[f"{name}.weight"] = gain * self.random.uniform(0.4, 1.5, size or self.width)

    def ends(self, *, tied=False, bias=0.0):
        self.matrix("token_embd", VOCABULARY, self.width, gain=np.sqrt(self.width))
        self.norm("output_norm", gain=1 / np.sqrt(self.width) if tied else 1.0)
        if not tied:
            self.matrix("output", VOCABULARY, self.width, bias=bias)

    def attention(self, block, *, sharpness=1.3, bias=0.0, fused=False, head_norms=False, gated=False, gain=1.3):
        """`sharpness` is the size of q and k, so the scores' deviation is near its square."""
        queries, keys = HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE
        self.norm(f"{block}.attn_norm")
        if fused:
            self.matrix(f"{block}.attn_qkv", queries + 2 * keys, self.width, gain=sharpness, bias=bias)
        else:
            projected = 0.7 if head_norms else sharpness
            self.matrix(f"{block}.attn_q", queries * (2 if gated else 1), self.width, gain=projected, bias=bias)
            self.matrix(f"{block}.attn_k", keys, self.width, gain=projected, bias=bias)
            self.matrix(f"{block}.attn_v", keys, self.width, bias=bias)
        if head_norms:
            self.norm(f"{block}.attn_q_norm", HEAD_SIZE, sharpness)
            self.norm(f"{block}.attn_k_norm", HEAD_SIZE, sharpness)
        self.matrix(f"{block}.attn_output", self.width, queries, gain=gain)

    def attention_output_bias(self, block):
        self.tensors[f"{block}.attn_output.bias"] = self.random.normal(0, 0.4, self.width)

    def delta_rule(self, block):
        keys, values = DELTA_KEY_HEADS * DELTA_SIZE, DELTA_VALUE_HEADS * DELTA_SIZE
        self.norm(f"{block}.attn_norm")
        self.matrix(f"{block}.attn_qkv", 2 * keys + values, self.width)
        self.matrix(f"{block}.attn_gate", values, self.width, gain=1.5)
        self.matrix(f"{block}.ssm_conv1d", 2 * keys + values, TAPS, gain=1.5)
        # The first head's q and k are so short that the epsilon of their L2 norm shows.
        for start in (0, keys):
            self.tensors[f"{block}.ssm_conv1d.weight"][start : start + DELTA_SIZE] *= 0.08
        self.matrix(f"{block}.ssm_alpha", DELTA_VALUE_HEADS, self.width, gain=1.5)
        self.matrix(f"{block}.ssm_beta", DELTA_VALUE_HEADS, self.width, gain=1.5)
        # The heads' states fade over about 140, 190, 16 and 4 positions.
        self.tensors[f"{block}.ssm_a"] = np.array([-0.005, -0.008, -0.03, -0.9])
        self.tensors[f"{block}.ssm_dt.bias"] = np.array([1.0, -1.0, 2.0, -1.5])
        self.norm(f"{block}.ssm_norm", DELTA_SIZE, gain=2.0)
        self.matrix(f"{block}.ssm_out", self.width, values)

    def feed_forward(self, block, *, suffix="", length="feed_forward_length", bias=0.0, gains=(1.3, 1.0, 0.9)):
        hidden = self.settings[length]
        gate, up, down = gains
        self.matrix(f"{block}.ffn_gate{suffix}", hidden, self.width, gain=gate, bias=bias)
        self.matrix(f"{block}.ffn_up{suffix}", hidden, self.width, gain=up, bias=bias)
        self.matrix(f"{block}.ffn_down{suffix}", self.width, hidden, gain=down, bias=bias)

    def experts(self, block, *, fused=False, biased=False, gains=(1.3, 1.0, 1.2)):
        count = self.settings["expert_count"]
        hidden = self.settings.get("expert_feed_forward_length", self.settings["feed_forward_length"])
        gate, up, down = gains
        bias = 0.5 if biased else 0.0
        self.matrix(f"{block}.ffn_gate_inp", count, self.width, bias=bias)
        if fused:
            self.matrix(f"{block}.ffn_gate_up_exps", count, 2 * hidden, self.width, gain=gate)
        else:
            self.matrix(f"{block}.ffn_gate_exps", count, hidden, self.width, gain=gate, bias=bias * gate)
            self.matrix(f"{block}.ffn_up_exps", count, hidden, self.width, gain=up, bias=bias * up)
        self.matrix(f"{block}.ffn_down_exps", count, self.width, hidden, gain=down, bias=bias)


def _llama(weights):
    weights.ends()
    # Llama 3 slows long waves eightfold, leaves short ones alone, and blends those between.
    weights.tensors["rope_freqs.weight"] = np.array([1.0] * 3 + [1.3, 2.2, 4.4] + [8.0] * 10)
    for block in weights.blocks:
        weights.attention(block)
        weights.norm(f"{block}.ffn_norm")
        weights.feed_forward(block)


def _llama_experts(weights):
    weights.ends(tied=True)
    for block in weights.blocks:
        weights.attention(block)
        weights.norm(f"{block}.ffn_norm")
        weights.experts(block)


def _llama_biases(weights):
    weights.ends()
    for block in weights.blocks:
        weights.attention(block, bias=0.5, fused=True, gain=1.0)
        weights.attention_output_bias(block)
        weights.norm(f"{block}.ffn_norm")
        weights.feed_forward(block, bias=0.4)


def _qwen2(weights):
    weights.ends(bias=0.3)
    for block in weights.blocks:
        weights.attention(block, bias=0.5)
        weights.norm(f"{block}.ffn_norm")
        weights.feed_forward(block)


def _qwen3(weights):
    weights.ends()
    for block in weights.blocks:
        weights.attention(block, sharpness=1.4, head_norms=True)
        weights.norm(f"{block}.ffn_norm")
        weights.feed_forward(block)


def _qwen3moe(weights):
    weights.ends()
    for block in weights.blocks:
        weights.attention(block, sharpness=1.4, head_norms=True)
        weights.norm(f"{block}.ffn_norm")
        weights.experts(block)


def _qwen35_without_feed_forward(weights):
    weights.ends()
    delta, attention = weights.blocks
    weights.delta_rule(delta)
    weights.attention(attention, sharpness=1.5, head_norms=True, gated=True, gain=3.5)
    for block in weights.blocks:
        weights.norm(f"{block}.post_attention_norm")


def _qwen35(weights):
    _qwen35_without_feed_forward(weights)
    for block in weights.blocks:
        weights.feed_forward(block)


def _qwen35moe(weights):
    _qwen35_without_feed_forward(weights)
    for block in weights.blocks:
        _qwen35_experts(weights, block)


def _qwen35_experts(weights, block):
    weights.experts(block, fused=True, gains=(1.3, 1.3, 0.9))
    weights.feed_forward(block, suffix="_shexp", length="expert_shared_feed_forward_length")
    weights.matrix(f"{block}.ffn_gate_inp_shexp", weights.width, gain=1.5)


def _with_mtp(name, seed, feed_forward, has_own_ends=False):
    """A sample with the same tensors, and so the same logits, and a block for multi-token prediction.

    Converted Qwen3.5 has a norm of its own for the head. `has_own_ends` gives it an embedding and a head instead.
    """
    model, block = SAMPLES[name], MTP_BLOCK

    def draw(weights):
        model.draw(weights)
        weights.random.seed(seed)
        weights.attention(block, sharpness=1.5, head_norms=True, gated=True, gain=3.5)
        weights.norm(f"{block}.post_attention_norm")
        feed_forward(weights, block)
        weights.norm(f"{block}.nextn.enorm")
        weights.norm(f"{block}.nextn.hnorm")
        weights.matrix(f"{block}.nextn.eh_proj", weights.width, 2 * weights.width)
        if has_own_ends:
            weights.matrix(f"{block}.nextn.embed_tokens", VOCABULARY, weights.width, gain=np.sqrt(weights.width))
            weights.matrix(f"{block}.nextn.shared_head_head", VOCABULARY, weights.width)
        else:
            weights.norm(f"{block}.nextn.shared_head_norm")

    return Sample(model.architecture, model.seed, draw, model.settings | {"block_count": 3, "nextn_predict_layers": 1})


def _gemma3(weights):
    """Up and hidden values, branch outputs and the residual stream pass float16's range; no matrix, q, k or v does."""
    weights.matrix("token_embd", VOCABULARY, weights.width)
    weights.norm("output_norm", gain=2.0)
    # The stream grows only after the first attention, so that the embedding's scale and the epsilon still show.
    for block, post_gains in zip(weights.blocks, [(0.5, 6e4), (3e4, 3e4)], strict=True):
        weights.attention(block, sharpness=1.4, head_norms=True, gain=1e5)
        weights.norm(f"{block}.post_attention_norm", gain=post_gains[0])
        weights.norm(f"{block}.ffn_norm")
        weights.feed_forward(block, gains=(1.5, 3e4, 2.0))
        weights.norm(f"{block}.post_ffw_norm", gain=post_gains[1])


def _gpt_oss(weights):
    weights.ends()
    for block in weights.blocks:
        weights.attention(block, sharpness=0.9, bias=0.4)
        weights.attention_output_bias(block)
        weights.tensors[f"{block}.attn_sinks.weight"] = weights.random.permutation([-1.0, 2.0, 3.0, 4.5])
        weights.norm(f"{block}.post_attention_norm")
        weights.experts(block, biased=True, gains=(5.0, 5.0, 0.07))


def _experts(count, used):
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": 64}


def _linear_scaling(factor):
    return {"rope.scaling.type": "linear", "rope.scaling.factor": factor}


def _yarn(factor):
    """With a base of 500, the ramp runs from pair 1.67 to pair 10.59 of the 16 before it is rounded outwards."""
    return {"rope.scaling.type": "yarn", "rope.scaling.factor": factor, "rope.scaling.original_context_length": 384}


_LLAMA = {"rope.dimension_count": HEAD_SIZE}
_QWEN2 = {"embedding_length": HEADS * HEAD_SIZE, "attention.key_length": None, "attention.value_length": None}
_QWEN35 = {
    "full_attention_interval": 2,
    "rope.dimension_count": 16,
    "rope.dimension_sections": [3, 3, 2, 0],
    "ssm.conv_kernel": TAPS,
    "ssm.state_size": DELTA_SIZE,
    "ssm.group_count": DELTA_KEY_HEADS,
    "ssm.time_step_rank": DELTA_VALUE_HEADS,
    "ssm.inner_size": DELTA_VALUE_HEADS * DELTA_SIZE,
}
_GEMMA3 = {"attention.sliding_window": 12, "attention.sliding_window_pattern": 2, "final_logit_softcapping": 4.0}

SAMPLES = {
    "llama": Sample("llama", 1, _llama, _LLAMA),
    "llama-experts": Sample(
        "llama", 68, _llama_experts, _LLAMA | {"expert_count": 4, "expert_used_count": 2} | _linear_scaling(4.0)
    ),
    "llama-biases": Sample("llama", 3, _llama_biases, _LLAMA),
    "qwen2": Sample("qwen2", 4, _qwen2, _QWEN2),
    "qwen3": Sample("qwen3", 5, _qwen3, _yarn(4.0) | {"rope.scaling.attn_factor": 0.85}),
    "qwen3moe": Sample("qwen3moe", 23, _qwen3moe, _experts(8, 3)),
    "qwen35": Sample("qwen35", 7, _qwen35, _QWEN35),
    "qwen35moe": Sample(
        "qwen35moe", 9, _qwen35moe, _QWEN35 | _experts(4, 2) | {"expert_shared_feed_forward_length": 96}
    ),
    "gemma3": Sample("gemma3", 9, _gemma3, _GEMMA3 | _linear_scaling(8.0)),
    "gpt-oss": Sample("gpt-oss", 120, _gpt_oss, _experts(4, 2) | _yarn(32.0) | {"attention.sliding_window": 12}),
}

MTP_BLOCK = "blk.2"
MTP_SAMPLES = {
    "qwen35_mtp": _with_mtp("qwen35", 1, _Weights.feed_forward),
    "qwen35_mtp_own_ends": _with_mtp("qwen35", 2, _Weights.feed_forward, has_own_ends=True),
    "qwen35moe_mtp": _with_mtp("qwen35moe", 13, _qwen35_experts),
}


def write(name, path, *, metadata=None, tensors=None):
    """Writes a sample. `metadata` and `tensors` add or replace entries by their full names; None drops one.

    A tensor is an array, or packed bytes with their type.
    """
    sample = (SAMPLES | MTP_SAMPLES)[name]
    writer = gguf.GGUFWriter(path, sample.architecture)
    writer.kv_data[0].clear()  # so that the architecture's key can be dropped too
    for key, value in _overridden(sample.metadata(), metadata).items():
        # gguf-py would write a signed integer, which llama.cpp refuses for a count.
        unsigned = type(value) is int and value >= 0
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value))
    for key, values in _overridden(sample.tensors(), tensors).items():
        data, qtype = values if isinstance(values, tuple) else (values, None)
        writer.add_tensor(key, data, raw_dtype=qtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_mtp(name, path, *, metadata=None, tensors=None):
    """Writes a sample's MTP block as llama.cpp's converter does alone: with all but the model's layers."""
    layers = [key for key in MTP_SAMPLES[name].tensors() if key.startswith("blk.") and not key.startswith(MTP_BLOCK)]
    return write(name, path, metadata=metadata, tensors=dict.fromkeys(layers) | (tensors or {}))


def recorded_logits(name):
    """llama.cpp's logits after each of TOKENS, in float32."""
    with np.load(RECORD) as record:
        return record[name]


def recorded_mtp(name, what):
    """What llama.cpp computes for a sample with an MTP block, over TOKENS.

    "hidden" has the model's hidden states. "first" has the block's logits at each position, from the model's state at
    the one before. "chain" has them at CHAIN, where each position but the first takes the block's own state.
    """
    with np.load(MTP_RECORD) as record:
        return record[f"{name}.{what}"]


def _overridden(entries, changes):
    return {key: value for key, value in (entries | (changes or {})).items() if value is not None}
