"""What describes a model: the sizes that most have, and a family, which turns them into keys and tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as T
from numpy.typing import NDArray

Keys = dict[str, Any]
"""Metadata, without the architecture's name before each key."""
Parts = dict[str, tuple[int, ...]]
"""The shapes of tensors in NumPy's order, by their names without `blk.N.` and `.weight`."""

_NORM_WEIGHT = 0.1  # the blocks' values are large, and this keeps activations within float16
ROUTED_NORM_WEIGHT = 0.3
"""Before experts. Their output must outweigh attention's, which is alike for all tokens, or all pick the same ones."""


class DeltaRule(NamedTuple):
    key_heads: int
    value_heads: int
    head_dim: int
    taps: int
    attention_interval: int


class Yarn(NamedTuple):
    factor: float
    original_context: int
    log_multiplier: float
    beta_fast: float = 32.0
    beta_slow: float = 1.0


class Shape(NamedTuple):
    architecture: str
    family: "Family"
    layers: int
    width: int
    heads: int
    kv_heads: int
    ffn: int
    vocabulary: int
    mix: str | Callable[[int, int], dict[str, T]] = "Q4_K_M"
    """The name of a mix of llama-quantize, or the type of each matrix, given its layer and the number of layers."""
    head_dim: int = 128
    rope_dims: int = 128
    rope_base: float = 5e5
    rope_sections: tuple[int, ...] = ()
    yarn: Yarn | None = None
    context: int = 131072
    epsilon: float = 1e-5
    experts: int = 0
    used_experts: int = 0
    expert_ffn: int = 0
    """Where that is not `ffn`."""
    delta_rule: DeltaRule | None = None
    window: int = 0
    has_tied_output: bool = False
    has_mtp: bool = False
    """Whether a block for multi-token prediction follows the `layers`."""
    default_layers: int | None = None
    """How many to write, if the whole file is too large for a benchmark's machine."""

    @property
    def stored_layers(self) -> int:
        return self.layers + self.has_mtp

    def with_layers(self, layers: int) -> "Shape":
        if layers < self.family.fewest_layers:
            raise ValueError(f"layers must be at least {self.family.fewest_layers}, found {layers}")
        if layers == self.layers:
            return self
        return self._replace(layers=layers, family=self.family.scaled(layers / self.layers))


class Family(ABC):
    fewest_layers: ClassVar[int] = 1
    constants: ClassVar[Mapping[str, float]] = {}
    """The value that fills a float32 part."""

    def scaled(self, share: float) -> "Family":
        """The family of a model that has this share of the layers."""
        return self

    def keys(self, shape: Shape) -> Keys:
        keys: Keys = {
            "block_count": shape.stored_layers,
            "context_length": shape.context,
            "embedding_length": shape.width,
            "feed_forward_length": shape.ffn,
            "attention.head_count": shape.heads,
            "attention.head_count_kv": shape.kv_heads,
            "attention.key_length": shape.head_dim,
            "attention.value_length": shape.head_dim,
            "rope.freq_base": shape.rope_base,
            "rope.dimension_count": shape.rope_dims,
            "attention.layer_norm_rms_epsilon": shape.epsilon,
            "vocab_size": shape.vocabulary,
        }
        if shape.window:
            keys["attention.sliding_window"] = shape.window
        if shape.rope_sections:
            keys["rope.dimension_sections"] = list(shape.rope_sections)
        if yarn := shape.yarn:
            keys |= {
                "rope.scaling.type": "yarn",
                "rope.scaling.factor": yarn.factor,
                "rope.scaling.original_context_length": yarn.original_context,
                "rope.scaling.yarn_log_multiplier": yarn.log_multiplier,
                "rope.scaling.yarn_beta_fast": yarn.beta_fast,
                "rope.scaling.yarn_beta_slow": yarn.beta_slow,
            }
        if shape.experts:
            keys |= {
                "expert_count": shape.experts,
                "expert_used_count": shape.used_experts,
                "expert_feed_forward_length": shape.expert_ffn or shape.ffn,
            }
        return keys

    def outer_parts(self, shape: Shape) -> Parts:
        """Those that belong to no layer."""
        table = shape.vocabulary, shape.width
        output: Parts = {} if shape.has_tied_output else {"output": table}
        return {"token_embd": table, "output_norm": (shape.width,), **output}

    @abstractmethod
    def layer_parts(self, shape: Shape, layer: int) -> Parts: ...

    def floats(self, part: str, sizes: tuple[int, ...], random: np.random.Generator) -> NDArray[Any]:
        """The values of a float32 part."""
        if part in self.constants or "norm" in part:
            return np.full(sizes, self.constants.get(part, _NORM_WEIGHT))
        return random.standard_normal(sizes) / 4

    def planted(self, shape: Shape, name: str, values: NDArray[Any]) -> NDArray[Any]:
        """What a tensor holds in place of these floats or rows of blocks, which must be left as they are."""
        return values


def attention(shape: Shape, *, is_gated: bool = False) -> Parts:
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    return {
        "attn_q": (2 * queries if is_gated else queries, shape.width),
        "attn_k": (keys, shape.width),
        "attn_v": (keys, shape.width),
        "attn_output": (shape.width, queries),
    }


def head_norms(shape: Shape) -> Parts:
    return vectors(shape.head_dim, "attn_q_norm", "attn_k_norm")


def mlp(width: int, ffn: int, suffix: str = "", *stack: int) -> Parts:
    return {
        f"ffn_gate{suffix}": (*stack, ffn, width),
        f"ffn_up{suffix}": (*stack, ffn, width),
        f"ffn_down{suffix}": (*stack, width, ffn),
    }


def mlp_or_experts(shape: Shape) -> Parts:
    if shape.experts:
        return mlp(shape.width, shape.expert_ffn or shape.ffn, "_exps", shape.experts)
    return mlp(shape.width, shape.ffn)


def router(shape: Shape) -> Parts:
    return {"ffn_gate_inp": (shape.experts, shape.width)} if shape.experts else {}


def mtp(width: int) -> Parts:
    """What a block for multi-token prediction has beside a layer's parts."""
    norms = vectors(width, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
    return {"nextn.eh_proj": (width, 2 * width)} | norms


def vectors(length: int, *names: str) -> Parts:
    return dict.fromkeys(names, (length,))


def without(entries: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in entries.items() if name not in names}
