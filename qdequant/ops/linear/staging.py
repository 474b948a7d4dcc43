"""The fused product's copies from global to shared memory, which run some steps ahead of the decoding."""

from qdequant.ops.linear.tiling import LANES, TILE_ROWS, VECTOR_BYTES, Tiling
from qdequant.ptx import Code, Int, Long, Predicate, Variable


class Stager:
    """Fills the stages in turn with a block's steps. Each warp copies whole rows, so its reads are contiguous."""

    def __init__(self, tiling: Tiling, shared: Int, weights: Long, first_row: Int, tiles: Int) -> None:
        self._tiling, self._code = tiling, shared.code
        self._shared, self._weights, self._first_row, self._tiles = shared, weights, first_row, tiles
        self._thread = self._code.special("tid.x")
        self._tile, self._pass_start, self._stage = (Variable(self._code.value(Int, 0)) for _ in range(3))

    def copy_table(self, table: Long, target: Int, nbytes: int) -> None:
        """Adds a copy to the next step's."""
        offset = self._thread * VECTOR_BYTES
        for start in range(0, nbytes, self._tiling.warps * LANES * VECTOR_BYTES):
            _copy(target + offset + start, table + offset.widen() + start, offset < nbytes - start)

    def start_next_step(self) -> None:
        """Past the last step this commits an empty group, so that `wait_for_step` always counts alike."""
        code, tiling = self._code, self._tiling
        tile, pass_start, stage = self._tile.get(), self._pass_start.get(), self._stage.get()
        row_bytes = code.parameter("row_bytes").low()
        with code.when(pass_start < row_bytes):
            for start in range(0, TILE_ROWS, tiling.warps):
                row_in_tile = self._thread // LANES + start
                # Rows past the end repeat the last one, and their sums are dropped.
                row = (tile * TILE_ROWS + (self._first_row + row_in_tile)).min(code.parameter("n").low() - 1)
                source = self._weights + row.times(row_bytes) + pass_start.widen()
                self._copy_row(stage + (self._shared + row_in_tile * tiling.row_pitch), source, row_bytes - pass_start)
        code.emit("cp.async.commit_group")

        same_pass = tile + 1 < self._tiles
        self._tile.set(same_pass.select(tile + 1, 0))
        self._pass_start.set(same_pass.select(pass_start, pass_start + tiling.pass_bytes))
        self._stage.set(next_stage(tiling, stage))

    def wait_for_step(self) -> None:
        """After this, the oldest step is there for all threads, and none still reads the stage before it."""
        self._code.emit(f"cp.async.wait_group {self._tiling.stages - 2}")
        self._code.barrier()

    def _copy_row(self, target: Int, source: Long, bytes_left: Int) -> None:
        code, tiling = self._code, self._tiling
        lane = self._thread % LANES
        is_skewed = tiling.alignment < VECTOR_BYTES
        if is_skewed:
            skew = source.low() % VECTOR_BYTES
            source, bytes_left = source - skew.widen(), bytes_left + skew
        lane_target, lane_source = target + lane * VECTOR_BYTES, source + (lane * VECTOR_BYTES).widen()
        copies = [
            (start * VECTOR_BYTES, lane < tiling.row_vectors - start if start + LANES > tiling.row_vectors else None)
            for start in range(0, tiling.row_vectors, LANES)
        ]

        is_inside = bytes_left >= tiling.row_vectors * VECTOR_BYTES
        if is_skewed:
            is_inside &= source >= self._weights
        with code.when(is_inside):
            for offset, wanted in copies:
                _copy(lane_target + offset, lane_source + offset, wanted)
        # Past the row's end the stage gets zeros, which decode to finite values in every format.
        with code.when(~is_inside):
            for offset, wanted in copies:
                size = (bytes_left - lane * VECTOR_BYTES - offset).clamp_signed(0, VECTOR_BYTES)
                if is_skewed and offset == 0:
                    wanted = (lane < tiling.row_vectors) & (lane_source >= self._weights)
                _copy(lane_target + offset, lane_source + offset, wanted, size)
            if is_skewed:
                self._copy_first_bytes(target + lane, source, bytes_left)

    def _copy_first_bytes(self, lane_target: Int, source: Long, bytes_left: Int) -> None:
        """The weights may begin inside a vector. A lane each takes its bytes, so that nothing before them is read."""
        code, lane = self._code, self._thread % LANES
        with code.when((source < self._weights) & (lane < VECTOR_BYTES)):
            address = source + lane.widen()
            exists = (address >= self._weights) & (lane < bytes_left)
            (byte,) = code.load("global.nc", address, 0, 1, exists)
            code.store("shared", lane_target, [exists.select(byte, 0)], 1)


def next_stage(tiling: Tiling, stage: Int) -> Int:
    """Stages go by their offset in shared memory."""
    following = stage + tiling.stage_bytes
    return (following < tiling.stages * tiling.stage_bytes).select(following, 0)


def _copy(target: Int, source: Long, wanted: Predicate | None, size: Int | None = None) -> None:
    """One vector, or its first `size` bytes and then zeros."""
    code: Code = target.code
    code.emit(
        f"cp.async.cg.shared.global [{target}], [{source}], {VECTOR_BYTES}{'' if size is None else f', {size}'}", wanted
    )
