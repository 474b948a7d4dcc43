"""The sizes and constants that all architectures have, from a model's metadata, with llama.cpp's defaults."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from qdequant.errors import FormatError
from qdequant.models.checkpoint.keys import Keys
from qdequant.models.checkpoint.rope import RopeConfig, read_rope, scaled_context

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
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
}
"""Keys that the decoder does not follow, and the values at which they change nothing."""


class Heads(NamedTuple):
    """The heads of an attention layer."""

    queries: int
    kv: int
    dim: int


class Config:
    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self.architecture = architecture
        self.keys = keys = Keys(metadata, architecture)
        for key, values in _NEUTRAL.items():
            keys.one_of(key, *values)
        if _ROTATED_WEIGHTS in metadata:
            raise NotImplementedError(f"weights in a Hadamard basis are not implemented, found {_ROTATED_WEIGHTS}")

        stored_layers = keys.at_most("block_count", _MAX_LAYERS)
        self.num_layers = stored_layers - keys.count("nextn_predict_layers", 0, least=0)
        self.mtp_prefixes = tuple(f"blk.{number}." for number in range(max(self.num_layers, 0), stored_layers))
        """How the tensors' names begin in the layers past `num_layers`, which only draft tokens."""
        self.hidden_size = in_whole_vectors(keys, "embedding_length")
        self.epsilon = keys.number("attention.layer_norm_rms_epsilon")
        self.logit_cap = keys.number("final_logit_softcapping", 0)
        self.num_experts = keys.at_most("expert_count", _MAX_EXPERTS, 0, least=0)
        most_used = min(self.num_experts, _MAX_EXPERTS_PER_TOKEN)
        self.experts_per_token = self.num_experts and keys.at_most("expert_used_count", most_used)

        stated_context = keys.count("context_length")
        self.context_length = max(stated_context, scaled_context(keys))  # files may state the one before YaRN
        self.default_capacity = min(stated_context, _LARGEST_DEFAULT_CAPACITY)

    @functools.cached_property
    def heads(self) -> Heads:
        """For an architecture whose layers all have the same."""
        heads = self.heads_of()
        for key in "key_length_swa", "value_length_swa":
            self.keys.one_of(f"attention.{key}", heads.dim)
        return heads

    @functools.cached_property
    def rope(self) -> RopeConfig:
        """For an architecture whose layers all turn the same channels."""
        rope = read_rope(self.keys, self.heads.dim)
        self.keys.one_of("rope.dimension_count_swa", rope.channels)
        return rope

    def heads_of(self, layer: int | None = None, suffix: str = "") -> Heads:
        """One layer's, or those of all. The keys of a window's heads have the suffix "_swa"."""
        keys, kv_key = self.keys, "attention.head_count_kv"
        queries = keys.count("attention.head_count", layer=layer)
        if queries % (kv := keys.count(kv_key, queries, layer=layer)):
            raise FormatError(f"{keys.name(kv_key)} must divide the {queries} query heads, found {kv}")
        dim = in_whole_vectors(keys, f"attention.key_length{suffix}", self.hidden_size // queries)
        keys.one_of(f"attention.value_length{suffix}", dim)
        return Heads(queries, kv, dim)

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


def in_whole_vectors(keys: Keys, key: str, default: int | None = None) -> int:
    if (value := keys.count(key, default)) % _WIDTH_MULTIPLE:
        raise NotImplementedError(f"{keys.name(key)} must be a multiple of {_WIDTH_MULTIPLE}, found {value}")
    return value
