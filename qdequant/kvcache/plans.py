"""Which kernels a cache's calls take, and how they are launched: from the row counts and the GPU alone."""

import functools
from typing import NamedTuple

from qdequant.device import Geometry, Properties
from qdequant.device.driver import Dimensions
from qdequant.kvcache import shapes
from qdequant.kvcache.layout import OCTET, Variant
from qdequant.kvcache.shapes import COLUMN_TILE, STORE_THREADS, Shape
from qdequant.kvcache.spans import MAX_PARTS, Splitter
from qdequant.kvcache.tables import Step
from qdequant.sizes import ceil_div

TICKETS = 4096
"""For each layer: the counters by which blocks find out which of them merges."""

_BULK_ROWS = 128  # from here on, `append` is bound by throughput and not by latency
_SIDES = 2  # keys and values


class StorePlan(NamedTuple):
    kernel: str
    geometry: Geometry


class AttendPlan(NamedTuple):
    shape: Shape
    geometry: Geometry
    max_parts: int
    published_bytes: int
    """Working memory for the results of parts; 0 if nothing is split."""


@functools.lru_cache(maxsize=1024)
def plan_append(variant: Variant, kv_heads: int, rows: int) -> StorePlan:
    if rows < _BULK_ROWS:
        return StorePlan("append_few", _over_rows(variant, kv_heads, rows, thread_octets=1))
    return StorePlan("append_many", _over_rows(variant, kv_heads, rows, variant.bulk_octets))


def plan_read(variant: Variant, kv_heads: int, rows: int) -> StorePlan:
    return StorePlan("read_rows", _over_rows(variant, kv_heads, rows, variant.bulk_octets))


def plan_attend(gpu: Properties, variant: Variant, kv_heads: int, group_size: int, step: Step) -> list[AttendPlan]:
    """A launch for the prompts and one for the other entries, where there are any."""
    kinds = (_prompts, step.prompts), (_decoding, step.short_entries)
    return [plan(gpu, variant, kv_heads, group_size, step) for plan, entries in kinds if entries]


def _over_rows(variant: Variant, kv_heads: int, rows: int, thread_octets: int) -> Geometry:
    """A block takes one rotation's worth of values from each of some rows."""
    block_rows = STORE_THREADS * thread_octets * OCTET // variant.rotation
    row_rotations = kv_heads * variant.dim // variant.rotation
    return Geometry((ceil_div(rows, block_rows) * row_rotations, _SIDES, 1), (STORE_THREADS, 1, 1))


def _prompts(gpu: Properties, variant: Variant, kv_heads: int, group_size: int, step: Step) -> AttendPlan:
    shape = shapes.prompt_shape(gpu, variant)
    blocks = (step.prompt_rows * group_size // shape.columns + step.prompts) * kv_heads
    parts = min(max(gpu.multiprocessors * shape.blocks_per_sm // blocks, 1), MAX_PARTS)
    return _attend_plan(variant, shape, (blocks, 1, parts), blocks * parts if parts > 1 else 0)


def _decoding(gpu: Properties, variant: Variant, kv_heads: int, group_size: int, step: Step) -> AttendPlan:
    columns, splitter = step.short_rows * group_size, Splitter(gpu.multiprocessors, kv_heads)
    shape = shapes.decode_shape(gpu, variant, 1 if columns <= COLUMN_TILE else 2)
    column_blocks = ceil_div(columns, shape.columns)
    spans = step.short_entries + splitter.budget(step.short_entries)
    split_spans = min(spans, splitter.largest_budget)  # of any plan, since a graph may replay after any
    # Left to itself, the GPU puts two of a single wave's blocks on some multiprocessors, and all wait for those.
    is_one_wave = column_blocks == 1 and splitter.fills_one_wave(step.short_entries)
    alone = gpu.shared_bytes_per_multiprocessor // 2 if is_one_wave else 0
    return _attend_plan(variant, shape, (column_blocks, kv_heads, spans), column_blocks * kv_heads * split_spans, alone)


def _attend_plan(
    variant: Variant, shape: Shape, grid: Dimensions, publishers: int, least_shared: int = 0
) -> AttendPlan:
    """`publishers` is the most blocks that may have only a part of the positions."""
    # With more blocks than tickets, the columns alone are work enough to go round.
    published_bytes = publishers * shape.partial_bytes(variant) if publishers <= TICKETS else 0
    geometry = Geometry(grid, (shape.threads, 1, 1), max(shape.shared_bytes(variant), least_shared))
    return AttendPlan(shape, geometry, MAX_PARTS if published_bytes else 1, published_bytes)
