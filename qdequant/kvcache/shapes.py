"""How the kernels are shaped for a layer and a GPU. kernels/kvcache/work.cuh explains the terms."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace

from qdequant.device import Properties
from qdequant.kvcache.layout import GROUP, TILE, Variant
from qdequant.ptx import LANES

STORE_THREADS = 128
COLUMN_TILE = 8
STAGES = 2
"""One is read while the other fills. More are no faster: a step in flight for each warp keeps memory busy."""
_REGISTERS_PER_SM = 1 << 16
_OTHER_REGISTERS = 96  # what a thread needs besides its sums, if it is not to spill
_SMALL_TILE_BYTES = 3500  # up to this, fetching a tile costs enough instructions to take two at a time
_WIDE_ROW = 128  # over this, a column's sums leave room in the registers for only half as many columns


@dataclass(frozen=True)
class Shape:
    prompts: bool
    teams: int
    team_warps: int
    column_tiles: int
    step_tiles: int
    blocks_per_sm: int = 1

    @property
    def threads(self) -> int:
        return self.teams * self.team_warps * LANES

    @property
    def columns(self) -> int:
        return self.team_warps * self.column_tiles * COLUMN_TILE

    def partial_bytes(self, variant: Variant) -> int:
        """One team's result: for each column, float32 sums and four more floats."""
        return self.columns * 4 * (variant.dim + 4)

    def shared_bytes(self, variant: Variant) -> int:
        queries = self.columns * 2 * variant.dim
        stage = max(self.step_tiles * variant.page_tile_bytes, variant.recent_tile_bytes)
        unpacked_tile = TILE * (2 * 2 * variant.dim + 4 * variant.dim // GROUP)  # float16 operands, float32 key scales
        unpacked = self.step_tiles * unpacked_tile if self.team_warps > 1 else 0
        return max(queries + self.teams * STAGES * stage + unpacked, self.teams * self.partial_bytes(variant))


@functools.cache
def decode_shape(device: Properties, variant: Variant, column_tiles: int) -> Shape:
    """Warps that each stream their own positions, and never wait for one another."""
    step_tiles = 2 if variant.page_tile_bytes <= _SMALL_TILE_BYTES else 1
    shapes = (Shape(False, teams, 1, column_tiles, step_tiles) for teams in (8, 4, 2))
    return _first_to_fit(shapes, device, variant)


@functools.cache
def prompt_shape(device: Properties, variant: Variant) -> Shape:
    """Warps that share the positions, so that a tile is fetched and unpacked once for many queries."""
    column_tiles = 4 if variant.dim <= _WIDE_ROW else 2
    shapes = (Shape(True, 1, 4, column_tiles, step_tiles) for step_tiles in (2, 1))
    return _first_to_fit(shapes, device, variant)


def _first_to_fit(shapes: Iterable[Shape], device: Properties, variant: Variant) -> Shape:
    shape = next(shape for shape in shapes if shape.shared_bytes(variant) <= device.shared_bytes_per_block)
    by_memory = device.blocks_that_fit(shape.shared_bytes(variant))
    sums = shape.column_tiles * COLUMN_TILE * variant.dim // LANES
    by_registers = _REGISTERS_PER_SM // (shape.threads * (sums + _OTHER_REGISTERS))
    return replace(shape, blocks_per_sm=max(min(by_memory, by_registers, 2), 1))
