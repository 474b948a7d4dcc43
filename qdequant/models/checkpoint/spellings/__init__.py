"""Turns what converters have written into the one spelling of keys and tensors that the loader knows.

`_RULES`, at the end, lists every difference. A rule leaves a file alone unless that shows the rule's own mark.
"""

import dataclasses
import re
from typing import Any

from qdequant.files.adapter import Update
from qdequant.files.model import StoredModel
from qdequant.models.checkpoint.spellings import llama_cpp, ollama
from qdequant.models.checkpoint.spellings.editing import (
    EditedFile,
    Rule,
    drop_matching,
    drop_tensors,
    rename_keys,
    rename_layer_tensors,
)

_ARCHITECTURE_NAMES = {"gptoss": "gpt-oss"}


def architecture_name(written: str) -> str:
    return _ARCHITECTURE_NAMES.get(written, written)


def respell(model: StoredModel, updates: dict[str, Update] | None = None) -> tuple[dict[str, Any], StoredModel]:
    """The model's metadata without the tokenizer's, and the model with its tensors, as llama.cpp spells them.

    An adapter's `updates` are changed in place, and follow their matrices.
    """
    metadata = {key: model.metadata[key] for key in model.metadata if not key.startswith("tokenizer.")}
    written = metadata.get("general.architecture")
    if not isinstance(written, str) or written not in _RULES:
        return metadata, model
    model.check_undamaged()
    name = architecture_name(written)
    metadata = {re.sub(rf"^{written}\.", f"{name}.", key): value for key, value in metadata.items()}
    metadata["general.architecture"] = name
    tokens = model.metadata.fields.get("tokenizer.ggml.tokens")
    file = EditedFile(metadata, name, dict(model.tensors), tokens.length if tokens else None, updates or {})
    for rule in _RULES[written]:
        rule(file)
    return metadata, dataclasses.replace(model, tensors=file.tensors)


_ALL = (
    llama_cpp.drop_reference_attn_factor,
    drop_matching(r".*\.(input|k|v)_scale"),  # for rounding activations and the cache to FP8 or FP4, which we do not
    llama_cpp.split_fused_experts,
)
_QWEN3 = (*_ALL, rename_keys({"norm_top_k_prob": "expert_weights_norm"}))
_QWEN35 = (
    *_QWEN3,
    drop_tensors(*ollama.VISION, "mtp."),  # the last is the layer that drafts tokens
    rename_layer_tensors({"ssm_dt": "ssm_dt.bias"}),
    ollama.list_recurrent_layers,
)
_YARN_BETAS = {f"rope.scaling.beta_{end}": f"rope.scaling.yarn_beta_{end}" for end in ("fast", "slow")}

_RULES: dict[str, tuple[Rule, ...]] = {
    "llama": (
        *_ALL,
        ollama.turn_whole_heads,
        ollama.pair_bias_channels,
        llama_cpp.stack_experts,
        ollama.unswap_experts,
    ),
    "qwen2": _ALL,
    "qwen3": _QWEN3,
    "qwen3moe": _QWEN3,
    "qwen3next": (*_QWEN35, llama_cpp.split_by_key_head),
    "qwen35": (*_QWEN35, ollama.refuse_grouped_value_heads),
    "qwen35moe": (*_QWEN35, ollama.refuse_grouped_value_heads),
    "qwen4exp": (*_QWEN35, llama_cpp.flatten_stream_norms, llama_cpp.unsqueeze_single_taps),
    "deepseek2": (
        *_ALL,
        llama_cpp.complete_deepseek_yarn,
        llama_cpp.split_latent_projection,
        llama_cpp.drop_empty_shared_experts,
    ),
    "gemma4": (
        *_ALL,
        drop_tensors(*ollama.VISION, "a."),  # the last is the audio encoder
        llama_cpp.drop_unread_projections,
        rename_layer_tensors({"ffn_gate_inp.scale": "ffn_gate_inp_norm.weight"}),  # it is no factor on the matrix
    ),
    "mistral3": (
        ollama.complete_mistral3,
        drop_tensors(*ollama.VISION),
        rename_keys(
            {
                **_YARN_BETAS,
                "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
                "rope.scaling_beta": "attention.temperature_scale",
            }
        ),
        *_ALL,
    ),
    "gemma3": (
        ollama.complete_gemma3,
        drop_tensors(*ollama.VISION),
        rename_keys(
            {
                "rope.global.freq_base": "rope.freq_base",
                "rope.local.freq_base": "rope.freq_base_swa",
                **_YARN_BETAS,
                "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
            }
        ),
        *_ALL,
    ),
    "gpt-oss": (*_ALL, llama_cpp.untruncate_gpt_oss_yarn),
    "gptoss": (
        ollama.split_gate_and_up,
        *_ALL,
        ollama.complete_gptoss_yarn,
        llama_cpp.untruncate_gpt_oss_yarn,
        rename_layer_tensors(
            {
                "attn_out.weight": "attn_output.weight",
                "attn_out.bias": "attn_output.bias",
                "attn_sinks": "attn_sinks.weight",
                "ffn_norm.weight": "post_attention_norm.weight",
            }
        ),
    ),
}
"""By `general.architecture` as the file has it. The rules run in order."""
