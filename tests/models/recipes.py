"""The small models that record_converted.py makes."""

from typing import NamedTuple

from tests.models.samples import TOKENS, VOCABULARY


class Recipe(NamedTuple):
    config_class: str
    settings: dict
    changes: list  # of settings, or of those under `rope_parameters`, each of which must matter
    gains: dict  # on the tensors whose names end so
    flags: tuple = ()  # for the converter


COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 384,
    "rms_norm_eps": 0.06,
    "pad_token_id": None,
}
_YARN = {
    "rope_type": "yarn",
    "factor": 16.0,
    "original_max_position_embeddings": 24,
    "beta_fast": 2.0,
    "beta_slow": 0.2,
}
_DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
}
_QWEN4 = _DELTA_RULE | {
    "hc_count": 3,
    "hc_lowrank": 24,
    "output_gate_type": "sigmoid",
    "eos_token_id": TOKENS[6],
    "ple_layer_ids": [1],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "split_ngram_parts": 2,
    "indexer_n_heads": 6,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 24,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
_QWEN4_GAINS = {
    "o_proj.weight": 3.0,
    "weight_down.weight": 3.0,
    "inject_weight.weight": 3.0,
    "down_proj": 2.0,
    "down_proj.weight": 3.0,
    "out_proj.weight": 8.0,
    "in_proj_a.weight": 4.0,
    "qkv.weight": 3.0,
}
_GEMMA4 = {
    "intermediate_size": 32,
    "sliding_window": 12,
    "global_head_dim": 64,
    "final_logit_softcapping": 4.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.25},
    },
}
_GEMMA4_CHANGES = [{"sliding_window": 13}, {"final_logit_softcapping": None}, {"partial_rotary_factor": 0.5}]
_GEMMA4_GAINS = {"k_norm.weight": 0.25, "embed_tokens.weight": 0.2, "per_layer.weight": 0.2, "router.scale": 8.0}
_LATENT = {
    "num_key_value_heads": 4,
    "head_dim": 16,
    "intermediate_size": 32,
    "kv_lora_rank": 64,
    "q_lora_rank": 48,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 24,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 2.5,
    "n_group": 4,
    "topk_group": 2,
}
_LATENT_CHANGES = [{"routed_scaling_factor": 1.0}, {"num_experts_per_tok": 2}]
_LATENT_GAINS = {"q_a_proj.weight": 0.25, "with_mqa.weight": 0.25, "q_b_proj.weight": 1.5, "correction_bias": 0.3}

RECIPES = {
    "mistral3": Recipe(
        "Ministral3Config",
        {
            "intermediate_size": 96,
            "rope_parameters": _YARN
            | {"rope_theta": 500.0, "mscale": 1.0, "mscale_all_dim": 0.7, "llama_4_scaling_beta": 0.3},
        },
        [{"llama_4_scaling_beta": 0.0}, {"mscale_all_dim": 1.0}, {"beta_fast": 32.0}, {"beta_slow": 1.0}],
        {},
    ),
    "qwen3next": Recipe(
        "Qwen3NextConfig",
        _DELTA_RULE,
        [{"partial_rotary_factor": 1.0}, {"num_experts_per_tok": 3}, {"norm_topk_prob": False}],
        {"o_proj.weight": 3.0},
        ("--no-mtp",),  # transformers has no such block
    ),
    "qwen4exp": Recipe(
        "Qwen4ExpTextConfig",
        _QWEN4,
        [{"eos_token_id": 200}, {"indexer_budget": 20}, {"indexer_compress_ratio": 2}, {"output_gate_type": "silu"}],
        _QWEN4_GAINS,
        ("--no-mtp",),
    ),
    "qwen4exp-late-ngrams": Recipe(
        "Qwen4ExpTextConfig",
        _QWEN4
        | {
            "num_hidden_layers": 3,
            "layer_types": ["linear_attention", "linear_attention", "full_attention"],
            "ple_layer_ids": [2],
            "ple_conv_kernel_size": 1,
            "hc_count": 2,
            "indexer_compress_ratio": 3,
            "indexer_budget": 18,
            "rope_parameters": _DELTA_RULE["rope_parameters"] | _YARN | {"mrope_section": [2, 3, 3]},
        },
        [{"eos_token_id": 200}, {"factor": 2.0}],
        _QWEN4_GAINS,
        ("--no-mtp", "--fuse-qkv", "--fuse-gate-up-exps"),
    ),
    "gemma4-sparse": Recipe(
        "Gemma4TextConfig",
        _GEMMA4
        | {
            "layer_types": ["sliding_attention", "full_attention"],
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
        [*_GEMMA4_CHANGES, {"top_k_experts": 3}],
        _GEMMA4_GAINS | {"1.layer_scalar": 0.15},  # the last one shows only beside the epsilon
    ),
    "gemma4-small": Recipe(
        "Gemma4TextConfig",
        _GEMMA4
        | {
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "vocab_size_per_layer_input": VOCABULARY,
            "hidden_size_per_layer_input": 16,
        },
        _GEMMA4_CHANGES,
        _GEMMA4_GAINS | {"3.layer_scalar": 0.15, "layer_scalar": 0.55},
    ),
    "deepseek-v2": Recipe(
        "DeepseekV2Config",
        _LATENT
        | {
            "q_lora_rank": None,
            "n_shared_experts": 2,
            "topk_method": "group_limited_greedy",
            "rope_parameters": _YARN | {"rope_theta": 500.0, "mscale": 0.707, "mscale_all_dim": 0.707},
        },
        [*_LATENT_CHANGES, {"topk_group": 4}, {"mscale_all_dim": 1.0}, {"beta_slow": 1.0}],
        _LATENT_GAINS,
    ),
    "deepseek-v3": Recipe(
        "DeepseekV3Config",
        _LATENT | {"rope_parameters": _YARN | {"rope_theta": 500.0, "mscale": 1.0, "mscale_all_dim": 1.0}},
        [*_LATENT_CHANGES, {"topk_group": 4}, {"norm_topk_prob": False}, {"mscale_all_dim": 0.5}],
        _LATENT_GAINS,
    ),
    "glm4-moe-lite": Recipe(
        "Glm4MoeLiteConfig",
        _LATENT
        | {
            "num_attention_heads": 5,
            "num_key_value_heads": 5,
            "kv_lora_rank": 40,
            "n_group": 1,
            "topk_group": 1,
            "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
        },
        _LATENT_CHANGES,
        _LATENT_GAINS,
    ),
}
