"""What a layer is given: a `LayerLoader` when it is built, and a `ForwardContext` in each step."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from qdequant.device import Array
from qdequant.device.memory import DeviceMemory
from qdequant.kvcache.model_cache import ModelCache
from qdequant.kvcache.rope import RopeLayout
from qdequant.models.checkpoint.config import Config
from qdequant.models.checkpoint.weights import Resident, Weights
from qdequant.models.layers.delta_rule import DeltaShape, Entries
from qdequant.models.layers.kernels import Kernels
from qdequant.models.layers.precision import PromptPrecision


class AttentionShape(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None
    rope: RopeLayout


@dataclass
class StateShapes:
    """The state that a model's layers keep for each sequence. A layer finds its own by its index here."""

    attention: list[AttentionShape] = field(default_factory=list)
    recurrent: list[DeltaShape] = field(default_factory=list)
    max_drafts: int = 0
    """The most rows of a sequence's step that may be taken back."""


class LayerLoader(NamedTuple):
    config: Config
    weights: Weights
    kernels: Kernels
    states: StateShapes
    prefix: str = ""
    """How the names of the layer's tensors begin."""
    prompt_precision: PromptPrecision = "float16"
    is_early: bool = False
    """Whether the layer is in the model's first eighth."""

    @property
    def memory(self) -> DeviceMemory:
        return self.kernels.backend.memory

    def layers(self) -> Iterator["LayerLoader"]:
        count = self.config.num_layers
        return (self._replace(prefix=f"blk.{number}.", is_early=number < count // 8) for number in range(count))

    def without_int8(self) -> "LayerLoader":
        """For matrices that keep to float16 in a prompt."""
        return self._replace(prompt_precision="float16")

    def without_auto_int8(self) -> "LayerLoader":
        """For layers in which 8 bits do harm, or have not been scored on a trained model."""
        return self.without_int8() if self.prompt_precision == "auto" else self

    def has(self, name: str) -> bool:
        return self.prefix + name in self.weights

    def vector(self, name: str, *shape: int) -> Resident:
        return self.weights.vector(self.prefix + name, shape)


class ForwardContext(NamedTuple):
    """A step's sequences. Rows past theirs are padding, which may hold anything."""

    entries: Entries
    kv_cache: ModelCache
    sees_own_rows: bool
    """Whether a prefill attends to the step's keys and values as they are, and not as the cache stores them."""
    recurrent_states: Array
    exact_rows: int | None = None
    """The rows after so many may be multiplied in 8 bits. With None, no row may."""
