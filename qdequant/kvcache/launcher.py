"""Carries out the plans of a cache's calls. Arguments arrive checked."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qdequant.device import Array, Backend, Geometry, Kernel, Properties
from qdequant.dtypes import FLOAT16, FLOAT_NAMES, float_name
from qdequant.kvcache.layout import LONGEST_FETCH, CacheLayout
from qdequant.kvcache.modules import Modules
from qdequant.kvcache.parameters import ATTEND, READ, ROPE_STORE, STORE
from qdequant.kvcache.plans import (
    AttendPlan,
    Queries,
    StorePlan,
    is_chained,
    plan_append,
    plan_attend,
    plan_fresh,
    plan_queries,
    plan_read,
)
from qdequant.kvcache.rope import Projections, RopeLayout, RopeWeights
from qdequant.kvcache.sequences import SequenceState
from qdequant.kvcache.settings import MAX_LENGTH, LayerSpec
from qdequant.kvcache.shapes import STATIC_SHARED_BYTES
from qdequant.kvcache.sources import attend_source, rope_source, store_source
from qdequant.kvcache.storage import Storage
from qdequant.kvcache.tables import StepCounts
from qdequant.kvcache.variant import TILE, Variant
from qdequant.ptx import VECTOR_BYTES
from qdequant.sizes import round_up
from qdequant.structs import Struct

FreshRows = tuple[Array, int]
"""The fields of `FRESH_ROWS`."""
NO_FRESH_ROWS: FreshRows = None, 0

_StorePlanner = Callable[[Properties, LayerSpec, StepCounts], list[StorePlan]]


class Scoring(NamedTuple):
    scale: float
    softcap: float
    """The cap on scores, or 0 for none."""
    window: int
    causal: bool
    sinks: Array | None


class CacheLauncher:
    def __init__(self, backend: Backend, layout: CacheLayout, storage: Storage, modules: Modules) -> None:
        self._memory, self._gpu = backend.memory, backend.driver.properties()
        self._layout, self._storage, self._modules = layout, storage, modules
        self.layer_memory = [self._memory_of(layer) for layer in range(len(layout.layers))]
        self._kernels: dict[tuple[object, ...], Kernel] = {}
        self._kinds = [layout.layers.index(layer) for layer in layout.layers]  # an integer is quick to hash
        self._planned_step: StepCounts | None = None
        self._stores: dict[tuple[object, ...], list[tuple[Kernel, Geometry]]] = {}
        self._attends: dict[tuple[int, int, bool], list[tuple[AttendPlan, Kernel]]] = {}

    def append(self, layer: int, step: StepCounts, k: Array, v: Array) -> None:
        self._store(plan_append, layer, step, k, v, NO_FRESH_ROWS)

    def append_with_rope(
        self,
        layer: int,
        step: StepCounts,
        projections: Projections,
        layout: RopeLayout,
        weights: RopeWeights,
        fresh: FreshRows,
    ) -> Array:
        """Turns `q` and `k`, appends `k` and `v`, fills `fresh`, and gives the queries in float16."""
        spec, (q, k, v, q_tail) = self._layout.layers[layer], projections
        group_size, planner = q.shape[1] // spec.kv_heads, plan_queries if k is None else plan_append
        queries = self._memory.scratch((*q.shape[:2], spec.variant.keys.width), FLOAT16)
        self._follow(step)
        if (launches := self._stores.get(key := (self._kinds[layer], layout, group_size, planner))) is None:
            launches = self._stores[key] = [
                (self._store_kernel(spec.variant, name, ROPE_STORE, layout), geometry)
                for name, geometry in planner(self._gpu, spec, step, group_size)
            ]
        parameters = {
            "memory": self.layer_memory[layer],
            "q": self._rows(q),
            "q_tail": self._rows(q_tail),
            "k": self._rows(k),
            "v": self._rows(v),
            "q_norm": weights.q_norm,
            "k_norm": weights.k_norm,
            "rope": weights.fields,
            "queries": queries,
            "fresh": fresh,
            "rows": step.rows,
            "stored_sides": 0 if k is None else len(spec.variant.stored),
        }
        for kernel, geometry in launches:
            kernel.launch(geometry, parameters)
        return queries

    def new_fresh(self, layer: int, step: StepCounts) -> FreshRows:
        """Scratch for the step's own rows as float16 tiles. A layer that stores them exactly needs none."""
        spec, tiles = self._layout.layers[layer], round_up(step.rows, LONGEST_FETCH) // TILE
        if spec.variant.is_exact:
            return NO_FRESH_ROWS
        return self._memory.scratch((spec.kv_heads, tiles, spec.variant.fresh_tile_bytes), np.uint8), tiles

    def stage_fresh(self, layer: int, step: StepCounts, k: Array, v: Array) -> FreshRows:
        if (fresh := self.new_fresh(layer, step)) is not NO_FRESH_ROWS and step.rows:
            self._store(plan_fresh, layer, step, k, v, fresh)
        return fresh

    def read(self, layer: int, state: SequenceState, k: Array, v: Array) -> None:
        """Fills `k` and `v` with the sequence's last positions."""
        spec, group = self._layout.layers[layer], self._layout.locations[layer].group
        name, geometry = plan_read(spec, len(k))
        parameters = {
            "memory": self.layer_memory[layer],
            "overflow": self._storage.overflow[group],
            "pages": self._memory.upload_to_scratch(np.array(state.pages[group].ids, np.uint32)),
            "k": k,
            "v": v,
            "type": _type_code(k.dtype),
            "begin": state.length - len(k),
            "length": state.length,
            "recent_start": state.recent_start,
            "slot": state.slot,
            "uncentered_bit": state.marks_uncentered,
        }
        self._store_kernel(spec.variant, name, READ).launch(geometry, parameters)

    def attend(self, layer: int, step: StepCounts, q: Array, fresh: FreshRows, scoring: Scoring, out: Array) -> None:
        group_size = q.shape[1] // self._layout.layers[layer].kv_heads
        launches = self._attend_launches(layer, step, group_size, fresh is not NO_FRESH_ROWS)
        self.launch_attend(launches, layer, q, fresh, scoring, out)

    def launch_attend(
        self,
        launches: list[tuple[AttendPlan, Kernel]],
        layer: int,
        q: Array,
        fresh: FreshRows,
        scoring: Scoring,
        out: Array,
        picks: Array = None,
    ) -> None:
        parameters = {
            "memory": self.layer_memory[layer],
            "q": self._rows(q),
            "fresh": fresh,
            "out": out,
            "sinks": scoring.sinks,
            "tickets": self._storage.tickets[layer],
            "sink_logit_type": 0 if scoring.sinks is None else _type_code(scoring.sinks.dtype),
            "picks": picks,
            "rows": len(q),
            "group_size": q.shape[1] // self._layout.layers[layer].kv_heads,
            "scale": scoring.scale,
            "softcap": scoring.softcap,
            "window": scoring.window,
            "lookahead": 0 if scoring.causal else MAX_LENGTH,
            "ring_rows": self._layout.ring_rows,
        }
        for plan, kernel in launches:
            parameters["published"] = self._storage.workspace(plan.published_bytes) if plan.published_bytes else None
            parameters["max_parts"], parameters["first_span"] = plan.max_parts, plan.first_span
            kernel.launch(plan.geometry, parameters)

    def _memory_of(self, layer: int) -> tuple[Any, ...]:
        """The fields of `LAYER_MEMORY`."""
        layout, (index, in_page, in_slot) = self._layout, self._layout.locations[layer]
        group = layout.groups[index]
        arrays, sizes = (self._storage.pools[index], self._storage.slots), (group.page_bytes, layout.slot_bytes)
        pages = group.pool_pages, group.page_size.bit_length() - 1, group.page_size // TILE
        return *arrays, *sizes, in_page, in_slot, *pages, layout.ring_tiles, group.kv_heads, index

    def _rows(self, array: Array) -> tuple[Array, int, int, int]:
        """The fields of `ROWS`. A slice of a fused projection is read in place."""
        if array is None:
            return None, 0, 0, 0
        (row_stride, head_stride, value_stride), size = array.strides, array.itemsize
        if value_stride != size or (self._memory.address(array) | row_stride | head_stride) % VECTOR_BYTES:
            array = self._memory.contiguous(array, VECTOR_BYTES)
            row_stride, head_stride, _ = array.strides
        return array, row_stride // size, head_stride // size, _type_code(array.dtype)

    def _store(
        self, planner: _StorePlanner, layer: int, step: StepCounts, k: Array, v: Array, fresh: FreshRows
    ) -> None:
        self._follow(step)
        if (launches := self._stores.get(key := (self._kinds[layer], planner))) is None:
            spec = self._layout.layers[layer]
            plans = planner(self._gpu, spec, step)
            launches = [(self._store_kernel(spec.variant, name, STORE), geometry) for name, geometry in plans]
            self._stores[key] = launches
        memory, keys = self.layer_memory[layer], self._rows(k)
        values = keys if v is k else self._rows(v)  # a latent layer's rows must not be copied twice
        parameters = {"memory": memory, "k": keys, "v": values, "fresh": fresh, "rows": step.rows}
        for kernel, geometry in launches:
            kernel.launch(geometry, parameters)

    def _attend_launches(
        self, layer: int, step: StepCounts, group_size: int, fresh: bool
    ) -> list[tuple[AttendPlan, Kernel]]:
        self._follow(step)
        if (launches := self._attends.get(key := (self._kinds[layer], group_size, fresh))) is None:
            spec = self._layout.layers[layer]
            plans = plan_attend(self._gpu, spec, Queries(group_size, fresh), step)
            launches = self._attends[key] = [(plan, self.attend_kernel(spec.variant, plan)) for plan in plans]
        return launches

    def _follow(self, step: StepCounts) -> None:
        if step != self._planned_step:
            self._stores, self._attends, self._planned_step = {}, {}, step

    def _store_kernel(self, variant: Variant, name: str, parameters: Struct, rope: RopeLayout | None = None) -> Kernel:
        if not (kernel := self._kernels.get(key := (variant, name, rope))):
            is_dependent = is_chained(self._gpu)
            source = rope_source(variant, rope, is_dependent) if rope else store_source(variant, is_dependent)
            kernel = self._kernels[key] = self._modules.entry(source, name, parameters)
        return kernel

    def attend_kernel(self, variant: Variant, plan: AttendPlan) -> Kernel:
        if not (kernel := self._kernels.get(key := (variant, plan.kernel, plan.shape))):
            source = attend_source(variant, plan.shape, plan.geometry.dependent)
            room = self._gpu.shared_bytes_per_block - STATIC_SHARED_BYTES
            kernel = self._kernels[key] = self._modules.entry(source, plan.kernel, ATTEND, room)
        return kernel


@functools.cache
def _type_code(dtype: np.dtype[Any]) -> int:
    """The value of `FLOAT_TYPE`."""
    return FLOAT_NAMES.index(float_name(dtype))
