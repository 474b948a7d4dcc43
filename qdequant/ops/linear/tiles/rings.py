"""The two rings of stages through which some warps bring `x` and the weights to those that multiply."""

from qdequant.ops.linear.strip import lane, warp
from qdequant.ops.linear.tiles import workspace
from qdequant.ops.linear.tiles.items import Item
from qdequant.ops.linear.tiles.tiling import Tiling
from qdequant.ops.linear.weights import Place, StripCopier, row_offset
from qdequant.ptx import LANES, VECTOR_BYTES, Int, Long, Predicate, Target
from qdequant.ptx.pipeline import BARRIER_BYTES, Barrier, RingCursor, copy_vector, fence_bulk_copies

_COPIES_PER_TURN = 2


class Ring:
    """Each stage has one barrier that says that it is full, and one that says that it is empty."""

    def __init__(self, tiling: Tiling, target: Target, start: Int, barriers: Int, stages: int, fillers: int) -> None:
        """A barrier of the whole block must follow."""
        self._code, self._tiling, self._target, self._start, self._barriers = (
            start.code,
            tiling,
            target,
            start,
            barriers,
        )
        stage = self._code.special("tid.x")
        self._full(stage).initialize(fillers, stage < stages)
        self._empty(stage).initialize(tiling.warps, stage < stages)
        self._filling = RingCursor(self._code, stages, parity=1)  # all begin empty
        self._reading = RingCursor(self._code, stages, parity=0)

    def acquire(self) -> Int:
        """Waits for the next stage to be full."""
        stage, parity = self._reading.take()
        self._full(stage).wait(parity, self._target)
        return stage

    def release(self, stage: Int, when: Predicate | None = None) -> None:
        """For the whole warp."""
        is_first_lane = lane(self._code).equals(0)
        self._code.warp_barrier()
        self._empty(stage).arrive(is_first_lane if when is None else is_first_lane & when)

    def _next_empty(self) -> Int:
        stage, parity = self._filling.take()
        self._empty(stage).wait(parity, self._target)
        return stage

    def _full(self, stage: Int) -> Barrier:
        return Barrier(self._barriers + stage * (2 * BARRIER_BYTES))

    def _empty(self, stage: Int) -> Barrier:
        return Barrier(self._barriers + stage * (2 * BARRIER_BYTES) + BARRIER_BYTES)


class XRing(Ring):
    """One warp fills it."""

    def __init__(self, tiling: Tiling, target: Target, shared: Int) -> None:
        fillers = 1 if target.has_bulk_copies else LANES
        super().__init__(tiling, target, shared, shared + tiling.x_barriers_offset, tiling.x_stages, fillers)
        if target.has_bulk_copies:
            fence_bulk_copies(self._code)

    def address(self, stage: Int) -> Int:
        return self._start + stage * self._tiling.x_stage_bytes

    def fill(self, item: Item) -> None:
        code, tiling = self._code, self._tiling
        first_step = item.group.times(code.number("steps")) + item.first_step.widen()
        source = workspace.start_of(code, "chunks") + first_step * (tiling.step_chunks * tiling.chunk_bytes)
        with code.repeat(item.steps * (tiling.step_chunks // tiling.stage_chunks)) as number:
            self._copy(self._next_empty(), source + number.times(tiling.x_stage_bytes))

    def release(self, stage: Int, when: Predicate | None = None) -> None:
        if self._target.has_bulk_copies and not self._target.has_wgmma:
            fence_bulk_copies(self._code)
        super().release(stage, when)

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


class WeightRing(Ring):
    """A stage is one step of a tile. The warps that fill it take its strips in turn."""

    def __init__(self, tiling: Tiling, target: Target, shared: Int) -> None:
        start, barriers = shared + tiling.weights_offset, shared + tiling.weight_barriers_offset
        super().__init__(tiling, target, start, barriers, tiling.weight_stages, tiling.weight_fetchers * LANES)

    def address(self, stage: Int, strip: Int) -> Int:
        return self._start + strip * self._tiling.strip.stage_bytes + stage * self._tiling.weight_stage_bytes

    def fill(self, item: Item, expert: Int, copier: StripCopier) -> None:
        """Strips past the last row are left as they are. Nothing is written of their sums."""
        code, tiling, outputs = self._code, self._tiling, self._tiling.strip.outputs
        strips = ((code.number("n") - item.first_output + (outputs - 1)) // outputs).min(tiling.warps)
        first_byte = row_offset(expert, item.first_output)
        with code.repeat(item.first_step + item.steps, item.first_step) as step:
            stage = self._next_empty()
            with code.count(warp(code) - tiling.first_weight_fetcher, strips, tiling.weight_fetchers) as strip:
                place = Place(item.first_output, first_byte, step).rows_on(strip * outputs)
                copier.copy(self.address(stage, strip), place)
            self._full(stage).arrive_after_copies()
