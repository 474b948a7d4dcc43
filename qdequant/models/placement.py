"""What goes to the GPU, and what stays on the host. The K/V cache is sized first, and experts get the rest."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from qdequant.models.checkpoint.names import EMBEDDING
from qdequant.models.engine.shapes import MAX_STEP_ROWS
from qdequant.models.engine.state import PAGE_SIZE
from qdequant.models.layers.experts.plan import ExpertPlan, LayerSize, least_bytes, plan_cache
from qdequant.models.sizing import (
    DESKTOP_BYTES,
    KERNEL_BYTES,
    MANY_SLOTS,
    Costs,
    Limits,
    Sizes,
    choose_sizes,
    for_capacity,
)

_ROOMY_SHARE = 0.5
"""Weights that take more of the free memory leave their large tables on the host, where a look-up costs hardly more."""
_LEAST_AUTO_CAPACITY = 8192
_LONG_STEP_ROWS = (4 * MAX_STEP_ROWS, 2 * MAX_STEP_ROWS)
"""Each step of a prompt takes the missing experts across the bus, so its steps are as long as memory allows."""
_CACHE_SHARE, _SLOT_SHARE, _LONG_STEP_SHARE = 1 / 4, 1 / 8, 1 / 4
"""The most that an "auto" capacity, the sequences' states and a longer step take of what the experts could have."""


class Demand(NamedTuple):
    """In bytes. `costs.weights` includes the tables and the experts."""

    costs: Costs
    tables: Mapping[str, int]
    experts: Sequence[LayerSize]
    step_bytes: Callable[[int], int]
    """For so many rows."""
    default_capacity: int
    context_length: int

    @property
    def expert_bytes(self) -> int:
        return sum(layer.nbytes for layer in self.experts)


class Placement(NamedTuple):
    sizes: Sizes
    host_tables: frozenset[str]
    experts: ExpertPlan | None = None
    step_rows: int = MAX_STEP_ROWS


def place(demand: Demand, limits: Limits, expert_cache: int | None, free_bytes: int) -> Placement:
    costs, total_experts = demand.costs, demand.expert_bytes
    if expert_cache is not None and demand.experts and expert_cache < (least := least_bytes(demand.experts)):
        raise ValueError(
            f"expert_cache must be at least {least:,} bytes, for one token's experts, found {expert_cache:,}"
        )
    on_gpu = total_experts if expert_cache is None else min(expert_cache, total_experts)
    weights = costs.weights - total_experts + on_gpu
    working = demand.step_bytes(MAX_STEP_ROWS) + KERNEL_BYTES
    least_capacity = min(demand.default_capacity, _LEAST_AUTO_CAPACITY)
    least_sizes = for_capacity(_without_auto(limits, least_capacity, num_slots=1), costs, free_bytes=0)
    needed = working + least_sizes.nbytes(costs)

    tables = set(demand.tables) - {EMBEDDING} if weights > free_bytes * _ROOMY_SHARE else set()
    if weights - sum(demand.tables[name] for name in tables) + needed > free_bytes:
        tables = set(demand.tables)
    weights -= sum(demand.tables[name] for name in tables)

    if demand.experts and expert_cache is None and weights + needed > free_bytes:
        return _give_experts_the_rest(demand, limits, frozenset(tables), weights - total_experts, free_bytes)
    costs, plan = costs._replace(weights=weights), plan_cache(demand.experts, on_gpu)
    if not plan:
        step = demand.step_bytes(MAX_STEP_ROWS)
        return Placement(choose_sizes(limits, costs, free_bytes, step, demand.context_length), frozenset(tables))
    if (spare := free_bytes - weights - needed) < 0:
        raise MemoryError(
            f"expert_cache can be at most {max(on_gpu + spare, 0):,} bytes, found {expert_cache:,}: of the GPU's "
            f"{free_bytes:,} free bytes, {weights - on_gpu:,} are for the other weights, {needed - working:,} for the "
            f"cache, and {working:,} to work in"
        )
    step = demand.step_bytes(rows := _step_rows(demand, limits, spare // 2))
    sizes = choose_sizes(limits, costs, free_bytes, step, demand.context_length)
    fits = weights + sizes.nbytes(costs) + step + KERNEL_BYTES <= free_bytes
    return Placement(sizes if fits else least_sizes, frozenset(tables), plan, rows)


def _give_experts_the_rest(
    demand: Demand, limits: Limits, tables: frozenset[str], shared_bytes: int, free_bytes: int
) -> Placement:
    costs, step = demand.costs._replace(weights=0), demand.step_bytes(MAX_STEP_ROWS)
    room = free_bytes - shared_bytes - step - KERNEL_BYTES
    affordable = int(room * _CACHE_SHARE) // max(costs.page, 1) * PAGE_SIZE
    capacity = min(max(affordable, _LEAST_AUTO_CAPACITY), demand.default_capacity)
    num_slots = min(max(int(room * _SLOT_SHARE) // (costs.slot + costs.page), 1), MANY_SLOTS)
    limits = _without_auto(limits._replace(max_sequences=limits.max_sequences or "auto"), capacity, num_slots)
    least_cache = for_capacity(limits, costs, free_bytes=0).nbytes(costs)
    sizes = for_capacity(limits, costs, least_cache + int((room - least_cache) * _CACHE_SHARE))
    spare, least = room - sizes.nbytes(costs), least_bytes(demand.experts)
    if spare < least:
        raise MemoryError(
            f"even with the experts on the host, {free_bytes - spare + least:,} bytes of GPU memory are needed, and "
            f"{free_bytes:,} are free: {shared_bytes:,} for the other weights, {sizes.nbytes(costs):,} for a cache of "
            f"{sizes.capacity:,} positions, {step + KERNEL_BYTES:,} to work in, and {least:,} for one token's experts"
        )
    rows = _step_rows(demand, limits, int((spare - least) * _LONG_STEP_SHARE))
    spare -= demand.step_bytes(rows) - step
    budget = spare - min(DESKTOP_BYTES, (spare - least) // 4)
    return Placement(sizes, tables, plan_cache(demand.experts, budget), rows)


def _without_auto(limits: Limits, capacity: int, num_slots: int) -> Limits:
    return limits._replace(
        capacity=capacity if limits.capacity == "auto" else limits.capacity,
        max_sequences=num_slots if limits.max_sequences == "auto" else limits.max_sequences,
    )


def _step_rows(demand: Demand, limits: Limits, spare_bytes: int) -> int:
    """The longest step that needs no more than so many bytes beyond the usual one's, and that a prompt could fill."""
    longest = demand.context_length if limits.capacity == "auto" else min(limits.capacity, demand.context_length)
    most_bytes = demand.step_bytes(MAX_STEP_ROWS) + spare_bytes
    fitting = (rows for rows in _LONG_STEP_ROWS if rows < 2 * longest and demand.step_bytes(rows) <= most_bytes)
    return next(fitting, MAX_STEP_ROWS)
