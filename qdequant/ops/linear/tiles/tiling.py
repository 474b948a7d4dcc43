"""How the tiled product divides its work and its shared memory.

A group is up to `height` rows of `x` that have the same weights, and a tile is the strips of one block, one to a warp.

`x` is first rewritten as float16 chunks, which is how it then lies in shared memory. A chunk has 64 columns of each
of a group's rows, in the order in which the lanes decode them, with the 128-byte swizzle that `wgmma` reads:

            vector 0   1   2   3   4   5   6   7      Vectors 2s and 2s + 1 are slab s, the 16 columns of one `mma`.
    row 0          0   1   2   3   4   5   6   7      Word t of the first goes with the first pair of lanes 4g + t,
    row 1          1   0   3   2   5   4   7   6      and word t of the second with their second pair.
    row 2          2   3   0   1   6   7   4   5
"""

from dataclasses import dataclass

from qdequant.ops import code_book
from qdequant.ops.linear.strip import Strip
from qdequant.ptx import LANES
from qdequant.ptx.pipeline import Ring
from qdequant.sizes import ceil_div

SLAB_COLUMNS = 16
CHUNK_COLUMNS = 64
CHUNK_SLABS = CHUNK_COLUMNS // SLAB_COLUMNS
CHUNK_ROW_BYTES = 128
SWIZZLE_ROWS = 8
"""The rows after which the swizzle repeats, which are also the rows of `x` in one `mma`."""
WARPGROUP_WARPS = 4

_REGISTERS_PER_SCHEDULER_LANE = 512
_REGISTER_UNIT = 8
_MAX_REGISTERS = 248
FETCHER_REGISTERS = 56


@dataclass(frozen=True)
class Tiling:
    strip: Strip
    height: int
    warps: int
    """The warps that multiply. Next comes the one that fetches `x`, and then those that fetch the weights."""
    weight_fetchers: int
    weight_stages: int
    x_stages: int
    stage_chunks: int
    """The chunks in each stage of `x`."""
    resident_blocks: int = 1
    """How many blocks share a multiprocessor."""
    moves_registers: bool = False
    """Whether the fetching warps, which must be one warpgroup, give registers to the others. Needs Hopper."""

    @property
    def first_weight_fetcher(self) -> int:
        return self.warps + 1

    @property
    def threads(self) -> int:
        return (self.first_weight_fetcher + self.weight_fetchers) * LANES

    @property
    def registers(self) -> int:
        """The registers of a thread that multiplies."""
        per_scheduler = ceil_div(self.threads // LANES * self.resident_blocks, WARPGROUP_WARPS)
        registers = _REGISTERS_PER_SCHEDULER_LANE // per_scheduler // _REGISTER_UNIT * _REGISTER_UNIT
        if self.moves_registers:
            registers += (registers - FETCHER_REGISTERS) * WARPGROUP_WARPS // self.warps
        return min(registers // _REGISTER_UNIT * _REGISTER_UNIT, _MAX_REGISTERS)

    @property
    def outputs(self) -> int:
        return self.warps * self.strip.outputs

    @property
    def lane_sums(self) -> int:
        return self.height // 2

    @property
    def step_chunks(self) -> int:
        return self.strip.step_values // CHUNK_COLUMNS

    @property
    def step_slabs(self) -> int:
        return self.step_chunks * CHUNK_SLABS

    @property
    def stage_slabs(self) -> int:
        return self.stage_chunks * CHUNK_SLABS

    @property
    def chunk_bytes(self) -> int:
        return self.height * CHUNK_ROW_BYTES

    @property
    def x_stage_bytes(self) -> int:
        return self.stage_chunks * self.chunk_bytes

    @property
    def weight_stage_bytes(self) -> int:
        return self.warps * self.strip.stage_bytes

    # Shared memory holds the stages of `x`, those of the weights, the code book, and two barriers to a stage.
    @property
    def weights_offset(self) -> int:
        return self.x_stages * self.x_stage_bytes

    @property
    def code_book_offset(self) -> int:
        return self.weights_offset + self.weight_stages * self.weight_stage_bytes

    @property
    def x_barriers_offset(self) -> int:
        return self.code_book_offset + code_book.nbytes(self.strip.format)

    @property
    def weight_barriers_offset(self) -> int:
        return self.x_barriers_offset + self.x_stages * Ring.STAGE_BYTES

    @property
    def shared_bytes(self) -> int:
        return self.weight_barriers_offset + self.weight_stages * Ring.STAGE_BYTES
