"""The fields of transformers' config for a file, read as the file of each family in `models/arch` reads it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from qdequant.errors import FormatError
from qdequant.models.arch import gemma3, gemma4, qwen35
from qdequant.models.checkpoint.config import Config, Heads
from qdequant.models.checkpoint.names import EMBEDDING, HEAD
from qdequant.models.checkpoint.rope import RopeConfig, Yarn, read_rope
from qdequant.models.checkpoint.weights import Weights
from qdequant.models.layers.layer_embeddings import SIZE_KEY
from qdequant.models.layers.rope import DIVISORS, read_divisors
from qdequant.models.text.keys import has_vocabulary, stated_id
from qdequant.torch.hf.conversion import MODEL_TYPES
from qdequant.torch.hf.rope import rope_parameters, share_of

Fields = dict[str, Any]
Value = TypeVar("Value")

_FULL, _SLIDING = "full_attention", "sliding_attention"
_ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output", "attn_qkv")
_MLP = ("ffn_gate", "ffn_up", "ffn_down")
_LARGEST_DELTA_EPSILON = 1e-5
"""transformers normalizes the delta rule's q and k with 1e-6 whatever the config says. Up to here that hardly shows."""


def config_fields(config: Config, weights: Weights, metadata: Mapping[str, Any]) -> Fields:
    if config.num_experts:
        name = config.keys.name("expert_count")
        raise NotImplementedError(f"load_model takes only dense models, found {name} = {config.num_experts}")
    vocab_size, _ = weights.take(EMBEDDING, (None, config.hidden_size)).layout.shape
    fields = {
        "model_type": MODEL_TYPES[config.architecture],
        "vocab_size": vocab_size,
        "hidden_size": config.hidden_size,
        "num_hidden_layers": config.num_layers,
        "max_position_embeddings": config.context_length,
        "rms_norm_eps": config.epsilon,
        "tie_word_embeddings": HEAD not in weights,
    }
    for own, role in {"bos": "bos", "eos": "eos", "pad": "padding"}.items():
        token = stated_id(metadata, role) if has_vocabulary(metadata) else None
        fields[f"{own}_token_id"] = token if token is not None and token < vocab_size else None
    fields |= _FAMILIES[config.architecture](config, weights)
    if "final_logit_softcapping" not in fields:
        config.keys.one_of("final_logit_softcapping", 0)
    return fields


def _llama(config: Config, weights: Weights) -> Fields:
    _check_heads_divide(config)
    return _qwen3(config, weights) | {"mlp_bias": _has_bias(config, weights, _MLP)}


def _mistral3(config: Config, weights: Weights) -> Fields:
    keys, rope = config.keys, config.rope
    original_context = keys.count("rope.scaling.original_context_length", 0, least=0) or keys.count("context_length")
    if rope.factor == 1 and not rope.yarn:  # or transformers warns of the original context, which the queries need
        rope = rope._replace(yarn=Yarn(original_context, 32.0, 1.0, truncate=True, attention_factor=1.0))
    parameters = _rope(config, weights, rope, config.heads) | {
        "llama_4_scaling_beta": keys.number("attention.temperature_scale", 0),
        "original_max_position_embeddings": original_context,
    }
    return _sizes(config, weights) | {"rope_parameters": parameters}


def _qwen2(config: Config, weights: Weights) -> Fields:
    return _sizes(config, weights) | {"rope_parameters": _rope(config, weights, config.rope, config.heads)}


def _qwen3(config: Config, weights: Weights) -> Fields:
    return _qwen2(config, weights) | {"attention_bias": _has_bias(config, weights, _ATTENTION)}


def _qwen35(config: Config, weights: Weights) -> Fields:
    rope, delta = config.rope, qwen35.delta_shape(config)
    if delta.value_heads % delta.key_heads:
        name = config.keys.name("ssm.group_count")
        raise FormatError(f"{name} must divide the {delta.value_heads} value heads, found {delta.key_heads}")
    if config.epsilon > _LARGEST_DELTA_EPSILON:
        name = config.keys.name("attention.layer_norm_rms_epsilon")
        raise NotImplementedError(f"transformers' delta rule has an epsilon of 1e-6, found {name} = {config.epsilon:g}")
    parameters = rope_parameters(rope, read_divisors(weights, rope), config.context_length, usual_type=None)
    parameters["partial_rotary_factor"] = share_of(rope.channels, config.heads.dim)
    if config.keys.get("rope.dimension_sections", []):
        parameters["mrope_section"] = config.keys.integers("rope.dimension_sections", 3)
    return _sizes(config, weights) | {
        "rope_parameters": parameters,
        "partial_rotary_factor": parameters["partial_rotary_factor"],
        "attention_bias": _has_bias(config, weights, _ATTENTION),
        "layer_types": ["linear_attention" if own else _FULL for own in qwen35.recurrent_layers(config)],
        "linear_num_key_heads": delta.key_heads,
        "linear_num_value_heads": delta.value_heads,
        "linear_key_head_dim": delta.head_dim,
        "linear_value_head_dim": delta.head_dim,
        "linear_conv_kernel_dim": delta.taps,
    }


def _gemma3(config: Config, weights: Weights) -> Fields:
    _check_heads_divide(config)
    heads, ropes = config.heads, {_FULL: config.rope, _SLIDING: gemma3.unscaled_rope(config)}
    is_27b = config.num_layers == gemma3.LAYERS_OF_27B
    fields = _sizes(config, weights) | _gemma(config, weights, config.windows(gemma3.GLOBAL_INTERVAL))
    return fields | {
        "rope_parameters": {kind: _rope(config, weights, ropes[kind], heads) for kind in ropes},
        "query_pre_attn_scalar": config.hidden_size // heads.queries if is_27b else heads.dim,
    }


def _gemma4(config: Config, weights: Weights) -> Fields:
    keys, fields = config.keys, _gemma(config, weights, config.windows(gemma4.GLOBAL_INTERVAL))
    kinds, shared = fields["layer_types"], keys.count(gemma4.SHARED_LAYERS, 0, least=0)
    unshared = kinds[: max(config.num_layers - shared, 0)]
    if set(unshared) != set(kinds):
        raise FormatError(f"{keys.name(gemma4.SHARED_LAYERS)} must leave a layer of each kind, found {shared}")
    if kinds[-1] != _FULL:
        raise NotImplementedError("transformers' Gemma 4 has no window in its last layer, found one")
    weights.take(DIVISORS, (None,))  # only these say which pairs do not turn

    layers = {kind: [number for number, own in enumerate(unshared) if own == kind] for kind in dict.fromkeys(kinds)}
    heads, ropes = dict[str, Heads](), {}
    for kind, numbers in layers.items():
        suffix = "_swa" if kind == _SLIDING else ""
        heads[kind] = _same(f"the heads of {kind}", [config.heads_of(number, suffix) for number in numbers])
        ropes[kind] = _rope(config, weights, read_rope(keys, heads[kind].dim, suffix), heads[kind], suffix)
    _same("the query heads", [own.queries for own in heads.values()])
    has_values = [any(f"blk.{n}.attn_{v}.weight" in weights for v in ("v", "qkv")) for n in layers[_FULL]]

    widths = _mlp_widths(config, weights)
    is_double = widths[len(unshared) :] == [2 * widths[0]] * shared and shared > 0
    fields |= _heads(heads.get(_SLIDING, heads[_FULL])) | {
        "rope_parameters": ropes,
        "per_layer_config": {number: _heads(heads[_FULL]) for number, kind in enumerate(kinds) if kind == _FULL},
        "attention_k_eq_v": not _same("whether attn_v is stored", has_values),
        "num_kv_shared_layers": shared,
        "intermediate_size": _same("the width of ffn_down", widths[: len(unshared)] if is_double else widths),
        "use_double_wide_mlp": is_double,
        "hidden_size_per_layer_input": keys.count(SIZE_KEY, 0, least=0),
    }
    if fields["hidden_size_per_layer_input"]:
        fields["vocab_size_per_layer_input"], _ = weights.take("per_layer_token_embd.weight", (None, None)).layout.shape
    return fields


def _gemma(config: Config, weights: Weights, windows: Sequence[int | None]) -> Fields:
    return {
        "layer_types": [_SLIDING if window else _FULL for window in windows],
        "sliding_window": next(filter(None, windows), config.context_length),
        "attention_bias": _has_bias(config, weights, _ATTENTION),
        "final_logit_softcapping": config.logit_cap or None,
    }


def _sizes(config: Config, weights: Weights) -> Fields:
    return _heads(config.heads) | {"intermediate_size": _same("the width of ffn_down", _mlp_widths(config, weights))}


def _heads(heads: Heads) -> Fields:
    return {"num_attention_heads": heads.queries, "num_key_value_heads": heads.kv, "head_dim": heads.dim}


def _rope(config: Config, weights: Weights, rope: RopeConfig, heads: Heads, suffix: str = "") -> Fields:
    """For the models of which transformers turns whole heads. Gemma 4's windows have the suffix, and no divisors."""
    config.keys.one_of(f"rope.dimension_count{suffix}", heads.dim)
    usual_type = {"llama": "llama3", "gemma4": "proportional"}.get(config.architecture)
    return rope_parameters(rope, None if suffix else read_divisors(weights, rope), config.context_length, usual_type)


def _mlp_widths(config: Config, weights: Weights) -> list[int]:
    names = (f"blk.{number}.ffn_down.weight" for number in range(config.num_layers))
    return [weights.take(name, (config.hidden_size, None)).layout.shape[1] for name in names]


def _has_bias(config: Config, weights: Weights, roles: Sequence[str]) -> bool:
    return any(f"blk.{number}.{role}.bias" in weights for number in range(config.num_layers) for role in roles)


def _check_heads_divide(config: Config) -> None:
    if config.hidden_size % (count := config.heads.queries):
        name = config.keys.name("attention.head_count")
        raise NotImplementedError(
            f"transformers needs {name} to divide the {config.hidden_size} channels, found {count}"
        )


def _same(what: str, values: Sequence[Value]) -> Value:
    if len(set(values)) != 1:
        raise NotImplementedError(f"transformers needs {what} to be the same in all layers, found {values}")
    return values[0]


_FAMILIES: dict[str, Callable[[Config, Weights], Fields]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen35": _qwen35,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
}
