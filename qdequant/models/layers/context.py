"""What a layer is given: a `LayerLoader` when it is built, and a `ForwardContext` in each step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from qdequant.device import Array
from qdequant.device.memory import DeviceMemory
from qdequant.kvcache.indexer import IndexerLayout
from qdequant.kvcache.model_cache import ModelCache
from qdequant.kvcache.rope import RopeLayout
from qdequant.kvcache.settings import MAX_LENGTH
from qdequant.models.checkpoint.config import Config
from qdequant.models.checkpoint.weights import Matrix, Resident, Shape, Weights
from qdequant.models.layers.delta_rule import Entries
from qdequant.models.layers.experts.cache import ExpertCache
from qdequant.models.layers.kernels import Kernels
from qdequant.models.layers.precision import PromptPrecision


class AttentionShape(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None
    rope: RopeLayout
    latent_dim: int | None = None
    """In a latent layer, the first so many channels of a key are its value."""
    indexer: IndexerLayout | None = None


class RecurrentShape(Protocol):
    @property
    def state_values(self) -> int:
        """The float32 that the layer keeps for a sequence: whole lines of 128 bytes."""


@dataclass
class StateShapes:
    """The state that a model's layers keep for each sequence. A layer finds its own by its index here."""

    attention: list[AttentionShape] = field(default_factory=list)
    recurrent: list[RecurrentShape] = field(default_factory=list)
    max_drafts: int = 0
    """The most rows of a sequence's step that may be taken back."""
    extra_row_bytes: int = 0
    """The most scratch that a layer needs for each row of a step, beyond what a usual one does."""
    kept_row_bytes: int = 0
    """What layers leave for later ones in `ForwardContext.kept`, for each row."""
    longest: int = MAX_LENGTH
    """The most positions in a sequence. A drafter follows its target that far, whatever its own context."""

    def add_attention(self, shape: AttentionShape) -> int:
        self.attention.append(shape)
        return len(self.attention) - 1

    def add_recurrent(self, shape: RecurrentShape) -> int:
        self.recurrent.append(shape)
        return len(self.recurrent) - 1

    def need_scratch(self, row_bytes: int) -> None:
        self.extra_row_bytes = max(self.extra_row_bytes, row_bytes)


Observer = Callable[[Any, Callable[[], Array], Array], None]
"""Is called before each product with its `Linear`, what gives its input rows, and for a stack their matrices' ids."""


class LayerLoader(NamedTuple):
    config: Config
    weights: Weights
    kernels: Kernels
    states: StateShapes
    experts: ExpertCache
    prefix: str = ""
    """How the names of the layer's tensors begin."""
    prompt_precision: PromptPrecision = "float16"
    observer: Observer | None = None
    number: int = -1
    """The layer's, from 0."""

    @property
    def is_early(self) -> bool:
        """Whether the layer is in the model's first eighth."""
        return 0 <= self.number < self.config.num_layers // 8

    @property
    def memory(self) -> DeviceMemory:
        return self.kernels.backend.memory

    def layers(self) -> Iterator["LayerLoader"]:
        return map(self.layer, range(self.config.num_layers))

    def layer(self, number: int) -> "LayerLoader":
        return self._replace(prefix=f"blk.{number}.", number=number)

    def without_int8(self) -> "LayerLoader":
        """For matrices that keep to float16 in a prompt."""
        return self._replace(prompt_precision="float16")

    def without_auto_int8(self) -> "LayerLoader":
        """For layers in which 8 bits do harm, or have not been scored on a trained model."""
        return self.without_int8() if self.prompt_precision == "auto" else self

    def has(self, name: str) -> bool:
        return self.prefix + name in self.weights

    def table(self, name: str, shape: Shape) -> Matrix:
        """A matrix whose rows are only looked up."""
        self.kernels.table_formats.add((table := self.weights.table(name, shape)).layout.format.name)
        return table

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
    tokens: Array = None
    kept: Any = None
    """A dict, in which a layer leaves things for later ones. The decoder sets these two, anew for each pass."""
