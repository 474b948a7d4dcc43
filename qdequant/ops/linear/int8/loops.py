"""The two ways in which a warp multiplies its part of a tile, through all of a row's chunks.

Its sums are listed by 16 rows of `x`. Of every 8 slots there, lane 4g + t has four: row g with slots 2t and 2t + 1, and
then row g + 8 with them.
"""

from collections.abc import Sequence

from qdequant.ops.linear.int8 import panels
from qdequant.ops.linear.int8.panels import PANEL_SLOTS, STEP_VALUES
from qdequant.ops.linear.int8.tiling import MMA_DEPTH, MMA_HEIGHT, MMA_WIDTH, Tiling
from qdequant.ops.linear.module import SHARED
from qdequant.ops.linear.strip import lane, warp
from qdequant.ops.linear.tiles.loops import swizzled_descriptor
from qdequant.ptx import VECTOR_BYTES, Code, Int, Variable, vector
from qdequant.ptx.pipeline import Ring

_LANE_SUMS = 4


def corner_of_warp(code: Code, tiling: Tiling) -> tuple[Int, Int]:
    """Its first row of `x` and its first slot, within the tile."""
    across = tiling.width // tiling.warp_width
    return warp(code) // across * tiling.warp_height, warp(code) % across * tiling.warp_width


def multiply(code: Code, tiling: Tiling, ring: Ring) -> list[list[Int]]:
    count = tiling.warp_width // MMA_WIDTH * _LANE_SUMS
    sums = [[Variable(code.value(Int, 0)) for _ in range(count)] for _ in range(tiling.warp_height // MMA_HEIGHT)]
    loop = _multiply_by_wgmma if tiling.target.has_wgmma else _multiply_by_mma
    loop(code, tiling, ring, [[total.register for total in own] for own in sums])
    return [[total.get() for total in own] for own in sums]


def count_chunks(code: Code, tiling: Tiling) -> Int:
    return code.number("steps") * (STEP_VALUES // tiling.chunk_columns)


def _multiply_by_wgmma(code: Code, tiling: Tiling, ring: Ring, sums: Sequence[Sequence[Int]]) -> None:
    """One stage's products run while the next's are issued, so a stage is released a turn late."""
    (own_sums,), running, accumulates = sums, Variable(code.value(Int, 0)), code.value(Int, 0).equals(0)
    x_offset = corner_of_warp(code, tiling)[0] // PANEL_SLOTS * tiling.chunk_bytes
    with code.repeat(count_chunks(code, tiling)) as chunk:
        previous, stage = running.get(), ring.acquire()
        start = code.value(Int, SHARED) + stage * tiling.stage_bytes
        code.emit("wgmma.fence.sync.aligned")
        for at in range(0, tiling.chunk_columns, MMA_DEPTH):
            x = swizzled_descriptor(start + x_offset, at)
            weights = swizzled_descriptor(start, tiling.height * tiling.chunk_columns + at)
            operands = f"{vector(own_sums)}, {x}, {weights}, {accumulates}"
            code.emit(f"wgmma.mma_async.sync.aligned.m64n{tiling.width}k{MMA_DEPTH}.s32.s8.s8 {operands}")
        code.emit("wgmma.commit_group.sync.aligned")
        code.emit("wgmma.wait_group.sync.aligned 1")
        ring.release(previous, chunk >= 1)
        running.set(stage)
    code.emit("wgmma.wait_group.sync.aligned 0")
    ring.release(running.get())


def _multiply_by_mma(code: Code, tiling: Tiling, ring: Ring, sums: Sequence[Sequence[Int]]) -> None:
    # Each eight lanes name the rows of one of four matrices. Those of `x` go down first, and the weights' along.
    (first_row, first_slot), row, matrix = corner_of_warp(code, tiling), lane(code) % MMA_WIDTH, lane(code) // MMA_WIDTH
    own_x = _offset(tiling, first_row + matrix % 2 * MMA_WIDTH + row, matrix // 2)
    own_weights = _offset(tiling, first_slot + tiling.height + matrix // 2 * MMA_WIDTH + row, matrix % 2)
    pitch = MMA_HEIGHT * tiling.chunk_columns
    with code.repeat(count_chunks(code, tiling)):
        stage = ring.acquire()
        start = code.value(Int, SHARED) + stage * tiling.stage_bytes
        for at in range(0, tiling.chunk_columns, MMA_DEPTH):
            xs = [_load_matrices(start + (own_x ^ at), i * pitch) for i in range(len(sums))]
            for i in range(tiling.warp_width // MMA_HEIGHT):
                weights = _load_matrices(start + (own_weights ^ at), i * pitch)
                for x, own_sums in zip(xs, sums, strict=True):
                    for half in range(2):
                        first = (2 * i + half) * _LANE_SUMS
                        _mma(own_sums[first : first + _LANE_SUMS], x, weights[2 * half : 2 * half + 2])
        ring.release(stage)


def _offset(tiling: Tiling, slot: Int, number: Int) -> Int:
    """That of a row's vector within a stage, whose slots are counted through both operands."""
    in_chunk = panels.offset_in_chunk(slot, tiling.chunk_columns) ^ number * VECTOR_BYTES
    return slot // PANEL_SLOTS * tiling.chunk_bytes + in_chunk


def _load_matrices(address: Int, offset: int) -> list[Int]:
    words = [address.code.register(Int) for _ in range(4)]
    address.code.emit(f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {vector(words)}, [{address}+{offset}]")
    return words


def _mma(sums: Sequence[Int], x: Sequence[Int], weights: Sequence[Int]) -> None:
    operands = ", ".join(map(vector, (sums, x, weights, sums)))
    x[0].code.emit(f"mma.sync.aligned.m{MMA_HEIGHT}n{MMA_WIDTH}k{MMA_DEPTH}.row.col.s32.s8.s8.s32 {operands}")
