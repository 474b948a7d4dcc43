"""The fused product's copies from global to shared memory, which run one step ahead of the decoding."""

from qdequant.ops.linear.tiling import TILE_ROWS, Tiling
from qdequant.ptx import VECTOR_BYTES, Int, Long, Predicate, Variable


class Prefetcher:
    """Fills the two stages in turn with a block's steps. Neighbouring threads copy neighbouring vectors of a row."""

    def __init__(self, tiling: Tiling, shared: Int, weights: Long, first_row: Int, tiles: Int) -> None:
        self._tiling, self._code = tiling, shared.code
        self._shared, self._weights, self._first_row, self._tiles = shared, weights, first_row, tiles
        self._row_threads = tiling.threads // TILE_ROWS
        self._thread = self._code.special("tid.x")
        self._tile, self._pass_start, self._stage = (Variable(self._code.value(Int, 0)) for _ in range(3))
        self._start_copies(self._stage.get())

    def copy_table(self, table: Long, target: Int, nbytes: int) -> None:
        """Arrives with the first step."""
        offset = self._thread * VECTOR_BYTES
        for start in range(0, nbytes, self._tiling.threads * VECTOR_BYTES):
            _copy(target + offset + start, table + offset.widen() + start, offset < nbytes - start)

    def next_step(self) -> Int:
        """Waits for a step, starts on the one after it, and returns the offset of the stage that is ready."""
        self._code.emit("cp.async.wait_all")
        self._code.barrier()  # after which no thread still reads the other stage
        ready = self._stage.get()
        self._stage.set(other := ready ^ self._tiling.stage_bytes)
        self._start_copies(other)
        return ready

    def _start_copies(self, stage: Int) -> None:
        code, tiling = self._code, self._tiling
        tile, pass_start, row_bytes = self._tile.get(), self._pass_start.get(), code.parameter("row_bytes").low()
        with code.when(pass_start < row_bytes):
            row_in_tile = self._thread // self._row_threads
            # Rows past the end repeat the last one, and their sums are dropped.
            row = (tile * TILE_ROWS + (self._first_row + row_in_tile)).min(code.parameter("n").low() - 1)
            source = self._weights + row.times(row_bytes) + pass_start.widen()
            self._copy_row(stage + (self._shared + row_in_tile * tiling.row_pitch), source, row_bytes - pass_start)
        same_pass = tile + 1 < self._tiles
        self._tile.set(same_pass.select(tile + 1, 0))
        self._pass_start.set(same_pass.select(pass_start, pass_start + tiling.pass_bytes))

    def _copy_row(self, target: Int, source: Long, bytes_left: Int) -> None:
        code, vectors = self._code, self._tiling.row_vectors
        is_skewed = self._tiling.alignment < VECTOR_BYTES
        if is_skewed:
            skew = source.low() % VECTOR_BYTES
            source, bytes_left = source - skew.widen(), bytes_left + skew
        own = self._thread % self._row_threads * VECTOR_BYTES
        own_target, own_source = target + own, source + own.widen()
        stride, end = self._row_threads * VECTOR_BYTES, vectors * VECTOR_BYTES
        copies = [(offset, own < end - offset if offset + stride > end else None) for offset in range(0, end, stride)]

        is_inside = bytes_left >= end
        if is_skewed:
            is_inside &= source >= self._weights
        with code.when(is_inside):
            for offset, wanted in copies:
                _copy(own_target + offset, own_source + offset, wanted)
        # Past the row's end the stage gets zeros, which decode to finite values in every format.
        with code.when(~is_inside):
            cuts = self._bounds() if is_skewed else ()
            for offset, wanted in copies:
                for cut in cuts:
                    is_whole = cut - (own_source + offset + 1) >= VECTOR_BYTES - 1  # unsigned, so also if before
                    wanted = is_whole if wanted is None else wanted & is_whole
                size = (bytes_left - own - offset).clamp_signed(0, VECTOR_BYTES)
                _copy(own_target + offset, own_source + offset, wanted, size)
            for cut in cuts:
                with code.when((cut.low() % VECTOR_BYTES >= 1) & (cut - source < end)):
                    start = (cut - source).low() // VECTOR_BYTES * VECTOR_BYTES
                    self._copy_bytewise(target, source, start, bytes_left)

    def _bounds(self) -> tuple[Long, Long]:
        """Where the weights begin and end. A vector that is cut there must not be read, even in part."""
        return self._weights, self._weights + self._code.parameter("n") * self._code.parameter("row_bytes")

    def _copy_bytewise(self, target: Int, source: Long, start: Int, bytes_left: Int) -> None:
        """The row's vector at offset `start`."""
        for first in range(0, VECTOR_BYTES, self._row_threads):
            offset = start + self._thread % self._row_threads + first
            address = source + offset.widen()
            exists = (address >= self._weights) & (offset < bytes_left)
            (byte,) = self._code.load("global.nc", address, 0, 1, exists)
            self._code.store("shared", target + offset, [exists.select(byte, 0)], 1)


def _copy(target: Int, source: Long, wanted: Predicate | None, size: Int | None = None) -> None:
    """One vector, or its first `size` bytes and then zeros."""
    operands = f"[{target}], [{source}], {VECTOR_BYTES}" + ("" if size is None else f", {size}")
    target.code.emit(f"cp.async.cg.shared.global.L2::128B {operands}", wanted)
