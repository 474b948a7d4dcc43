"""How the integer product divides its work and its shared memory.

A tile is a group of rows of `x` times some of a slab's slots. A stage has a chunk of each of their panels, those of `x`
first. With `wgmma` a warp has 16 rows by the tile's whole width, and with `mma` more rows by one panel:

    wgmma   | warp 0                |        mma   | warp 0 | warp 1 | warp 2 | warp 3 |
            | warp 1                |              | warp 4 | warp 5 | warp 6 | warp 7 |
            | ...                   |
"""

from dataclasses import dataclass

from qdequant.ops.linear.int8.panels import PANEL_SLOTS, chunk_columns
from qdequant.ops.linear.tiles.tiling import WARPGROUP_WARPS
from qdequant.ptx import LANES, Target
from qdequant.ptx.pipeline import Ring

MMA_HEIGHT, MMA_WIDTH, MMA_DEPTH = 16, 8, 32
_MMA_WARPS, _VECTOR_COPYING_WARPS = 8, 4


@dataclass(frozen=True)
class Tiling:
    target: Target
    height: int
    width: int
    stages: int

    @property
    def warps(self) -> int:
        """The warps that multiply. Those that fetch come next."""
        return self.height // MMA_HEIGHT if self.target.has_wgmma else _MMA_WARPS

    @property
    def fetchers(self) -> int:
        """With `wgmma` only one of them works, but it takes a whole warpgroup to give up registers."""
        return WARPGROUP_WARPS if self.target.has_wgmma else self.fetching_threads // LANES

    @property
    def fetching_threads(self) -> int:
        return LANES if self.target.has_bulk_copies else _VECTOR_COPYING_WARPS * LANES

    @property
    def threads(self) -> int:
        return (self.warps + self.fetchers) * LANES

    @property
    def warp_width(self) -> int:
        return self.width if self.target.has_wgmma else PANEL_SLOTS

    @property
    def warp_height(self) -> int:
        return self.height * self.width // (self.warps * self.warp_width)

    @property
    def chunk_columns(self) -> int:
        return chunk_columns(self.target)

    @property
    def chunk_bytes(self) -> int:
        return PANEL_SLOTS * self.chunk_columns

    @property
    def stage_bytes(self) -> int:
        return (self.height + self.width) * self.chunk_columns

    @property
    def barriers_offset(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def shared_bytes(self) -> int:
        return self.barriers_offset + self.stages * Ring.STAGE_BYTES
