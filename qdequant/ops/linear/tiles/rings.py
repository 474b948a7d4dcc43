"""The two rings of stages through which some warps bring `x` and the weights to those that multiply."""

from qdequant.ops.linear.strip import lane, warp
from qdequant.ops.linear.tiles import workspace
from qdequant.ops.linear.tiles.copier import StripCopier
from qdequant.ops.linear.tiles.items import Item
from qdequant.ops.linear.tiles.tiling import Tiling
from qdequant.ops.linear.weights import StripPosition, row_offset
from qdequant.ptx import LANES, VECTOR_BYTES, Int, Long, Target
from qdequant.ptx.pipeline import Barrier, Ring, copy_vector

_COPIES_PER_TURN = 2


class XRing(Ring):
    """The stages of `x`, which one warp fills."""

    def __init__(self, tiling: Tiling, target: Target, shared: Int) -> None:
        fillers, fences = 1 if target.has_bulk_copies else LANES, target.has_bulk_copies and not target.has_wgmma
        super().__init__(target, shared + tiling.x_barriers_offset, tiling.x_stages, fillers, tiling.warps, fences)
        self._tiling, self._start = tiling, shared

    def address(self, stage: Int) -> Int:
        return self._start + stage * self._tiling.x_stage_bytes

    def fill(self, item: Item) -> None:
        code, tiling = self._code, self._tiling
        first_step = item.group.times(code.number("steps")) + item.first_step.widen()
        source = workspace.start_of(code, "chunks") + first_step * (tiling.step_chunks * tiling.chunk_bytes)
        with code.repeat(item.steps * (tiling.step_chunks // tiling.stage_chunks)) as number:
            self._copy(*self.next_empty(), source + number.times(tiling.x_stage_bytes))

    def _copy(self, stage: Int, full: Barrier, source: Long) -> None:
        code, nbytes, target = self._code, self._tiling.x_stage_bytes, self.address(stage)
        if self._target.has_bulk_copies:
            code.warp_barrier()  # a lane that fell a lap behind would wait for the wrong phase
            full.arrive_expecting(nbytes, lane(code).equals(0))
            full.copy_in_bulk(target, source, nbytes, lane(code).equals(0))
            return
        stride = LANES * VECTOR_BYTES
        with code.repeat(nbytes, lane(code) * VECTOR_BYTES, _COPIES_PER_TURN * stride) as at:
            for offset in range(0, _COPIES_PER_TURN * stride, stride):
                copy_vector(target + at + offset, source + at.widen() + offset)
        full.arrive_after_copies()


class WeightRing(Ring):
    """The stages of weights, each one step of a tile. The warps that fill a stage take its strips in turn."""

    def __init__(self, tiling: Tiling, target: Target, shared: Int) -> None:
        barriers, fillers = shared + tiling.weight_barriers_offset, tiling.weight_fetchers * LANES
        super().__init__(target, barriers, tiling.weight_stages, fillers, tiling.warps, fences=False)
        self._tiling, self._start = tiling, shared + tiling.weights_offset

    def address(self, stage: Int, strip: Int) -> Int:
        return self._start + strip * self._tiling.strip.stage_bytes + stage * self._tiling.weight_stage_bytes

    def fill(self, item: Item, expert: Int, copier: StripCopier) -> None:
        """Fetches the item's steps. Strips past the last row are left stale: their sums never reach the result."""
        code, tiling, outputs = self._code, self._tiling, self._tiling.strip.outputs
        strips = ((code.number("n") - item.first_output + (outputs - 1)) // outputs).min(tiling.warps)
        first_byte = row_offset(expert, item.first_output)
        with code.repeat(item.first_step + item.steps, item.first_step) as step:
            stage, full = self.next_empty()
            with code.count(warp(code) - tiling.first_weight_fetcher, strips, tiling.weight_fetchers) as strip:
                position = StripPosition(item.first_output, first_byte, step).rows_on(strip * outputs)
                copier.copy(self.address(stage, strip), position)
            full.arrive_after_copies()
