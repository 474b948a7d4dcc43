"""How attention is shaped for a layer and a GPU. The comments of kernels/kvcache/ explain the terms."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace

from qdequant.device import HOPPER, Properties
from qdequant.kvcache.variant import GROUP, TILE, Variant
from qdequant.ptx import LANES
from qdequant.sizes import round_up

COLUMN_TILE = 8
STATIC_SHARED_BYTES = 128
"""The shared memory for a block's `EpilogueArgs` and its `mbarrier`s."""

_REGISTERS_PER_SM = 1 << 16
_OTHER_REGISTERS = 96  # what a thread needs besides its sums, if it is not to spill
_SMALL_TILE_BYTES = 3500  # up to this, fetching a tile costs enough instructions to take two at a time
_NARROW_ROW = 128  # over this, a column's sums leave room in the registers for only half as many columns
WIDE_ROW = 256  # over this, warps share out a row


@dataclass(frozen=True, kw_only=True)
class AttendShape(ABC):
    prefills: bool
    fresh: bool
    """Whether the step's own rows come from `attend`'s arguments."""
    ring_by_row: bool = False
    """Whether each of an entry's rows has its own `recent_start`, as if it were the last."""
    teams: int = 1
    stages: int = 2
    blocks_per_sm: int = 1
    merges_apart: bool = False
    """Whether a second kernel merges a sequence's parts, and not the last block to finish."""

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def columns(self) -> int: ...

    @abstractmethod
    def loop_bytes(self, variant: Variant) -> int:
        """The main loop's shared memory, without the queries."""

    def partial_bytes(self, variant: Variant) -> int:
        """The size of one team's result: for each column, float32 sums and four more floats."""
        return self.columns * 4 * (variant.values.dim + 4)

    def shared_bytes(self, variant: Variant) -> int:
        keys, values, _ = variant
        loop = self.columns * 2 * keys.dim + self.loop_bytes(variant)
        centers = round_up(2 * (keys.dim + values.dim) + 4 * self.columns * keys.dim // keys.rotation + 4, 16)
        return max(loop, self.teams * self.partial_bytes(variant)) + centers


@dataclass(frozen=True, kw_only=True)
class MmaShape(AttendShape):
    """Attention by `mma`. Two stages are enough: a step in flight for each team keeps memory busy."""

    column_warps: int = 1
    slices: int = 1
    column_tiles: int
    step_tiles: int

    @property
    def threads(self) -> int:
        return self.teams * self.column_warps * self.slices * LANES

    @property
    def columns(self) -> int:
        return self.column_warps * self.column_tiles * COLUMN_TILE

    def stage_bytes(self, variant: Variant) -> int:
        return max(
            sum(side.sink_tokens.nbytes for side in variant.stored),
            self.step_tiles * variant.page_tile_bytes,
            sum(side.recent.nbytes for side in variant.stored),
            self.fresh * (self.step_tiles if self.prefills else 1) * variant.fresh_tile_bytes,
        )

    def loop_bytes(self, variant: Variant) -> int:
        keys, values, _ = variant
        unpacked = 2 * (keys.dim + values.dim) + 4 * keys.dim // GROUP if self.column_warps > 1 else 0
        exchanged = self.slices * 4 * self.columns if self.slices > 1 else 0
        return self.teams * (self.stages * self.stage_bytes(variant) + self.step_tiles * TILE * (unpacked + exchanged))

    def sums_per_thread(self, variant: Variant) -> int:
        return self.column_tiles * COLUMN_TILE * variant.values.dim // (self.slices * LANES)


@dataclass(frozen=True, kw_only=True)
class WgmmaShape(AttendShape):
    step: int
    slices: int = 1
    shares_stages: bool = False

    @property
    def threads(self) -> int:
        return 512

    @property
    def columns(self) -> int:
        return 128 // self.slices

    def loop_bytes(self, variant: Variant) -> int:
        return self.stages * self.step * 2 * (variant.keys.dim + (0 if self.shares_stages else variant.values.dim))

    def value_products(self, variant: Variant) -> int:
        """How many `wgmma` cover a row of values. ptxas wants each to fit a thread's registers before `setmaxnreg`."""
        return 1 if variant.values.dim // self.slices <= _NARROW_ROW else 2


@dataclass(frozen=True, kw_only=True)
class SparseShape(MmaShape):
    """Attention of one row over the blocks that it has picked. Each team is a warp, with a float16 tile of its own."""

    block_positions: int
    picked_blocks: int

    def loop_bytes(self, variant: Variant) -> int:
        return self.teams * variant.fresh_tile_bytes


@functools.cache
def sparse_shape(
    gpu: Properties, variant: Variant, group_size: int, block_positions: int, picked_blocks: int
) -> AttendShape:
    shape = SparseShape(
        prefills=False,
        fresh=False,
        ring_by_row=variant.ring_tile_bytes > 0,
        column_tiles=1 if group_size <= COLUMN_TILE else 2,
        step_tiles=1,
        block_positions=block_positions,
        picked_blocks=picked_blocks,
    )
    return _first_to_fit((replace(shape, teams=teams) for teams in (4, 2)), gpu, variant)


@functools.cache
def decode_shape(
    gpu: Properties, variant: Variant, column_tiles: int, fresh: bool, ring_by_row: bool = False
) -> AttendShape:
    """The shape for decoding: teams that each stream their own positions, and never wait for one another."""
    step_tiles = 2 if variant.page_tile_bytes <= _SMALL_TILE_BYTES else 1
    shape = MmaShape(
        prefills=False, fresh=fresh, ring_by_row=ring_by_row, column_tiles=column_tiles, step_tiles=step_tiles
    )
    if _widest(variant) <= WIDE_ROW:
        return _first_to_fit((replace(shape, teams=teams) for teams in (8, 4, 2)), gpu, variant)
    shape = replace(shape, merges_apart=True)
    return _first_to_fit((replace(shape, teams=n, slices=2 if n > 2 else 4) for n in (4, 2, 1)), gpu, variant)


@functools.cache
def prefill_shape(gpu: Properties, variant: Variant, fresh: bool, has_short_context: bool = False) -> AttendShape:
    """The shape for prefills: warps share their positions, so a tile is fetched and unpacked once for many queries.

    With a short context there is little to share, and many small blocks end sooner than Hopper's few large ones.
    """
    is_narrow = _widest(variant) <= _NARROW_ROW
    shape = functools.partial(MmaShape, prefills=True, fresh=fresh)
    if _widest(variant) > WIDE_ROW:
        if gpu.compute_capability == HOPPER and not has_short_context and variant.values.dim % (2 * GROUP) == 0:
            stages = 4 if variant.latent else 2
            return WgmmaShape(
                prefills=True, fresh=fresh, step=32, stages=stages, slices=2, shares_stages=variant.latent
            )
        return _first_to_fit((shape(slices=4, column_tiles=n, step_tiles=1) for n in (4, 2)), gpu, variant)
    if gpu.compute_capability == HOPPER and has_short_context:
        return _first_to_fit([shape(teams=4, column_tiles=1, step_tiles=1)], gpu, variant)
    if gpu.compute_capability == HOPPER:
        return WgmmaShape(prefills=True, fresh=fresh, step=128 if is_narrow else 64)
    tiles = 4 if is_narrow else 2
    return _first_to_fit((shape(column_warps=4, column_tiles=tiles, step_tiles=n) for n in (2, 1)), gpu, variant)


def _widest(variant: Variant) -> int:
    return max(variant.keys.dim, variant.values.dim)


def _first_to_fit(shapes: Iterable[MmaShape], gpu: Properties, variant: Variant) -> MmaShape:
    room = gpu.shared_bytes_per_block - STATIC_SHARED_BYTES
    shape = next(shape for shape in shapes if shape.shared_bytes(variant) <= room)
    by_memory = gpu.blocks_that_fit(shape.shared_bytes(variant))
    by_registers = _REGISTERS_PER_SM // (shape.threads * (shape.sums_per_thread(variant) + _OTHER_REGISTERS))
    return replace(shape, blocks_per_sm=max(min(by_memory, by_registers, 2), 1))
