"""The two ways in which a warp multiplies one step of its strips with a group's rows.

Both compute the transposed product, so the group's height is the instruction's free size. Of every 8 rows of `x`, lane
4g + t holds four sums: its upper weight row with rows 2t and 2t + 1, and then its lower one with them.
"""

from collections.abc import Callable, Sequence

from qdequant.ops.linear import halves
from qdequant.ops.linear.strip import lane
from qdequant.ops.linear.tiles.activations import XRing
from qdequant.ops.linear.tiles.tiling import CHUNK_ROW_BYTES, CHUNK_SLABS, SWIZZLE_ROWS, Tiling
from qdequant.ptx import VECTOR_BYTES, Float, Int, Long, vector

Decode = Callable[[int], list[list[Int]]]
"""Gives each strip's fragment of the step's slab with that number."""
StripSums = Sequence[Sequence[Float]]
"""The registers of each strip's sums, which are updated in place."""

_SLAB_BYTES = CHUNK_ROW_BYTES // CHUNK_SLABS
_PATTERN_BYTES = SWIZZLE_ROWS * CHUNK_ROW_BYTES
# A descriptor counts in vectors. Its fields here are the swizzle, the stride between patterns, and an unused stride.
_DESCRIPTOR_HIGH, _DESCRIPTOR_LOW = 1 << 30 | _PATTERN_BYTES // VECTOR_BYTES, 1 << 16
_FRAGMENTS_PER_BATCH = 4
_SLABS_PER_LOAD = 2


def multiply_by_mma(tiling: Tiling, ring: XRing, decode: Decode, sums: StripSums) -> None:
    code, stage_slabs = sums[0][0].code, tiling.stage_chunks * CHUNK_SLABS
    for first in range(0, tiling.step_chunks * CHUNK_SLABS, stage_slabs):
        stage = ring.acquire()
        for slab in range(0, stage_slabs, _SLABS_PER_LOAD):
            weights = [decode(first + slab + i) for i in range(_SLABS_PER_LOAD)]
            for pattern in range(tiling.height // SWIZZLE_ROWS):
                x = [code.register(Int) for _ in range(2 * _SLABS_PER_LOAD)]
                offset = slab // CHUNK_SLABS * tiling.chunk_bytes + pattern * _PATTERN_BYTES
                address = ring.address(stage) + _own_vector(lane(code), slab % CHUNK_SLABS)
                code.emit(f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {vector(x)}, [{address}+{offset}]")
                for i, fragments in enumerate(weights):
                    for fragment, strip_sums in zip(fragments, sums, strict=True):
                        own = strip_sums[4 * pattern : 4 * pattern + 4]
                        halves.mma(own, fragment, x[2 * i : 2 * i + 2], own)
        ring.release(stage)


def _own_vector(lane: Int, slab: int) -> Int:
    """Eight lanes at a time give `ldmatrix` the rows of one vector, from that slab's first on."""
    row = lane % SWIZZLE_ROWS
    return row * CHUNK_ROW_BYTES + (lane // SWIZZLE_ROWS + 2 * slab ^ row) * VECTOR_BYTES


def multiply_by_wgmma(tiling: Tiling, ring: XRing, decode: Decode, sums: StripSums) -> None:
    """One batch runs while the next is decoded into other registers. None is left running, so the sums are free."""
    code, stage_slabs = sums[0][0].code, tiling.stage_chunks * CHUNK_SLABS
    batch_slabs, previous_stage = _FRAGMENTS_PER_BATCH // tiling.strips, None
    for first in range(0, tiling.step_chunks * CHUNK_SLABS, stage_slabs):
        for start in range(0, stage_slabs, batch_slabs):
            batch = {slab: decode(first + slab) for slab in range(start, start + batch_slabs)}
            if start == 0:
                stage = ring.acquire()
            code.emit("wgmma.fence.sync.aligned")
            for slab, fragments in batch.items():
                offset = slab // CHUNK_SLABS * tiling.chunk_bytes + slab % CHUNK_SLABS * _SLAB_BYTES
                descriptor = _descriptor(ring.address(stage), offset)
                for fragment, strip_sums in zip(fragments, sums, strict=True):
                    _wgmma(tiling.height, strip_sums, fragment, descriptor)
            code.emit("wgmma.commit_group.sync.aligned")
            code.emit("wgmma.wait_group.sync.aligned 1")
            if start == 0 and previous_stage is not None:
                ring.release(previous_stage)
        previous_stage = stage
    code.emit("wgmma.wait_group.sync.aligned 0")
    ring.release(stage)


def _descriptor(stage: Int, offset: int) -> Long:
    low = stage // VECTOR_BYTES + (offset // VECTOR_BYTES + _DESCRIPTOR_LOW)
    return stage.code.compute(Long, "mov.b64", vector([low, stage.code.value(Int, _DESCRIPTOR_HIGH)]))


def _wgmma(height: int, sums: Sequence[Float], weights: Sequence[Int], x_descriptor: Long) -> None:
    code = x_descriptor.code
    accumulates = code.value(Int, 0).equals(0)
    operands = f"{vector(sums)}, {vector(weights)}, {x_descriptor}, {accumulates}, 1, 1, 0"
    code.emit(f"wgmma.mma_async.sync.aligned.m64n{height}k16.f32.f16.f16 {operands}")
