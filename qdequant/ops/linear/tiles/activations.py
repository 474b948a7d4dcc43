"""The ring through which one warp brings `x` to all the others. Each stage has a barrier for full and one for empty."""

from qdequant.ops.linear.strip import lane
from qdequant.ops.linear.tiles import workspace
from qdequant.ops.linear.tiles.items import Item
from qdequant.ops.linear.tiles.tiling import Tiling
from qdequant.ptx import LANES, VECTOR_BYTES, Int, Long, Target
from qdequant.ptx.pipeline import BARRIER_BYTES, Barrier, RingCursor, copy_vector, fence_bulk_copies

_COPIES_PER_TURN = 2


class XRing:
    def __init__(self, tiling: Tiling, target: Target, shared: Int) -> None:
        """A barrier of the whole block must follow."""
        self._code, self._tiling, self._target, self._shared = shared.code, tiling, target, shared
        stage = self._code.special("tid.x")
        self._full(stage).initialize(1 if target.has_bulk_copies else LANES, stage < tiling.x_stages)
        self._empty(stage).initialize(tiling.warps, stage < tiling.x_stages)
        if target.has_bulk_copies:
            fence_bulk_copies(self._code)
        self._filling = RingCursor(self._code, tiling.x_stages, parity=1)  # all begin empty
        self._reading = RingCursor(self._code, tiling.x_stages, parity=0)

    def fill(self, item: Item) -> None:
        """With all of an item's chunks, as the stages become free."""
        code, tiling = self._code, self._tiling
        first_step = item.group.times(code.number("steps")) + item.first_step.widen()
        source = workspace.start_of(code, "chunks") + first_step * (tiling.step_chunks * tiling.chunk_bytes)
        with code.repeat(item.steps * (tiling.step_chunks // tiling.stage_chunks)) as number:
            stage, parity = self._filling.take()
            self._empty(stage).wait(parity, self._target)
            self._copy(stage, source + number.times(tiling.x_stage_bytes))

    def acquire(self) -> Int:
        """Waits for the next stage."""
        stage, parity = self._reading.take()
        self._full(stage).wait(parity, self._target)
        return stage

    def address(self, stage: Int) -> Int:
        return self._shared + stage * self._tiling.x_stage_bytes

    def release(self, stage: Int) -> None:
        """For the whole warp."""
        if self._target.has_bulk_copies and not self._target.has_wgmma:
            fence_bulk_copies(self._code)
        self._code.warp_barrier()
        self._empty(stage).arrive(lane(self._code).equals(0))

    def _copy(self, stage: Int, source: Long) -> None:
        code, nbytes, target = self._code, self._tiling.x_stage_bytes, self.address(stage)
        if self._target.has_bulk_copies:
            code.warp_barrier()  # a lane that fell a lap behind would wait for the wrong phase
            self._full(stage).arrive_with_bulk_copy(target, source, nbytes, lane(code).equals(0))
            return
        stride = LANES * VECTOR_BYTES
        with code.repeat(nbytes, lane(code) * VECTOR_BYTES, _COPIES_PER_TURN * stride) as at:
            for offset in range(0, _COPIES_PER_TURN * stride, stride):
                copy_vector(target + at + offset, source + at.widen() + offset)
        self._full(stage).arrive_after_copies()

    def _full(self, stage: Int) -> Barrier:
        return Barrier(self._shared + self._tiling.barriers_offset + stage * (2 * BARRIER_BYTES))

    def _empty(self, stage: Int) -> Barrier:
        return Barrier(self._shared + (self._tiling.barriers_offset + BARRIER_BYTES) + stage * (2 * BARRIER_BYTES))
