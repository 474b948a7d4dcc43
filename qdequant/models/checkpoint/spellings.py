"""Turns what other converters wrote into the keys and tensors of llama.cpp's, which are all that the loader knows.

`_RULES`, at the end, lists every difference. A rule leaves a file alone unless that shows the rule's own mark.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from qdequant.device.host_bytes import Bytes, copy_of
from qdequant.errors import FormatError
from qdequant.files.model import Stored, StoredModel
from qdequant.models.checkpoint.keys import Keys
from qdequant.models.checkpoint.rearranged import concatenated, dealt_out

_ARCHITECTURE_NAMES = {"gptoss": "gpt-oss"}
_VISION = "v.", "vision_tower.", "mm."
"""How the names begin in the vision encoder and its projector, which ollama keeps in the model's own file."""


def respell(model: StoredModel) -> tuple[dict[str, Any], StoredModel]:
    """The model's metadata without the tokenizer's, and the model with its tensors, as llama.cpp spells them."""
    metadata = {key: model.metadata[key] for key in model.metadata if not key.startswith("tokenizer.")}
    written = metadata.get("general.architecture")
    if not isinstance(written, str) or written not in _RULES:
        return metadata, model
    model.check_undamaged()
    name = _ARCHITECTURE_NAMES.get(written, written)
    metadata = {re.sub(rf"^{written}\.", f"{name}.", key): value for key, value in metadata.items()}
    metadata["general.architecture"] = name
    tokens = model.metadata.fields.get("tokenizer.ggml.tokens")
    file = _File(metadata, name, dict(model.tensors), tokens.length if tokens else None)
    for rule in _RULES[written]:
        rule(file)
    return metadata, dataclasses.replace(model, tensors=file.tensors)


class _File(Keys):
    """The keys and tensors that the rules edit."""

    def __init__(self, metadata: dict[str, Any], name: str, tensors: dict[str, Stored], vocabulary: int | None) -> None:
        super().__init__(metadata, name)
        self.metadata, self.tensors, self.vocabulary = metadata, tensors, vocabulary

    def has(self, key: str) -> bool:
        return self.name(key) in self.metadata

    def put(self, key: str, value: Any) -> None:
        self.metadata[self.name(key)] = value

    def put_defaults(self, defaults: Mapping[str, Any]) -> None:
        for key, value in defaults.items():
            self.metadata.setdefault(self.name(key), value)

    def pop(self, key: str) -> Any:
        return self.metadata.pop(self.name(key))

    def matches(self, pattern: str) -> list[re.Match[str]]:
        return [match for name in self.tensors if (match := re.fullmatch(pattern, name))]

    def add_tensor(self, name: str, like: Stored, shape: tuple[int, ...], data: Bytes) -> None:
        """Adds a tensor of the type of `like`, or replaces `like` itself."""
        if self.tensors.get(name, like) is not like:
            raise FormatError(f"the model must hold {name} in one spelling, found it and {like.entry.name}")
        self.tensors[name] = Stored(like.entry._replace(name=name, shape=shape, offset=0, nbytes=data.size), data)


_Rule = Callable[[_File], None]


def _rename_keys(names: Mapping[str, str]) -> _Rule:
    """Where a file has both spellings, llama.cpp's wins, as it does in ollama."""

    def rule(file: _File) -> None:
        file.put_defaults({new: file.pop(old) for old, new in names.items() if file.has(old)})

    return rule


def _rename_layer_tensors(names: Mapping[str, str]) -> _Rule:
    def rule(file: _File) -> None:
        for match in file.matches(r"(blk\.\d+\.)(.+)"):
            if match[2] in names:
                stored = file.tensors.pop(match[0])
                file.add_tensor(match[1] + names[match[2]], stored, stored.entry.shape, stored.data)

    return rule


def _drop_tensors(*prefixes: str) -> _Rule:
    def rule(file: _File) -> None:
        file.tensors = {name: stored for name, stored in file.tensors.items() if not name.startswith(prefixes)}

    return rule


def _drop_reference_attn_factor(file: _File) -> None:
    """llama.cpp's converter gives two fields of a config one key.

    transformers' `attention_factor` is the magnitude itself. `attn_factor` is from YaRN's reference code, and
    transformers and llama.cpp both ignore it. It is known by its neutral value beside that code's
    `extrapolation_factor`, which is also how llama.cpp saves its defaults, or by DeepSeek-R1-0528-Qwen3's values.
    """
    if file.has(key := "rope.scaling.yarn_attn_factor"):
        value = file.number(key)
        scaling = file.get("rope.scaling.factor", 0), file.get("rope.scaling.original_context_length", 0)
        is_deepseeks = scaling == (4, 32768) and math.isclose(value, 1 / (1 + 0.1 * math.log(4)), rel_tol=1e-6)
        if is_deepseeks or (value == 1 and file.has("rope.scaling.yarn_ext_factor")):
            file.pop(key)


def _turn_whole_heads(file: _File) -> None:
    """ollama has RoPE turn hidden_size / heads channels even where the heads have another size."""
    usual_head_dim = file.count("embedding_length") // file.count("attention.head_count")
    if file.get("rope.dimension_count", -1) == usual_head_dim:
        file.pop("rope.dimension_count")


def _pair_bias_channels(file: _File) -> None:
    """ollama makes neighbours of the rows that RoPE pairs, but not of their biases. Only it writes `head_dim`."""
    if file.has("attention.head_dim"):
        half = file.count("attention.head_dim", least=2) // 2
        for match in file.matches(r"blk\.\d+\.attn_[qk]\.bias"):
            stored = file.tensors[match[0]]
            if stored.entry.format.block_values == 1 and stored.entry.values % (2 * half) == 0:
                halves = copy_of(stored.data).reshape(-1, 2, half, stored.entry.format.bytes_of(1))
                file.add_tensor(match[0], stored, stored.entry.shape, np.ravel(halves.swapaxes(1, 2)))


def _stack_experts(file: _File) -> None:
    """Until 2024, both converters gave each of Mixtral's experts its own tensors."""
    for match in file.matches(r"(blk\.\d+\.ffn_(?:gate|up|down))\.0\.weight"):
        first, parts = file.tensors[match[0]], list[Bytes]()
        while stored := file.tensors.pop(name := f"{match[1]}.{len(parts)}.weight", None):
            expected, found = (f"{entry.type_name} {entry.shape}" for entry in (first.entry, stored.entry))
            if found != expected:
                raise NotImplementedError(f"{name} must be {expected} like {match[0]}, found {found}")
            parts.append(stored.data)
        file.add_tensor(f"{match[1]}_exps.weight", first, (len(parts), *first.entry.shape), concatenated(parts))


def _unswap_experts(file: _File) -> None:
    """Since June 2025, ollama gives Mixtral's up and down matrices each other's names. Their shapes show it.

    Until November 2025, it also sorted the experts' numbers as text, which nothing shows.
    """
    for match in file.matches(r"(blk\.\d+\.ffn)_gate_exps\.weight"):
        names = f"{match[1]}_up_exps.weight", f"{match[1]}_down_exps.weight"
        gate, up, down = (file.tensors.get(name) for name in (match[0], *names))
        if not (gate and up and down):
            continue
        is_swapped = gate.entry.shape == down.entry.shape != up.entry.shape
        is_ambiguous = up.entry.shape == down.entry.shape or file.count("expert_count") > 10
        if is_ambiguous and (is_swapped or file.has("attention.head_dim")):
            raise NotImplementedError(
                f"ollama's versions order {names[0]} in different ways unless it has up to 10 experts "
                f"that are not square, found the shape {up.entry.shape}: convert the model with llama.cpp"
            )
        if is_swapped:
            file.tensors.update(zip(names, (down, up), strict=True))


def _complete_gemma3(file: _File) -> None:
    """ollama leaves out what Gemma 3's configs leave to transformers' defaults, and the larger models' RoPE scaling."""
    marks = "rope.local.freq_base", "rope.global.freq_base", "mm.tokens_per_image", "vision.block_count"
    epsilon = "attention.layer_norm_rms_epsilon"
    has_vision = any(name.startswith(_VISION) for name in file.tensors)
    if file.has(epsilon) and not has_vision and not any(map(file.has, marks)):
        return
    if file.has("rope.global.freq_base"):
        if file.get("final_logit_softcapping", 0) == 30:  # written wherever the config has no cap
            file.pop("final_logit_softcapping")
    else:
        file.put_defaults({"rope.freq_base": 1e6})
    file.put_defaults({epsilon: 1e-6})
    # These are the 4B, 12B and 27B, whose earliest files state a context of 8,192.
    if file.count("block_count") in (34, 48, 62) or file.count("context_length") >= 131072:
        file.put_defaults({"rope.scaling.factor": 8.0})
    for match in file.matches(r"(token_embd|output)\.weight"):  # their last rows pad, and stand for no token
        stored = file.tensors[match[0]]
        if file.vocabulary and len(shape := stored.entry.shape) == 2 and shape[0] > file.vocabulary:
            data = stored.data[: stored.entry.format.bytes_of(file.vocabulary * shape[1])]
            file.add_tensor(match[0], stored, (file.vocabulary, shape[1]), data)


def _list_recurrent_layers(file: _File) -> None:
    """ollama counts K/V heads layer by layer, with none for the delta rule."""
    counts = file.get(key := "attention.head_count_kv", 0)
    if isinstance(counts, list) and 0 in counts:
        file.put_defaults({"attention.recurrent_layers": [count == 0 for count in counts]})
        file.put(key, [count for count in counts if count != 0])


def _refuse_grouped_value_heads(file: _File) -> None:
    """ollama also calls Qwen3-Next qwen35moe, and leaves its value heads grouped by their key heads."""
    file.one_of("ssm.v_head_reordered", True)
    for match in file.matches(r"blk\.\d+\.ssm_ba\.weight"):
        raise NotImplementedError(f"Qwen3-Next is implemented only as the architecture qwen3next, found its {match[0]}")


def _split_by_key_head(file: _File) -> None:
    """Qwen3-Next's fused projections have a run of each part's rows for each key head. Older files also fuse q to z."""
    file.one_of("ssm.v_head_reordered", False)
    key_heads, dim, hidden_size = map(file.count, ("ssm.group_count", "ssm.state_size", "embedding_length"))
    group = file.count("ssm.time_step_rank", least=key_heads) // key_heads
    runs = {
        "ssm_ba": {"ssm_beta": [group], "ssm_alpha": [group]},
        "ssm_in": {"attn_qkv": [dim, dim, group * dim], "attn_gate": [group * dim]},
    }
    for match in file.matches(r"(blk\.\d+)\.(ssm_ba|ssm_in)\.weight"):
        stored, rows = file.tensors.pop(match[0]), [count for own in runs[match[2]].values() for count in own]
        format, shape = stored.entry.format, (key_heads * sum(rows), hidden_size)
        if stored.entry.shape != shape or hidden_size % format.block_values:
            raise FormatError(f"{match[0]} must have the shape {shape} in whole blocks, found {stored.entry.shape}")
        parts = iter(dealt_out(stored.data, [format.bytes_of(count * hidden_size) for count in rows]))
        for name, own in runs[match[2]].items():
            data = concatenated([next(parts) for _ in own])
            file.add_tensor(f"{match[1]}.{name}.weight", stored, (key_heads * sum(own), hidden_size), data)


def _complete_mistral3(file: _File) -> None:
    """ollama copies the config's RoPE fields, and may leave out `mscale_all_dim`, which is 1 in all of Mistral's."""
    file.one_of("rope.scaling.mscale", 1)
    if file.get("rope.scaling.type", "none") in ("", "default"):
        file.put("rope.scaling.type", "none")
    if file.has("rope.scaling_beta"):
        file.put_defaults({"rope.scaling.mscale_all_dim": 1.0})


def _complete_gptoss_yarn(file: _File) -> None:
    """ollama does not name the scaling, and writes 0 for an original context that it did not find."""
    file.put_defaults({"rope.scaling.type": "yarn"})
    if not file.get(key := "rope.scaling.original_context_length", 0):
        file.put(key, round(file.count("context_length") / max(file.number("rope.scaling.factor", 1), 1)))


def _untruncate_gpt_oss_yarn(file: _File) -> None:
    """Most files of gpt-oss, which is known by its original context, are older than the key."""
    if file.get("rope.scaling.original_context_length", 0) == 4096:
        file.put_defaults({"rope.scaling.yarn_truncate": False})


def _split_gate_and_up(file: _File) -> None:
    """ollama's first gpt-oss files keep OpenAI's layout, in which the rows of the gate and of up alternate."""
    for match in file.matches(r"(blk\.\d+\.ffn)_gate_up_exps\.(weight|bias)"):
        stored = file.tensors.pop(match[0])
        shape, rank = stored.entry.shape, 3 if match[2] == "weight" else 2
        is_whole = len(shape) == rank and math.prod(shape[2:]) % stored.entry.format.block_values == 0
        if not is_whole or 0 in shape or shape[1] % 2:
            raise FormatError(f"{match[0]} must have {rank} axes and pairs of whole rows, found {shape}")
        row_bytes, half = stored.entry.format.bytes_of(math.prod(shape[2:])), (shape[0], shape[1] // 2, *shape[2:])
        for part, rows in zip(("gate", "up"), dealt_out(stored.data, [row_bytes] * 2), strict=True):
            file.add_tensor(f"{match[1]}_{part}_exps.{match[2]}", stored, half, rows)


_ALL = (_drop_reference_attn_factor,)
_QWEN3 = (*_ALL, _rename_keys({"norm_top_k_prob": "expert_weights_norm"}))
_QWEN35 = (
    *_QWEN3,
    _drop_tensors(*_VISION, "mtp."),  # the last is the layer that drafts tokens
    _rename_layer_tensors({"ssm_dt": "ssm_dt.bias"}),
    _list_recurrent_layers,
)
_YARN_BETAS = {f"rope.scaling.beta_{end}": f"rope.scaling.yarn_beta_{end}" for end in ("fast", "slow")}

_RULES: dict[str, tuple[_Rule, ...]] = {
    "llama": (*_ALL, _turn_whole_heads, _pair_bias_channels, _stack_experts, _unswap_experts),
    "qwen2": _ALL,
    "qwen3": _QWEN3,
    "qwen3moe": _QWEN3,
    "qwen3next": (*_QWEN35, _split_by_key_head),
    "qwen35": (*_QWEN35, _refuse_grouped_value_heads),
    "qwen35moe": (*_QWEN35, _refuse_grouped_value_heads),
    "mistral3": (
        _complete_mistral3,
        _drop_tensors(*_VISION),
        _rename_keys(
            {
                **_YARN_BETAS,
                "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
                "rope.scaling_beta": "attention.temperature_scale",
            }
        ),
        *_ALL,
    ),
    "gemma3": (
        _complete_gemma3,
        _drop_tensors(*_VISION),
        _rename_keys(
            {
                "rope.global.freq_base": "rope.freq_base",
                "rope.local.freq_base": "rope.freq_base_swa",
                **_YARN_BETAS,
                "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
            }
        ),
        *_ALL,
    ),
    "gpt-oss": (*_ALL, _untruncate_gpt_oss_yarn),
    "gptoss": (
        *_ALL,
        _complete_gptoss_yarn,
        _untruncate_gpt_oss_yarn,
        _rename_layer_tensors(
            {
                "attn_out.weight": "attn_output.weight",
                "attn_out.bias": "attn_output.bias",
                "attn_sinks": "attn_sinks.weight",
                "ffn_norm.weight": "post_attention_norm.weight",
            }
        ),
        _split_gate_and_up,
    ),
}
"""By `general.architecture` as the file has it. The rules run in order."""
