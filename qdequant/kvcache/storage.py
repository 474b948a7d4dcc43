"""A cache's device memory, and the launches that work on it. Arguments arrive checked."""

import functools
from typing import Any, NamedTuple

import numpy as np

from qdequant.device import Array, Backend, Kernel
from qdequant.dtypes import FLOAT_NAMES, float_name
from qdequant.kvcache import shapes
from qdequant.kvcache.allocator import Copy, Growth, State
from qdequant.kvcache.layout import OCTET, Layout, Variant
from qdequant.kvcache.modules import STORE_THREADS, Modules, attend_source, store_source
from qdequant.kvcache.shapes import COLUMN_TILE, Shape
from qdequant.kvcache.spans import MAX_PARTS, Splitter
from qdequant.kvcache.tables import Step, Tables
from qdequant.ptx import VECTOR_BYTES
from qdequant.sizes import ceil_div

_BULK_ROWS = 128  # from here on, `append` is bound by throughput and not by latency
_TICKETS = 4096  # for each layer: the counters by which blocks find out which of them merges
_SIDES = 2  # keys and values
_NO_SINKS = (0, np.int32(0))


class Scoring(NamedTuple):
    scale: np.float32
    softcap: np.float32
    """0 for none."""
    window: np.int32
    sinks: Array | None


class _Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    max_parts: np.int32
    published_bytes: int
    """Scratch for the results of parts; 0 if nothing is split."""


class Storage:
    def __init__(self, backend: Backend, layout: Layout) -> None:
        self._backend = backend
        self._layout = layout
        self._device = backend.properties()
        self._splitter = Splitter(self._device.multiprocessors, layout.kv_heads)
        self.tables = Tables(layout, self._splitter)
        self._modules = Modules(backend, self.tables.encode([]))
        self._kernels: dict[tuple[Variant, str | Shape], Kernel] = {}
        self._launches: dict[tuple[Variant, int], list[_Launch]] = {}  # for steps like `_launches_step`
        self._launches_step: Step | None = None
        self._workspaces: list[Array] = []

        self.pool = backend.xp.empty((layout.stored_pages, layout.page_bytes), np.uint8)
        self.rings = backend.xp.empty((layout.max_sequences, layout.ring_bytes), np.uint8)
        tickets = backend.xp.zeros((len(layout.layers), _TICKETS), np.uint32)
        backend.download(tickets[0, :1])  # waits for the zeros, since the first step may come on another stream
        self._tickets = list(tickets)
        self._leading_arguments = [
            (self.pool, self.rings, np.uint32(layer), np.uint32(layout.kv_heads)) for layer in range(len(layout.layers))
        ]

    def write_tables(self, growth: Growth) -> None:
        self._modules.write_tables(self.tables.encode(growth))

    def copy_pages(self, copies: list[Copy]) -> None:
        for first, target, pages in copies:
            self.pool[target : target + pages] = self.pool[first : first + pages]

    def copy_ring(self, parent: State, child: State) -> None:
        self.rings[child.slot] = self.rings[parent.slot]

    def append(self, layer: int, k: Array, v: Array) -> None:
        rows = len(k)
        arguments = (np.uint32(rows), *_row_arguments(self._backend, k), *_row_arguments(self._backend, v))
        if rows < _BULK_ROWS:
            self._launch_on_rows(layer, "append_few", rows, arguments, thread_octets=1)
        else:
            self._launch_on_rows(layer, "append_many", rows, arguments, self._layout.layers[layer].bulk_octets)

    def read(self, layer: int, state: State, k: Array, v: Array) -> None:
        pages = self._backend.upload(np.array(state.pages, np.uint16))
        entry = np.uint32(state.length), np.uint32(state.recent_start), np.uint32(state.slot)
        arguments = (*entry, pages, k, v, _type_code(k.dtype))
        self._launch_on_rows(layer, "read_rows", state.length, arguments, self._layout.layers[layer].bulk_octets)

    def attend(self, layer: int, step: Step, q: Array, scoring: Scoring, out: Array) -> None:
        group_size = q.shape[1] // self._layout.kv_heads
        launches = self._attend_launches(self._layout.layers[layer], step, group_size)
        scale, softcap, window, sinks = scoring
        arguments = (
            *self._leading_arguments[layer],
            *(np.uint32(step.rows), np.uint32(group_size), *_row_arguments(self._backend, q), out),
            *(scale, softcap, window, *(_NO_SINKS if sinks is None else (sinks, _type_code(sinks.dtype)))),
            self._tickets[layer],
        )
        for kernel, grid, threads, shared_bytes, max_parts, published_bytes in launches:
            published = self._workspace(published_bytes) if published_bytes else 0
            kernel(grid, (threads,), (*arguments, published, max_parts), shared_mem=shared_bytes)

    def _workspace(self, nbytes: int) -> Array:
        """Calls are ordered, so all share one. Those that it has outgrown stay, since graphs may still use them."""
        if not self._workspaces or self._workspaces[-1].nbytes < nbytes:
            self._workspaces.append(self._backend.scratch(1 << (nbytes - 1).bit_length(), np.uint8))
        return self._workspaces[-1]

    def _launch_on_rows(self, layer: int, name: str, rows: int, arguments: tuple[Any, ...], thread_octets: int) -> None:
        """Runs a kernel of store.cu. A block takes one rotation's worth of values from each of some rows."""
        variant = self._layout.layers[layer]
        if not (kernel := self._kernels.get((variant, name))):
            kernel = self._kernels[variant, name] = self._modules.kernel(store_source(variant), name)
        block_rows = STORE_THREADS * thread_octets * OCTET // variant.rotation
        row_rotations = self._layout.kv_heads * variant.dim // variant.rotation
        grid = (ceil_div(rows, block_rows) * row_rotations, _SIDES)
        kernel(grid, (STORE_THREADS,), self._leading_arguments[layer] + arguments)

    def _attend_launches(self, variant: Variant, step: Step, group_size: int) -> list[_Launch]:
        if step != self._launches_step:
            self._launches, self._launches_step = {}, step
        if (launches := self._launches.get((variant, group_size))) is None:
            launches = [self._prompt_launch(variant, step, group_size)] if step.prompts else []
            if step.short_entries:
                launches.append(self._decode_launch(variant, step, group_size))
            self._launches[variant, group_size] = launches
        return launches

    def _prompt_launch(self, variant: Variant, step: Step, group_size: int) -> _Launch:
        shape = shapes.prompt_shape(self._device, variant)
        blocks = (step.prompt_rows * group_size // shape.columns + step.prompts) * self._layout.kv_heads
        parts = min(max(self._device.multiprocessors * shape.blocks_per_sm // blocks, 1), MAX_PARTS)
        return self._attend_launch(variant, shape, (blocks, 1, parts), blocks * parts if parts > 1 else 0)

    def _decode_launch(self, variant: Variant, step: Step, group_size: int) -> _Launch:
        columns, kv_heads = step.short_rows * group_size, self._layout.kv_heads
        shape = shapes.decode_shape(self._device, variant, 1 if columns <= COLUMN_TILE else 2)
        column_blocks = ceil_div(columns, shape.columns)
        spans = step.short_entries + self._splitter.budget(step.short_entries)
        split_spans = min(spans, self._splitter.largest_budget)  # of any plan, since a graph may replay after any
        grid = (column_blocks, kv_heads, spans)
        launch = self._attend_launch(variant, shape, grid, column_blocks * kv_heads * split_spans)
        if column_blocks == 1 and self._splitter.fills_one_wave(step.short_entries):
            # Left to itself, the GPU puts two of the wave's blocks on some multiprocessors, and all wait for those.
            alone = self._device.shared_bytes_per_multiprocessor // 2
            return launch._replace(shared_bytes=max(launch.shared_bytes, alone))
        return launch

    def _attend_launch(self, variant: Variant, shape: Shape, grid: tuple[int, int, int], publishers: int) -> _Launch:
        """`publishers` is the most blocks that may have only a part of the positions."""
        if not (kernel := self._kernels.get((variant, shape))):
            kernel = self._kernels[variant, shape] = self._modules.kernel(
                attend_source(variant, shape), "attend", self._device.shared_bytes_per_block
            )
        # With more blocks than tickets, the columns alone are work enough to go round.
        published_bytes = publishers * shape.partial_bytes(variant) if publishers <= _TICKETS else 0
        max_parts = np.int32(MAX_PARTS if published_bytes else 1)
        return _Launch(kernel, grid, shape.threads, shape.shared_bytes(variant), max_parts, published_bytes)


@functools.cache
def _type_code(dtype: np.dtype[Any]) -> np.int32:
    """The kernels' `FloatType`."""
    return np.int32(FLOAT_NAMES.index(float_name(dtype)))


def _row_arguments(backend: Backend, rows: Array) -> tuple[Any, ...]:
    """The fields of the kernels' `Rows`. A slice of a fused projection is read in place."""
    row_stride, head_stride, value_stride = rows.strides
    if value_stride != rows.itemsize or (backend.address(rows) | row_stride | head_stride) % VECTOR_BYTES:
        rows = backend.contiguous(rows, VECTOR_BYTES)
        row_stride, head_stride, _ = rows.strides
    return rows, _type_code(rows.dtype), row_stride // rows.itemsize, head_stride // rows.itemsize
