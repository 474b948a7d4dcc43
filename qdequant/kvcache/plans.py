"""Which kernels a cache's calls take, and how they are launched: from the row counts and the GPU alone."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from qdequant.device import HOPPER, MAX_GRID_HEIGHT, Geometry, Properties
from qdequant.device.driver import Dimensions
from qdequant.kvcache import shapes
from qdequant.kvcache.layout import FEW_ROWS
from qdequant.kvcache.settings import LayerSpec
from qdequant.kvcache.shapes import COLUMN_TILE, AttendShape
from qdequant.kvcache.spans import MAX_PARTS, Splitter
from qdequant.kvcache.tables import StepCounts
from qdequant.kvcache.variant import OCTET, Side, Variant
from qdequant.sizes import ceil_div

STORE_THREADS = 128
TICKETS = 4096
"""The counters that each layer has, by which the blocks of a split sequence find out which of them merges."""

_BULK_ROWS = 128  # from here on, `append` is bound by throughput and not by latency
_MAX_SPARSE_PARTS = 16


class StorePlan(NamedTuple):
    kernel: str
    geometry: Geometry


class AttendPlan(NamedTuple):
    shape: AttendShape
    geometry: Geometry
    max_parts: int
    published_bytes: int
    """Working memory for the results of parts; 0 if nothing is split."""
    first_span: int = 0
    kernel: str = "attend"


class Queries(NamedTuple):
    """All that `attend`'s plan takes from its arguments."""

    group_size: int
    fresh: bool


def is_chained(gpu: Properties) -> bool:
    """Whether all kernels but that of `read` are dependent launches."""
    return gpu.compute_capability >= HOPPER


def plan_append(gpu: Properties, layer: LayerSpec, step: StepCounts, group_size: int = 0) -> list[StorePlan]:
    """With a `group_size`, the launches are rope.cu's, which also take so many query heads for each K/V head."""
    # In decoding, entries are so many that a launch for their sink tokens would take about as many blocks again.
    if step.rows < _BULK_ROWS or step.rows == step.short_entries or step.drafts:
        return [_store_plan("append_few", gpu, layer, step.rows, group_size, is_bulk=False)]
    block_rows = max(_block_rows(side, is_bulk=False) for side in layer.variant.stored)  # for each entry
    entries = step.short_entries + step.prefills
    sink_tokens = _store_plan("append_sink_tokens", gpu, layer, entries * block_rows, is_bulk=False)
    many = _store_plan("append_many", gpu, layer, step.rows, group_size)
    return [sink_tokens, many] if layer.variant.has_sink_tokens else [many]


def plan_queries(gpu: Properties, layer: LayerSpec, step: StepCounts, group_size: int) -> list[StorePlan]:
    """The launch of rope.cu that turns only the queries."""
    is_bulk, planes = step.rows >= _BULK_ROWS, [layer.variant.keys] * group_size
    geometry = _over_rows(planes, layer.kv_heads, step.rows, is_bulk)._replace(dependent=is_chained(gpu))
    return [StorePlan("append_many" if is_bulk else "append_few", geometry)]


def plan_fresh(gpu: Properties, layer: LayerSpec, step: StepCounts) -> list[StorePlan]:
    return [_store_plan("stage_fresh", gpu, layer, step.rows)]


def plan_read(layer: LayerSpec, rows: int) -> StorePlan:
    return StorePlan("read_rows", _over_rows((layer.variant.keys, layer.variant.values), layer.kv_heads, rows))


def plan_attend(gpu: Properties, layer: LayerSpec, queries: Queries, step: StepCounts) -> list[AttendPlan]:
    """A launch for the prefills and one for the other entries, where there are any."""
    prefills = [_prefills(gpu, layer, queries, step)] if step.prefills else []
    return [*prefills, *_decoding(gpu, layer, queries, step)] if step.short_entries else prefills


def plan_sparse(gpu: Properties, layer: LayerSpec, shape: AttendShape, group_size: int, rows: int) -> AttendPlan:
    """Each row has blocks of its own. A few rows' positions are split, to fill the GPU."""
    blocks = ceil_div(group_size, shape.columns)
    room = gpu.multiprocessors * shape.blocks_per_sm // (blocks * layer.kv_heads * rows)
    parts = min(max(room, 1), _MAX_SPARSE_PARTS)
    grid = blocks * parts, layer.kv_heads, rows
    return _attend_plan(gpu, layer.variant, shape, grid, math.prod(grid) if parts > 1 else 0)._replace(max_parts=parts)


def column_blocks(gpu: Properties, layer: LayerSpec, queries: Queries, step: StepCounts) -> int:
    """The blocks that share out the columns of a short entry's K/V head. They run together, and so meet in the L2."""
    return ceil_div(step.short_rows * queries.group_size, _decode_shape(gpu, layer, queries, step).columns)


def _store_plan(
    kernel: str, gpu: Properties, layer: LayerSpec, rows: int, group_size: int = 0, is_bulk: bool = True
) -> StorePlan:
    planes = [*layer.variant.stored, *[layer.variant.keys] * group_size]
    return StorePlan(kernel, _over_rows(planes, layer.kv_heads, rows, is_bulk)._replace(dependent=is_chained(gpu)))


def _over_rows(sides: Iterable[Side], kv_heads: int, rows: int, is_bulk: bool = True) -> Geometry:
    """A launch with a plane for each side, in which a block takes one rotation's worth of each of some rows."""
    by_side = [ceil_div(rows, _block_rows(side, is_bulk)) * kv_heads * side.dim // side.rotation for side in sides]
    return Geometry((max(by_side), len(by_side), 1), (STORE_THREADS, 1, 1))


def _block_rows(side: Side, is_bulk: bool) -> int:
    return STORE_THREADS * (side.bulk_octets if is_bulk else 1) * OCTET // side.rotation


def _prefills(gpu: Properties, layer: LayerSpec, queries: Queries, step: StepCounts) -> AttendPlan:
    shape = shapes.prefill_shape(gpu, layer.variant, queries.fresh, step.has_short_context)
    blocks = (step.prefill_rows * queries.group_size // shape.columns + step.prefills) * layer.kv_heads
    expected = ceil_div(step.prefill_rows * queries.group_size, shape.columns) * layer.kv_heads  # for one prefill
    room = gpu.multiprocessors * shape.blocks_per_sm // (expected if step.is_padded else blocks)
    parts = 1 if step.has_short_context else min(max(room, 1), MAX_PARTS)
    return _attend_plan(gpu, layer.variant, shape, (blocks, 1, parts), blocks * parts if parts > 1 else 0)


def _decode_shape(gpu: Properties, layer: LayerSpec, queries: Queries, step: StepCounts) -> AttendShape:
    ring_by_row = step.drafts > 0 and layer.variant.ring_tile_bytes > 0
    rows = FEW_ROWS if ring_by_row else step.short_rows  # so that one kernel serves any number of drafts
    column_tiles = 1 if rows * queries.group_size <= COLUMN_TILE else 2
    return shapes.decode_shape(gpu, layer.variant, column_tiles, queries.fresh and not step.is_padded, ring_by_row)


def _decoding(gpu: Properties, layer: LayerSpec, queries: Queries, step: StepCounts) -> Iterator[AttendPlan]:
    shape, blocks = _decode_shape(gpu, layer, queries, step), column_blocks(gpu, layer, queries, step)
    splitter = Splitter(gpu.multiprocessors, layer.kv_heads * step.blocks_per_head)
    spans = step.short_entries + splitter.budget(step.short_entries)
    split_spans = min(spans, splitter.largest_budget)  # of any plan, since a graph may replay after any
    # Left to itself, the GPU puts two of a single wave's blocks on some multiprocessors, and all wait for those.
    is_one_wave = blocks == step.blocks_per_head and splitter.fills_one_wave(step.short_entries)
    alone = gpu.shared_bytes_per_multiprocessor // 2 if is_one_wave else 0
    for first in range(0, spans, MAX_GRID_HEIGHT):  # the spans that are split come first, and so in one launch
        grid = blocks, layer.kv_heads, min(spans - first, MAX_GRID_HEIGHT)
        plan = _attend_plan(gpu, layer.variant, shape, grid, blocks * layer.kv_heads * split_spans, alone)
        yield plan._replace(first_span=first)
        if shape.merges_apart and plan.published_bytes and not first:
            geometry = plan.geometry._replace(grid=(*grid[:2], min(grid[2], split_spans)))
            yield plan._replace(kernel="merge_parts", geometry=geometry)


def _attend_plan(
    gpu: Properties, variant: Variant, shape: AttendShape, grid: Dimensions, publishers: int, least_shared: int = 0
) -> AttendPlan:
    """One launch of `attend`. `publishers` is the most blocks that may have only a part of the positions."""
    # With more blocks than tickets, the columns alone are work enough to go round.
    published_bytes = publishers * shape.partial_bytes(variant) if publishers <= TICKETS else 0
    shared_bytes = max(shape.shared_bytes(variant), least_shared)
    geometry = Geometry(grid, (shape.threads, 1, 1), shared_bytes, dependent=is_chained(gpu))
    return AttendPlan(shape, geometry, MAX_PARTS if published_bytes else 1, published_bytes)
