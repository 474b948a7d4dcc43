"""The two ways in which a warp multiplies its strip with a group's rows, one step at a time.

Both compute the transposed product, so the group's height is the instruction's free size. Of every 8 rows of `x`, lane
4g + t holds four sums: its upper weight row with rows 2t and 2t + 1, and then its lower one with them.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from qdequant.ops.linear import halves
from qdequant.ops.linear.strip import lane
from qdequant.ops.linear.tiles.rings import XRing
from qdequant.ops.linear.tiles.tiling import CHUNK_ROW_BYTES, CHUNK_SLABS, SWIZZLE_ROWS, Tiling
from qdequant.ptx import VECTOR_BYTES, Float, Int, Long, Variable, vector

Decode = Callable[[int], list[Int]]
"""Gives the strip's fragment of the step's slab with that number."""

_SLAB_BYTES = CHUNK_ROW_BYTES // CHUNK_SLABS
_PATTERN_BYTES = SWIZZLE_ROWS * CHUNK_ROW_BYTES
_PATTERNS_PER_LOAD = 2
# A descriptor counts in vectors. Its fields here are the swizzle, the stride between patterns, and an unused stride.
_DESCRIPTOR_HIGH, _DESCRIPTOR_LOW = 1 << 30 | _PATTERN_BYTES // VECTOR_BYTES, 1 << 16
_NO_STAGE = 0xFFFFFFFF


class Loop(Protocol):
    def __init__(self, tiling: Tiling, ring: XRing, sums: Sequence[Float]) -> None:
        """The loop of one item. The registers of `sums` are updated in place."""

    def multiply(self, decode: Decode) -> None: ...

    def pause(self) -> None:
        """Lets other instructions use the sums, until the next step."""

    def end(self) -> None:
        """Lets other instructions use the sums, after the last step."""


class MmaLoop:
    def __init__(self, tiling: Tiling, ring: XRing, sums: Sequence[Float]) -> None:
        self._code, self._tiling, self._ring, self._sums = sums[0].code, tiling, ring, sums

    def multiply(self, decode: Decode) -> None:
        tiling = self._tiling
        for first in range(0, tiling.step_slabs, tiling.stage_slabs):
            stage = self._ring.acquire()
            for slab in range(tiling.stage_slabs):
                self._multiply_slab(stage, slab, decode(first + slab))
            self._ring.release(stage)

    def pause(self) -> None:
        """Nothing runs in the background."""

    end = pause

    def _multiply_slab(self, stage: Int, slab: int, fragment: Sequence[Int]) -> None:
        patterns = self._tiling.height // SWIZZLE_ROWS
        for first in range(0, patterns, _PATTERNS_PER_LOAD):
            for pattern, x in enumerate(self._load_x(stage, slab, first, min(patterns, _PATTERNS_PER_LOAD)), first):
                sums = self._sums[4 * pattern : 4 * pattern + 4]
                halves.mma(sums, fragment, x, sums)

    def _load_x(self, stage: Int, slab: int, pattern: int, count: int) -> list[list[Int]]:
        """The slab of some patterns. Eight lanes at a time give `ldmatrix` the rows of one vector."""
        code, row, number = self._code, lane(self._code) % SWIZZLE_ROWS, lane(self._code) // SWIZZLE_ROWS
        own_row, own_vector = number // 2 % count * SWIZZLE_ROWS + row, number % 2 + slab % CHUNK_SLABS * 2 ^ row
        address = self._ring.address(stage) + (own_row * CHUNK_ROW_BYTES + own_vector * VECTOR_BYTES)
        offset = slab // CHUNK_SLABS * self._tiling.chunk_bytes + pattern * _PATTERN_BYTES
        x = [code.register(Int) for _ in range(2 * count)]
        code.emit(f"ldmatrix.sync.aligned.m8n8.x{len(x)}.shared.b16 {vector(x)}, [{address}+{offset}]")
        return [x[i : i + 2] for i in range(0, len(x), 2)]


class WgmmaLoop:
    """One batch of slabs runs while the next is decoded into other registers. So a stage is released a batch late."""

    def __init__(self, tiling: Tiling, ring: XRing, sums: Sequence[Float]) -> None:
        self._code, self._tiling, self._ring, self._sums = sums[0].code, tiling, ring, sums
        self._running_stage = Variable(self._code.value(Int, _NO_STAGE))

    def multiply(self, decode: Decode) -> None:
        code, tiling = self._code, self._tiling
        batch_slabs = min(CHUNK_SLABS, tiling.step_slabs // 2)
        for first in range(0, tiling.step_slabs, batch_slabs):
            fragments, opens_stage = [decode(first + i) for i in range(batch_slabs)], first % tiling.stage_slabs == 0
            if opens_stage:
                previous, stage = self._running_stage.get(), self._ring.acquire()
                self._running_stage.set(stage)
            code.emit("wgmma.fence.sync.aligned")
            for slab, fragment in enumerate(fragments, first % tiling.stage_slabs):
                self._issue(fragment, self._descriptor(stage, slab))
            code.emit("wgmma.commit_group.sync.aligned")
            code.emit("wgmma.wait_group.sync.aligned 1")
            if opens_stage:
                self._ring.release(previous, previous < _NO_STAGE if first == 0 else None)

    def pause(self) -> None:
        self._code.emit("wgmma.wait_group.sync.aligned 0")

    def end(self) -> None:
        self.pause()
        self._ring.release(self._running_stage.get())

    def _descriptor(self, stage: Int, slab: int) -> Long:
        offset = slab // CHUNK_SLABS * self._tiling.chunk_bytes + slab % CHUNK_SLABS * _SLAB_BYTES
        return swizzled_descriptor(self._ring.address(stage), offset)

    def _issue(self, fragment: Sequence[Int], x_descriptor: Long) -> None:
        accumulates = self._code.value(Int, 0).equals(0)
        operands = f"{vector(self._sums)}, {vector(fragment)}, {x_descriptor}, {accumulates}, 1, 1, 0"
        self._code.emit(f"wgmma.mma_async.sync.aligned.m64n{self._tiling.height}k16.f32.f16.f16 {operands}")


def swizzled_descriptor(address: Int, offset: int) -> Long:
    """For an operand of `wgmma` that has rows of 128 bytes, and begins `offset` past that address in shared memory."""
    low = address // VECTOR_BYTES + (offset // VECTOR_BYTES + _DESCRIPTOR_LOW)
    return address.code.compute(Long, "mov.b64", vector([low, address.code.value(Int, _DESCRIPTOR_HIGH)]))
