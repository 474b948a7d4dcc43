"""A cache's device memory, and the launches that work on it. Arguments arrive checked."""

from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from qdequant.device import Array, Backend, Kernel
from qdequant.kvcache import shapes
from qdequant.kvcache.allocator import Copy, State
from qdequant.kvcache.arguments import row_arguments, type_code
from qdequant.kvcache.layout import GROUP, Layout, Variant, ceil_div
from qdequant.kvcache.modules import Modules, source
from qdequant.kvcache.shapes import COLUMN_TILE, Shape
from qdequant.kvcache.tables import MAX_PARTS, Step, Tables

_STORE_THREADS = 128
_OCTET = 8
_MAX_BULK_OCTETS = 4
_BULK_ROWS = 128  # from here on, `append` is bound by throughput and not by latency
_TICKETS = 4096  # for each layer: the counters by which blocks find out which of them merges


class Scoring(NamedTuple):
    scale: np.float32
    softcap: np.float32
    """0 for none."""
    window: np.int32
    sinks: Array | None


def _bulk_octets(variant: Variant) -> int:
    return min(variant.rotation // GROUP, _MAX_BULK_OCTETS)


class Storage:
    def __init__(self, backend: Backend, layout: Layout) -> None:
        self._backend = backend
        self._layout = layout
        self._device = backend.properties()
        self._span_budget = shapes.span_budget(self._device, layout.kv_heads)
        self.tables = Tables(layout, self._span_budget)
        self.modules = Modules(backend, self.tables.encode([]))
        self._kernels: dict[tuple[Variant, str | Shape], Kernel] = {}

        self.pool = backend.xp.empty((layout.stored_pages, layout.page_bytes), np.uint8)
        self.rings = backend.xp.empty((layout.max_sequences, layout.ring_bytes), np.uint8)
        tickets = backend.xp.zeros((len(layout.layers), _TICKETS), np.uint32)
        backend.download(tickets[0, :1])  # waits for the zeros, since the first step may come on another stream
        self._tickets = list(tickets)

    def copy_pages(self, copies: list[Copy]) -> None:
        for first, target, pages in copies:
            self.pool[target : target + pages] = self.pool[first : first + pages]

    def copy_ring(self, parent: State, child: State) -> None:
        self.rings[child.slot] = self.rings[parent.slot]

    def append(self, layer: int, k: Array, v: Array) -> None:
        rows, variant = len(k), self._layout.layers[layer]
        name, octets = ("append_few", 1) if rows < _BULK_ROWS else ("append_many", _bulk_octets(variant))
        kernel = self._store_kernel(variant, name)
        arguments = (np.uint32(rows), *row_arguments(self._backend, k), *row_arguments(self._backend, v))
        kernel(self._store_grid(variant, rows, octets), (_STORE_THREADS,), self._with_cache(layer, arguments))

    def read(self, layer: int, state: State, k: Array, v: Array) -> None:
        variant = self._layout.layers[layer]
        kernel = self._store_kernel(variant, "read_rows")
        pages = self._backend.upload(np.array(state.pages, np.uint16))
        entry = np.uint32(state.length), np.uint32(state.recent_start), np.uint32(state.slot)
        grid = self._store_grid(variant, state.length, _bulk_octets(variant))
        kernel(grid, (_STORE_THREADS,), self._with_cache(layer, (*entry, pages, k, v, type_code(k.dtype))))

    def attend(self, layer: int, step: Step, q: Array, scoring: Scoring, out: Array) -> None:
        variant, kv_heads = self._layout.layers[layer], self._layout.kv_heads
        group_size = q.shape[1] // kv_heads
        sinks = (0, np.int32(0)) if scoring.sinks is None else (scoring.sinks, type_code(scoring.sinks.dtype))
        call = (
            np.uint32(step.rows),
            np.uint32(group_size),
            *row_arguments(self._backend, q),
            out,
            *scoring[:3],
            *sinks,
        )

        def launch(shape: Shape, grid: tuple[int, int], column_blocks: int, parts: int, max_parts: int) -> None:
            """`parts` is the most blocks that may have a partial result to publish."""
            merges = max_parts > 1 and parts <= _TICKETS
            published = self._backend.scratch(parts * shape.partial_bytes(variant), np.uint8) if merges else 0
            merging = (self._tickets[layer], published, np.uint32(column_blocks), np.int32(max_parts if merges else 1))
            kernel = self._attend_kernel(variant, shape)
            arguments = self._with_cache(layer, call + merging)
            kernel(grid, (shape.threads,), arguments, shared_mem=shape.shared_bytes(variant))

        if step.prompts:
            shape = shapes.prompt_shape(self._device, variant)
            column_blocks = step.prompt_rows * group_size // shape.columns + step.prompts
            blocks = column_blocks * kv_heads
            parts = min(max(self._device.multiprocessors * shape.blocks_per_sm // blocks, 1), MAX_PARTS)
            launch(shape, (blocks, parts), column_blocks, blocks * parts, parts)
        if step.short_entries:
            columns = step.short_rows * group_size
            shape = shapes.decode_shape(self._device, variant, 1 if columns <= COLUMN_TILE else 2)
            column_blocks = ceil_div(columns, shape.columns)
            blocks = column_blocks * kv_heads
            grid = (blocks, step.short_entries + self._span_budget)
            launch(shape, grid, column_blocks, blocks * self._span_budget, MAX_PARTS)

    def _with_cache(self, layer: int, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return self.pool, self.rings, np.uint32(layer), np.uint32(self._layout.kv_heads), *arguments

    def _store_grid(self, variant: Variant, rows: int, octets: int) -> tuple[int, int]:
        rows_per_block = _STORE_THREADS * octets * _OCTET // variant.rotation
        return ceil_div(rows, rows_per_block) * self._layout.kv_heads * (variant.dim // variant.rotation), 2

    def _store_kernel(self, variant: Variant, name: str) -> Kernel:
        if (variant, name) not in self._kernels:
            text = source("store.cu", variant, {"threads": _STORE_THREADS, "bulk_octets": _bulk_octets(variant)})
            self._kernels[variant, name] = self.modules.kernel(text, name)
        return self._kernels[variant, name]

    def _attend_kernel(self, variant: Variant, shape: Shape) -> Kernel:
        if (variant, shape) not in self._kernels:
            shared_bytes = shape.shared_bytes(variant)
            text = source("attend.cu", variant, {**asdict(shape), "shared_bytes": shared_bytes})
            self._kernels[variant, shape] = self.modules.kernel(text, "attend", shared_bytes)
        return self._kernels[variant, shape]
