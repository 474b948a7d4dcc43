"""Carries out the plans of a cache's calls. Arguments arrive checked."""

import functools
from typing import Any, NamedTuple

import numpy as np

from qdequant.device import Array, Backend, Kernel
from qdequant.dtypes import FLOAT_NAMES, float_name
from qdequant.kvcache.allocator import State
from qdequant.kvcache.layout import CacheLayout, Variant
from qdequant.kvcache.modules import Modules
from qdequant.kvcache.parameters import APPEND, ATTEND, READ
from qdequant.kvcache.plans import AttendPlan, plan_append, plan_attend, plan_read
from qdequant.kvcache.shapes import Shape
from qdequant.kvcache.sources import attend_source, store_source
from qdequant.kvcache.storage import Storage
from qdequant.kvcache.tables import Step
from qdequant.ptx import VECTOR_BYTES
from qdequant.structs import Struct


class Scoring(NamedTuple):
    scale: float
    softcap: float
    """0 for none."""
    window: int
    sinks: Array | None


class Launcher:
    def __init__(self, backend: Backend, layout: CacheLayout, storage: Storage, modules: Modules) -> None:
        self._memory, self._gpu = backend.memory, backend.driver.properties()
        self._layout, self._storage, self._modules = layout, storage, modules
        self._layer_memory = [(storage.pool, storage.rings, i, layout.kv_heads) for i in range(len(layout.layers))]
        self._kernels: dict[tuple[Variant, str | Shape], Kernel] = {}
        self._planned_step: Step | None = None
        self._planned: dict[tuple[Variant, int], list[tuple[AttendPlan, Kernel]]] = {}

    def append(self, layer: int, k: Array, v: Array) -> None:
        variant, rows = self._layout.layers[layer], len(k)
        name, geometry = plan_append(variant, self._layout.kv_heads, rows)
        parameters = {"memory": self._layer_memory[layer], "k": self._rows(k), "v": self._rows(v), "rows": rows}
        self._store_kernel(variant, name, APPEND).launch(geometry, parameters)

    def read(self, layer: int, state: State, k: Array, v: Array) -> None:
        variant = self._layout.layers[layer]
        name, geometry = plan_read(variant, self._layout.kv_heads, state.length)
        parameters = {
            "memory": self._layer_memory[layer],
            "pages": self._memory.upload_to_scratch(np.array(state.pages, np.uint16)),
            "k": k,
            "v": v,
            "type": _type_code(k.dtype),
            "length": state.length,
            "recent_start": state.recent_start,
            "slot": state.slot,
        }
        self._store_kernel(variant, name, READ).launch(geometry, parameters)

    def attend(self, layer: int, step: Step, q: Array, scoring: Scoring, out: Array) -> None:
        group_size = q.shape[1] // self._layout.kv_heads
        launches = self._attend_launches(self._layout.layers[layer], group_size, step)
        parameters = {
            "memory": self._layer_memory[layer],
            "q": self._rows(q),
            "out": out,
            "sinks": scoring.sinks,
            "tickets": self._storage.tickets[layer],
            "sink_type": 0 if scoring.sinks is None else _type_code(scoring.sinks.dtype),
            "rows": step.rows,
            "group_size": group_size,
            "scale": scoring.scale,
            "softcap": scoring.softcap,
            "window": scoring.window,
        }
        for plan, kernel in launches:
            parameters["published"] = self._storage.workspace(plan.published_bytes) if plan.published_bytes else None
            parameters["max_parts"] = plan.max_parts
            kernel.launch(plan.geometry, parameters)

    def _rows(self, array: Array) -> tuple[Array, int, int, int]:
        """The fields of `ROWS`. A slice of a fused projection is read in place."""
        (row_stride, head_stride, value_stride), size = array.strides, array.itemsize
        if value_stride != size or (self._memory.address(array) | row_stride | head_stride) % VECTOR_BYTES:
            array = self._memory.contiguous(array, VECTOR_BYTES)
            row_stride, head_stride, _ = array.strides
        return array, row_stride // size, head_stride // size, _type_code(array.dtype)

    def _attend_launches(self, variant: Variant, group_size: int, step: Step) -> list[tuple[AttendPlan, Kernel]]:
        if step != self._planned_step:
            self._planned, self._planned_step = {}, step
        if (launches := self._planned.get((variant, group_size))) is None:
            plans = plan_attend(self._gpu, variant, self._layout.kv_heads, group_size, step)
            launches = [(plan, self._attend_kernel(variant, plan.shape)) for plan in plans]
            self._planned[variant, group_size] = launches
        return launches

    def _store_kernel(self, variant: Variant, name: str, parameters: Struct) -> Kernel:
        if not (kernel := self._kernels.get((variant, name))):
            kernel = self._kernels[variant, name] = self._modules.entry(store_source(variant), name, parameters)
        return kernel

    def _attend_kernel(self, variant: Variant, shape: Shape) -> Kernel:
        if not (kernel := self._kernels.get((variant, shape))):
            source, shared_bytes = attend_source(variant, shape), self._gpu.shared_bytes_per_block
            kernel = self._kernels[variant, shape] = self._modules.entry(source, "attend", ATTEND, shared_bytes)
        return kernel


@functools.cache
def _type_code(dtype: np.dtype[Any]) -> int:
    """The value of `FLOAT_TYPE`."""
    return FLOAT_NAMES.index(float_name(dtype))
