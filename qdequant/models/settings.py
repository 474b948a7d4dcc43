"""A model's sizes and constants, from its metadata, with llama.cpp's defaults."""

from collections.abc import Mapping
from typing import Any

from qdequant.errors import FormatError
from qdequant.models.architectures import ARCHITECTURES
from qdequant.models.delta import DeltaShape
from qdequant.models.keys import Keys
from qdequant.models.rope import local_rope, read_rope

_MAX_LAYERS, _MAX_EXPERTS, _MAX_PICKS = 512, 1024, 32
_WIDTH_MULTIPLE = 8
_MOST_USUAL_CAPACITY = 32768
_ROTATED_WEIGHTS = "prism.hadamard.version"

_NEUTRAL = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.scale": (0,),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "expert_gating_func": (0, 1, 3),  # a softmax, before or after the choice
    "expert_group_count": (0, 1),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
}
"""Keys that the decoder does not follow, and the values at which they change nothing."""


class Settings:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        name = metadata.get("general.architecture")
        if not isinstance(name, str) or name not in ARCHITECTURES:
            raise NotImplementedError(f"the architecture must be one of {', '.join(ARCHITECTURES)}, found {name!r}")
        self.name, self.architecture, keys = name, ARCHITECTURES[name], Keys(metadata, name)
        for key, values in _NEUTRAL.items():
            keys.one_of(key, *values)
        if _ROTATED_WEIGHTS in metadata:
            raise NotImplementedError(f"weights in a Hadamard basis are not implemented, found {_ROTATED_WEIGHTS}")

        self.stored_layers = _at_most(keys, "block_count", _MAX_LAYERS)
        self.layers = self.stored_layers - keys.count("nextn_predict_layers", 0, least=0)  # the rest only draft tokens
        self.context = keys.count("context_length")
        self.width = _in_whole_vectors(keys, "embedding_length")
        self.epsilon = keys.number("attention.layer_norm_rms_epsilon")
        self.logit_cap = keys.number("final_logit_softcapping", 0)
        self.experts = _at_most(keys, "expert_count", _MAX_EXPERTS, 0)
        self.picks = self.experts and _at_most(keys, "expert_used_count", min(self.experts, _MAX_PICKS))
        self._read_attention(keys)
        self.usual_capacity = min(self.context, _MOST_USUAL_CAPACITY)
        self.context = max(self.context, self.rope.scaled_context)  # files may state the original one
        self._read_windows(keys)
        self._read_delta_rule(keys)

    def _read_attention(self, keys: Keys) -> None:
        self.heads = keys.count("attention.head_count")
        self.kv_heads = keys.count("attention.head_count_kv", self.heads)
        if self.heads % self.kv_heads:
            name = keys.name("attention.head_count_kv")
            raise FormatError(f"{name} must divide the {self.heads} query heads, found {self.kv_heads}")
        self.head_dim = _in_whole_vectors(keys, "attention.key_length", self.width // self.heads)
        for key in "value_length", "key_length_swa", "value_length_swa":
            keys.one_of(f"attention.{key}", self.head_dim)
        is_scaled_by_width = self.layers == self.architecture.layers_scaled_by_width
        self.score_scale: float = (self.width // self.heads if is_scaled_by_width else self.head_dim) ** -0.5
        self.rope = read_rope(keys, self.head_dim, self.context)
        self.local_rope = local_rope(keys, self.rope, self.architecture.has_plain_local_rope)

    def _read_windows(self, keys: Keys) -> None:
        self.windows: list[int | None] = [None] * self.layers
        if (interval := self.architecture.global_interval) and (size := keys.count("attention.sliding_window", 0, 0)):
            key = "attention.sliding_window_pattern"
            are_local = keys.flags(key, self.layers) or _all_but_every(keys.count(key, interval, 0), self.layers)
            self.windows = [size if is_local else None for is_local in are_local]

    def _read_delta_rule(self, keys: Keys) -> None:
        self.are_recurrent, self.delta = [False] * self.layers, None
        if (interval := self.architecture.attention_interval) > 1:
            listed = keys.flags("attention.recurrent_layers", self.layers)
            self.are_recurrent = listed or _all_but_every(keys.count("full_attention_interval", interval), self.layers)
        if all(self.are_recurrent):
            raise NotImplementedError(f"at least one layer must attend, found none among {max(self.layers, 0)}")
        if any(self.are_recurrent):
            sizes = ("group_count", "time_step_rank", "state_size", "conv_kernel")
            key_heads, value_heads, head_dim, taps = (keys.count(f"ssm.{size}") for size in sizes)
            keys.one_of("ssm.inner_size", value_heads * head_dim)
            self.delta = DeltaShape(key_heads, value_heads, head_dim, taps, self.epsilon)


def _all_but_every(interval: int, layers: int) -> list[bool]:
    return [not interval or number % interval != 0 for number in range(1, layers + 1)]


def _at_most(keys: Keys, key: str, most: int, default: int | None = None) -> int:
    if (value := keys.count(key, default, least=1 if default is None else default)) > most:
        raise NotImplementedError(f"{keys.name(key)} must be at most {most}, found {value}")
    return value


def _in_whole_vectors(keys: Keys, key: str, default: int | None = None) -> int:
    if (value := keys.count(key, default)) % _WIDTH_MULTIPLE:
        raise NotImplementedError(f"{keys.name(key)} must be a multiple of {_WIDTH_MULTIPLE}, found {value}")
    return value
