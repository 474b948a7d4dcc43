"""The sizes and constants that all architectures have, from a model's metadata, with llama.cpp's defaults."""

from collections.abc import Mapping
from typing import Any

from qdequant.errors import FormatError
from qdequant.models.checkpoint.keys import Keys
from qdequant.models.checkpoint.rope import read_rope

_MAX_LAYERS, _MAX_EXPERTS, _MAX_EXPERTS_PER_TOKEN = 512, 1024, 32
_WIDTH_MULTIPLE = 8
_LARGEST_DEFAULT_CAPACITY = 32768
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


class Config:
    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self.architecture = architecture
        self.keys = keys = Keys(metadata, architecture)
        for key, values in _NEUTRAL.items():
            keys.one_of(key, *values)
        if _ROTATED_WEIGHTS in metadata:
            raise NotImplementedError(f"weights in a Hadamard basis are not implemented, found {_ROTATED_WEIGHTS}")

        stored_layers = _at_most(keys, "block_count", _MAX_LAYERS)
        self.num_layers = stored_layers - keys.count("nextn_predict_layers", 0, least=0)
        self.mtp_prefixes = tuple(f"blk.{number}." for number in range(max(self.num_layers, 0), stored_layers))
        """How the tensors' names begin in the layers past `num_layers`, which only draft tokens."""
        self.hidden_size = _in_whole_vectors(keys, "embedding_length")
        self.epsilon = keys.number("attention.layer_norm_rms_epsilon")
        self.logit_cap = keys.number("final_logit_softcapping", 0)
        self.num_experts = _at_most(keys, "expert_count", _MAX_EXPERTS, 0)
        most_used = min(self.num_experts, _MAX_EXPERTS_PER_TOKEN)
        self.experts_per_token = self.num_experts and _at_most(keys, "expert_used_count", most_used)
        self._read_heads(keys)

        stated_context = keys.count("context_length")
        self.rope = read_rope(keys, self.head_dim, stated_context)
        self.context_length = max(stated_context, self.rope.scaled_context)  # files may state the one before YaRN
        self.default_capacity = min(stated_context, _LARGEST_DEFAULT_CAPACITY)

    def windows(self, global_interval: int) -> list[int | None]:
        """Each layer's sliding window. Unless the file says otherwise, every so many layers have none."""
        size, key = self.keys.count("attention.sliding_window", 0, least=0), "attention.sliding_window_pattern"
        if not size:
            return [None] * self.num_layers
        listed = self.keys.flags(key, self.num_layers)
        are_local = listed or self.all_layers_but_every(self.keys.count(key, global_interval, least=0))
        return [size if is_local else None for is_local in are_local]

    def all_layers_but_every(self, interval: int) -> list[bool]:
        """A flag for each layer, which is false for the last of each `interval`. An interval of 0 never ends."""
        return [not interval or number % interval != 0 for number in range(1, self.num_layers + 1)]

    def _read_heads(self, keys: Keys) -> None:
        self.num_heads = keys.count("attention.head_count")
        self.num_kv_heads = keys.count("attention.head_count_kv", self.num_heads)
        if self.num_heads % self.num_kv_heads:
            name = keys.name("attention.head_count_kv")
            raise FormatError(f"{name} must divide the {self.num_heads} query heads, found {self.num_kv_heads}")
        self.head_dim = _in_whole_vectors(keys, "attention.key_length", self.hidden_size // self.num_heads)
        for key in "value_length", "key_length_swa", "value_length_swa":
            keys.one_of(f"attention.{key}", self.head_dim)


def _at_most(keys: Keys, key: str, most: int, default: int | None = None) -> int:
    if (value := keys.count(key, default, least=1 if default is None else default)) > most:
        raise NotImplementedError(f"{keys.name(key)} must be at most {most}, found {value}")
    return value


def _in_whole_vectors(keys: Keys, key: str, default: int | None = None) -> int:
    if (value := keys.count(key, default)) % _WIDTH_MULTIPLE:
        raise NotImplementedError(f"{keys.name(key)} must be a multiple of {_WIDTH_MULTIPLE}, found {value}")
    return value
