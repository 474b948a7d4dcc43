"""The tensor names, row lengths and settings of models that llama-quantize tells apart, with two rows to a matrix."""

from pathlib import Path
from typing import NamedTuple

CHOICES = Path(__file__).parents[1] / "data" / "mix-choices.npz"
MIX_NAMES = """F32 F16 BF16 Q8_0 Q5_1 Q5_0 Q4_1 Q4_0 MXFP4_MOE TQ1_0 TQ2_0 Q6_K Q5_K_M Q5_K_S Q4_K_M Q4_K_S Q3_K_L
Q3_K_M Q3_K_S Q2_K Q2_K_S IQ4_NL IQ4_XS IQ3_M IQ3_S IQ3_XS IQ3_XXS IQ2_M IQ2_S IQ2_XS IQ2_XXS""".split()  # noqa: SIM905

ATTENTION = "attn_q attn_k attn_v attn_output"
DENSE = f"{ATTENTION} ffn_gate ffn_up ffn_down"
EXPERTS = "ffn_gate_inp ffn_gate_exps ffn_up_exps ffn_down_exps"
DELTA_RULE = "attn_qkv attn_gate ssm_conv1d ssm_alpha ssm_beta ssm_out"
SHARED = "ffn_gate_inp ffn_gate_up_exps ffn_down_exps ffn_gate_shexp ffn_up_shexp ffn_down_shexp"
LEFT_ALONE = """altup_proj laurel_l per_layer_model_proj time_mix_w1 time_mix_decay_w2 time_mix_key attn_rel_b
shortconv.conv ssm_conv1d_q attn_q_norm v.patch_embd v.position_embd sam.neck.0 attn.rel_pos_h"""


class Outline(NamedTuple):
    architecture: str
    layers: list[str]
    """The matrices of each."""
    settings: dict = {}  # noqa: RUF012
    columns: int = 256
    ends: str = "token_embd output"
    overrides: tuple[str, ...] = ()
    stem: str = "blk"

    def metadata(self):
        settings = {
            "block_count": len(self.layers),
            "context_length": 512,
            "embedding_length": 256,
            "feed_forward_length": 256,
            "attention.head_count": 8,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "attention.layer_norm_epsilon": 1e-5,
            "vocab_size": 2,
        }
        own = {f"{self.architecture}.{key}": value for key, value in (settings | self.settings).items()}
        return {"general.architecture": self.architecture} | own

    def shapes(self):
        """In an order that is neither the layers' nor llama.cpp's."""
        names = self.ends.split()
        names += [f"{self.stem}.{layer}.{part}" for layer, parts in enumerate(self.layers) for part in parts.split()]
        shapes = {f"{name}.weight": self._shape(name) for name in sorted(names, reverse=True)}
        return shapes | {"output_norm.weight": (256,), "one_row.weight": (1, 256), "blk.0.ffn_up_exps.bias": (2, 256)}

    def _shape(self, name):
        stack = (2,) if name.endswith(("exps", "attn_k_b", "attn_v_b")) else ()
        return (*stack, 2, 256 if name.endswith("attn_output") else self.columns)


def _heads(count):
    return {"attention.head_count_kv": count}


def _experts(count):
    return {"expert_count": count, "expert_used_count": 2, "expert_feed_forward_length": 256}


_SSM = dict.fromkeys(
    ["ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.time_step_rank", "ssm.inner_size"], 4
)
_QWEN35 = _SSM | _heads(2) | {"rope.dimension_sections": [3, 3, 2, 0]}
_HYBRID = [DELTA_RULE, DELTA_RULE, DELTA_RULE, ATTENTION] * 3
_WINDOW = {"attention.sliding_window": 128}
_LATENT = {"attention.q_lora_rank": 8, "attention.kv_lora_rank": 8, "expert_shared_count": 1}

OUTLINES = {
    "dense": Outline("llama", [DENSE] * 17),
    "grouped": Outline("llama", [DENSE] * 11, _heads(2)),
    "tied": Outline("qwen3", [DENSE] * 8, _heads(4), ends="token_embd"),
    "heads by layer": Outline("llama", [ATTENTION] * 3, _heads([2, 8, 8])),
    "65B": Outline("llama", ["attn_v"] * 3 + [""] * 77),
    "70B": Outline("llama", ["attn_v"] * 9 + [""] * 71, _heads(1)),
    "72B": Outline("qwen2", ["attn_v"] * 3 + [""] * 77),
    "eight experts": Outline("llama", [f"{ATTENTION} {EXPERTS}"] * 9, _heads(2) | _experts(8)),
    "many experts": Outline("qwen3moe", [f"{ATTENTION} {EXPERTS}"] * 8, _heads(4) | _experts(128)),
    "latent": Outline(
        "deepseek2", ["attn_kv_b ffn_down", *[f"attn_kv_b attn_k_b {SHARED}"] * 8], _experts(64) | _LATENT
    ),
    "fused": Outline("phi3", ["attn_qkv attn_output ffn_up ffn_down"] * 8),
    "falcon": Outline("falcon", ["attn_qkv attn_output ffn_down"] * 17, _heads(1)),
    "qwen3.5": Outline("qwen35", [f"{parts} ffn_down" for parts in _HYBRID], _QWEN35),
    "qwen3.5 experts": Outline("qwen35moe", [f"{parts} {SHARED}" for parts in _HYBRID[:8]], _QWEN35 | _experts(256)),
    "gemma": Outline("gemma3", [DENSE] * 8, _heads(2) | _WINDOW, 1152, "token_embd per_layer_token_embd"),
    "gpt-oss": Outline("gpt-oss", [f"{ATTENTION} {EXPERTS}"] * 8, _heads(1) | _experts(32) | _WINDOW, 2880),
    "stacks": Outline("deepseek2", ["attn_v_b ffn_up_chexps ffn_down_exps ffn_up_shexp"] * 2, _experts(64) | _LATENT),
    "text encoder": Outline(
        "t5encoder",
        [f"{DENSE} attn_rel_b".replace("attn_output", "attn_o")] * 12,
        {"attention.relative_buckets_count": 2},
        ends="token_embd",
        stem="enc.blk",
    ),
    "left alone": Outline("gpt2", [LEFT_ALONE], ends="token_embd position_embd"),
    "overridden": Outline(
        "llama", [DENSE] * 9, overrides=(r"blk\.[02]\.(attn_v|FFN_DOWN)=q8_0", "attn_[qv]=iq4_xs", "^output=q4_k")
    ),
}
