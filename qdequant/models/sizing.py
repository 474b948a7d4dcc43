"""Shares the GPU's free memory among the cache's pages, the slots of running sequences, and snapshots."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from qdequant.device import Backend
from qdequant.models.engine.shapes import MAX_HEAD_ROWS, MAX_STEP_ROWS
from qdequant.models.engine.state import PAGE_SIZE, StateStore, pages_for
from qdequant.models.layers.context import StateShapes
from qdequant.ops.linear.int8.plan import SLAB_BYTES

MAX_CAPACITY = 2**22

FEW_SLOTS, MANY_SLOTS = 16, 32
"""The default is the second wherever the difference is a small part of the model's memory, and of what is spare."""
_AUTO_SLOTS = (128, 64, 32, 16, 8, 4, 2, 1)
_TOKENS_PER_AUTO_SLOT = 1024
"""With less of the capacity for each, the sequences would mostly preempt each other."""
_MIN_SNAPSHOTS, _MAX_SNAPSHOTS = 2, 1024
_SNAPSHOTS_PER_SLOT, _SPARE_SNAPSHOTS = 4, 17
"""A chat on recurrent layers keeps up to five snapshots, and a few chats may take turns at one slot."""
DESKTOP_BYTES = 2**30
KERNEL_BYTES = 2**28
"""Room for the loaded kernels and the graphs."""
_ACTIVATIONS_PER_ROW = 16
"""What a step holds at once for each row, in hidden states of float32. Most of it is the MLP's."""
_BYTES_PER_LOGIT = 9
"""Two slices of logits may be alive at once, and the sampler notes the best of every few."""


class Limits(NamedTuple):
    """What the caller asked for. "auto" is as much as the free memory allows."""

    capacity: int | Literal["auto"]
    max_sequences: int | Literal["auto"] | None
    has_prefix_cache: bool


class Costs(NamedTuple):
    """In bytes."""

    weights: int
    page: int
    slot: int


class Sizes(NamedTuple):
    capacity: int
    num_slots: int
    num_snapshots: int

    def nbytes(self, costs: Costs) -> int:
        pages, states = pages_for(self.capacity) + self.num_slots, self.num_slots + self.num_snapshots
        return pages * costs.page + states * costs.slot


def costs_of(backend: Backend, states: StateShapes, weight_bytes: int, bits: Mapping[str, Any]) -> Costs:
    smallest = StateStore(backend, states, 1, 1, 0, **bits)
    return Costs(weight_bytes, smallest.kv_cache.page_bytes, max(smallest.slot_bytes, 1))


def step_bytes(
    hidden_size: int, vocab_size: int, states: StateShapes, allows_int8: bool = False, rows: int = MAX_STEP_ROWS
) -> int:
    """An estimate of what the longest step needs beside the weights and the cache."""
    windowed_values = sum(2 * layer.num_kv_heads * layer.head_dim for layer in states.attention if layer.window)
    row_bytes = _ACTIVATIONS_PER_ROW * hidden_size * 4 + windowed_values * 2  # a prefill outgrows its windows' pages
    return (
        rows * (row_bytes + states.extra_row_bytes)
        + MAX_HEAD_ROWS * vocab_size * _BYTES_PER_LOGIT
        + allows_int8 * SLAB_BYTES
    )


def choose_sizes(limits: Limits, costs: Costs, free_bytes: int, step: int, context_length: int) -> Sizes:
    if "auto" in limits:
        return fill_memory(limits, costs, free_bytes, step, context_length)
    return for_capacity(limits, costs, free_bytes)


def fill_memory(limits: Limits, costs: Costs, free_bytes: int, step: int, context_length: int) -> Sizes:
    """Leaves room for the steps and for a desktop. On a GPU that is too full for both, the cache still gets a third.

    Slots and snapshots take at most a fifth each, and the pages get the rest, up to a whole context for each slot.
    """
    spare_bytes, working = max(free_bytes - costs.weights, 0), step + KERNEL_BYTES
    budget = max(spare_bytes - working - max(DESKTOP_BYTES, free_bytes // 20), spare_bytes // 3)
    given_pool_bytes = 0 if limits.capacity == "auto" else pages_for(limits.capacity) * costs.page
    # A given capacity may pass the budget. Then a little more of the desktop's room keeps it from a single slot.
    beside_pool = max(budget - given_pool_bytes, (spare_bytes - working - given_pool_bytes) // 4)
    share = min(budget // 5, beside_pool // 2)

    def with_slots(num_slots: int) -> Sizes:
        wanted_pages = pages_for(min(num_slots * context_length, MAX_CAPACITY))
        num_snapshots = _count_snapshots(limits, costs, num_slots, min(wanted_pages * costs.page, budget), share)
        pool_bytes = budget - num_slots * (costs.slot + costs.page) - num_snapshots * costs.slot
        pages = max(min(pool_bytes // costs.page, wanted_pages), 1) if costs.page else wanted_pages
        return Sizes(pages * PAGE_SIZE if limits.capacity == "auto" else limits.capacity, num_slots, num_snapshots)

    def is_balanced(sizes: Sizes) -> bool:
        most_useful = max(sizes.capacity // min(context_length, _TOKENS_PER_AUTO_SLOT), FEW_SLOTS)
        return sizes.num_slots <= min(most_useful, share // (costs.slot + costs.page))

    if isinstance(limits.max_sequences, int):
        return with_slots(limits.max_sequences)
    return next(filter(is_balanced, map(with_slots, _AUTO_SLOTS)), with_slots(1))


def for_capacity(limits: Limits, costs: Costs, free_bytes: int) -> Sizes:
    """For limits without an "auto". Snapshots take at most a quarter of the spare memory."""
    capacity, num_slots, _ = limits
    assert capacity != "auto"
    assert num_slots != "auto"
    pool_bytes = pages_for(capacity) * costs.page
    spare_bytes = free_bytes - costs.weights - pool_bytes
    if num_slots is None:
        small_bytes = min(costs.weights + pool_bytes, spare_bytes) // 8
        num_slots = MANY_SLOTS if (MANY_SLOTS - FEW_SLOTS) * (costs.slot + costs.page) <= small_bytes else FEW_SLOTS
    most_bytes = (spare_bytes - num_slots * costs.slot) // 4
    return Sizes(capacity, num_slots, _count_snapshots(limits, costs, num_slots, pool_bytes, most_bytes))


def _count_snapshots(limits: Limits, costs: Costs, num_slots: int, pool_bytes: int, most_bytes: int) -> int:
    """Snapshots get an eighth of the pages' bytes, or four a slot, as far as `most_bytes` allows."""
    if not limits.has_prefix_cache:
        return 0
    wanted = max(pool_bytes // 8 // costs.slot, _SNAPSHOTS_PER_SLOT * num_slots + _SPARE_SNAPSHOTS)
    return max(min(wanted, most_bytes // costs.slot, _MAX_SNAPSHOTS), _MIN_SNAPSHOTS)
