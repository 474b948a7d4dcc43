"""A call of `linear`, once it is checked. Planning is imported only on first use, so this needs none of it."""

from typing import NamedTuple

from qdequant.device import Array
from qdequant.ptx import VECTOR_BYTES
from qdequant.tensor.layout import Layout

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
PRECISIONS = ("float16", "int8")

X_COLUMN_MULTIPLE = VECTOR_BYTES // 2
"""Kernels read `x` in whole vectors, so its rows are filled up with zeros to a multiple of this."""


class Arrays(NamedTuple):
    """What a launch is given, with None for the options that were not."""

    x: Array
    weights: Array
    gate: Array
    """Packed weights, or else their float32 sums in the result's shape."""
    ids: Array
    expert_weights: Array
    bias: Array
    add: Array
    out: Array
    norm_weight: Array = None
    """For a plan that takes the RMS norm of `x` itself."""
    scales: Array = None
    """Float32 factors on the sums, as (matrices, experts, outputs). A gate's are the second matrix."""
    slots: Array = None
    """With an `ExpertPool`, each expert's slot in int32, or -1. The rows of an expert with none are left unwritten."""
    low_rank: tuple[Array, ...] = ()
    """With a LoRA, `shrunk` and `lora_b`, as `low_rank.py` describes them."""

    def pointers(self, workspace: Array, slab: Array = None) -> tuple[Array, ...]:
        """In the order of the kernels' parameters."""
        return *self[:-1], workspace, slab, *self.low_rank


class Walk(NamedTuple):
    """Broadcasting: row `i` of the result takes item `i // repeat % items` of an array."""

    repeat: int
    items: int


class ExpertPool(NamedTuple):
    """Slots that each hold any one expert. `weights` and `gate` then point into the first."""

    slots: int
    slot_bytes: int

    @property
    def nbytes(self) -> int:
        return self.slots * self.slot_bytes


class Routing(NamedTuple):
    """How each row of the result finds its expert and its row of `x`."""

    id_bytes: int
    ids: Walk
    x: Walk
    expert_weights: str | None = None
    """The dtype of the weights that go with the ids. Rows whose weight is zero are left unwritten."""
    x_stride: int = 0
    """The values from one row of `x` to the next, unless the rows are contiguous."""
    pool: ExpertPool | None = None


class Stored(NamedTuple):
    layout: Layout
    skew: int
    """The weight's address, modulo `VECTOR_BYTES`."""


class Options(NamedTuple):
    """The options of a call, with None for what was not given."""

    routing: Routing | None = None
    bias: str | None = None
    gate: Stored | None = None
    activation: str | None = None
    add: str | None = None
    out: str | None = None
    """The result's dtype, if it is not that of `x`."""
    allows_int8: bool = False
    has_scales: bool = False
    rank: int = 0
