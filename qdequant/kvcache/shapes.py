"""How the attention kernel is shaped for a layer and a GPU. kernels/work.cuh explains the terms."""

import functools
from dataclasses import dataclass, replace

from qdequant.device import Properties
from qdequant.kvcache.layout import Variant

WARP = 32
COLUMN_TILE = 8
_RESERVED_SHARED_BYTES = 1024  # the driver's, in each block
_WIDE_ROW = 128  # over this, a column's sums leave room in the registers for only half as many columns


@dataclass(frozen=True)
class Shape:
    prompts: bool
    teams: int
    team_warps: int
    column_tiles: int
    step_tiles: int
    stages: int
    min_part_positions: int
    blocks_per_sm: int = 1

    @property
    def threads(self) -> int:
        return self.teams * self.team_warps * WARP

    @property
    def columns(self) -> int:
        return self.team_warps * self.column_tiles * COLUMN_TILE

    def partial_bytes(self, variant: Variant) -> int:
        """One team's result: for each column, float32 sums and four more floats."""
        return self.columns * 4 * (variant.dim + 4)

    def shared_bytes(self, variant: Variant) -> int:
        queries = self.columns * 2 * variant.dim
        stages = self.teams * self.stages * self.step_tiles * variant.widest_tile_bytes
        return max(queries + stages, self.teams * self.partial_bytes(variant))


def span_budget(device: Properties, kv_heads: int) -> int:
    """How many spans, each a block per head, fill the GPU."""
    return max(2 * device.multiprocessors // kv_heads, 1)


@functools.cache
def decode_shape(device: Properties, variant: Variant, column_tiles: int) -> Shape:
    """Warps that each stream their own positions, and never wait for one another."""
    shape = Shape(
        False, teams=8, team_warps=1, column_tiles=column_tiles, step_tiles=1, stages=3, min_part_positions=128
    )
    while shape.shared_bytes(variant) > device.shared_bytes_per_block:
        shape = replace(shape, teams=shape.teams // 2)
    return _with_occupancy(shape, device, variant)


@functools.cache
def prompt_shape(device: Properties, variant: Variant) -> Shape:
    """Warps that share the positions, so that a fetched tile serves many queries."""
    column_tiles = 4 if variant.dim <= _WIDE_ROW else 2
    shape = Shape(
        True, teams=1, team_warps=4, column_tiles=column_tiles, step_tiles=1, stages=3, min_part_positions=256
    )
    return _with_occupancy(shape, device, variant)


def _with_occupancy(shape: Shape, device: Properties, variant: Variant) -> Shape:
    fitting = device.shared_bytes_per_multiprocessor // (shape.shared_bytes(variant) + _RESERVED_SHARED_BYTES)
    return replace(shape, blocks_per_sm=min(fitting, 2))
