"""The product of rounded rows with a slab, which is the same for all types. Blocks take the tiles in turn."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qdequant.dtypes import FLOAT_BYTES
from qdequant.ops.linear.epilogue import Epilogue, Sums
from qdequant.ops.linear.int8 import loops, panels
from qdequant.ops.linear.int8.panels import PANEL_SLOTS
from qdequant.ops.linear.int8.round_weights import scale_address
from qdequant.ops.linear.int8.tiling import MMA_HEIGHT, MMA_WIDTH, Tiling
from qdequant.ops.linear.low_rank import Sharing
from qdequant.ops.linear.module import SHARED, product_module
from qdequant.ops.linear.problem import Finish
from qdequant.ops.linear.strip import LANES_PER_ROW, lane, lane_quarter, lane_row, warp
from qdequant.ops.linear.tiles import items, workspace
from qdequant.ops.linear.tiles.items import RowGroup
from qdequant.ptx import LANES, VECTOR_BYTES, WORD_BYTES, Code, Float, Int, Long, Predicate, Target
from qdequant.ptx.pipeline import Barrier, Ring, copy_vector, let_next_kernel_start, wait_for_previous_kernel
from qdequant.sizes import ceil_div

_BAND_GROUPS = 16
"""So many groups go through the slab together, so that the tiles under way share both operands in the L2."""
_FETCHER_REGISTERS, _MOST_REGISTERS, _REGISTER_UNIT = 32, 232, 8
_ALL_REGISTERS = 65536
_LINE_BYTES = 128
_SUMS_AT_ONCE = 16
"""So many of a lane's sums have their loads under way together. More are no faster, and make `mma` spill."""


class IntegerKernel(NamedTuple):
    tiling: Tiling
    finish: Finish
    with_experts: bool
    is_aligned: bool
    """Whether each lane's neighbouring results are a whole vector."""

    @property
    def target(self) -> Target:
        return self.tiling.target

    def module_text(self) -> str:
        code, tiling = Code(), self.tiling
        _IntegerKernelWriter(code, self).write()
        title = f"tiles of {tiling.height} by {tiling.width} in int8"
        return product_module(title, tiling.target, code, tiling.threads, finish=self.finish)


def lane_outputs(finish: Finish) -> int:
    return VECTOR_BYTES // FLOAT_BYTES[finish.out]


class _Tile(NamedTuple):
    group: RowGroup
    first_x_slot: Int
    first_slot: Int
    """Within its expert's part of the slab."""

    @property
    def first_slab_slot(self) -> Int:
        return self.group.expert.matrix * self.first_slot.code.number("slab_slots") + self.first_slot


class _Row(NamedTuple):
    """One of a lane's rows of the result."""

    number: Int
    exists: Predicate
    scale: Float


class _IntegerKernelWriter:
    def __init__(self, code: Code, kernel: IntegerKernel) -> None:
        self._code, self._kernel, self._tiling, tiling = code, kernel, kernel.tiling, kernel.tiling
        target, barriers = tiling.target, code.value(Int, SHARED) + tiling.barriers_offset
        let_next_kernel_start(code, target)
        fillers = 1 if target.has_bulk_copies else tiling.fetching_threads
        fences = target.has_bulk_copies and not target.has_wgmma
        self._ring = Ring(target, barriers, tiling.stages, fillers, tiling.warps, fences)
        code.barrier()
        wait_for_previous_kernel(code, target)

    def write(self) -> None:
        code, tiling, target = self._code, self._tiling, self._tiling.target
        with code.when(warp(code) >= tiling.warps):
            if target.has_wgmma:
                code.emit(f"setmaxnreg.dec.sync.aligned.u32 {_FETCHER_REGISTERS}")
                code.exit(warp(code) >= tiling.warps + 1)
            with self._each_tile() as tile:
                self._fetch(tile)
            code.emit("cp.async.wait_all")
            code.exit()
        if target.has_wgmma:
            share = (_ALL_REGISTERS // LANES - tiling.fetchers * _FETCHER_REGISTERS) // tiling.warps
            registers = min(share // _REGISTER_UNIT * _REGISTER_UNIT, _MOST_REGISTERS)
            code.emit(f"setmaxnreg.inc.sync.aligned.u32 {registers}")
        with self._each_tile() as tile:
            first_row, _ = loops.corner_of_warp(code, tiling)
            rows = [self._row(tile, first_row + lane_row(code) + at) for at in range(0, tiling.warp_height, MMA_WIDTH)]
            self._write_results(tile, rows, loops.multiply(code, tiling, self._ring))

    @contextlib.contextmanager
    def _each_tile(self) -> Iterator[_Tile]:
        code, tiling, with_experts = self._code, self._tiling, self._kernel.with_experts
        groups, tiles = items.count_groups(code, with_experts), code.number("tiles")
        with code.count(code.special("ctaid.x"), groups * tiles, code.special("nctaid.x")) as number:
            first_group = number // (tiles * _BAND_GROUPS) * _BAND_GROUPS
            in_band, band_groups = number - first_group * tiles, (groups - first_group).min(_BAND_GROUPS)
            tile = in_band // band_groups
            group = first_group + in_band - tile * band_groups
            yield _Tile(
                items.find_group(tiling.height, group, with_experts), group * tiling.height, tile * tiling.width
            )

    def _fetch(self, tile: _Tile) -> None:
        code, tiling = self._code, self._tiling
        x = workspace.start_of(code, "chunks") + panels.panel_offset(tile.first_x_slot // PANEL_SLOTS).widen()
        weights = code.pointer("slab") + panels.panel_offset(tile.first_slab_slot // PANEL_SLOTS).widen()
        with code.repeat(loops.count_chunks(code, tiling)) as chunk:
            stage, full = self._ring.next_empty()
            sources = [
                first + (panels.panel_offset(code.value(Int, panel)) + chunk * tiling.chunk_bytes).widen()
                for first, slots in ((x, tiling.height), (weights, tiling.width))
                for panel in range(slots // PANEL_SLOTS)
            ]
            self._copy(code.value(Int, SHARED) + stage * tiling.stage_bytes, sources, full)
            if self._kernel.finish.add and not self._kernel.with_experts:
                self._prefetch_residual(tile, self._kernel.finish.add, loops.count_chunks(code, tiling) - chunk)

    def _prefetch_residual(self, tile: _Tile, dtype: str, chunks_left: Int) -> None:
        """Brings the tile of `add` into the L2 along with the last chunks, a line for each thread and chunk."""
        code, tiling, size = self._code, self._tiling, FLOAT_BYTES[dtype]
        matrices, threads = 1 + self._kernel.finish.has_gate_weights, tiling.fetching_threads
        row_lines = ceil_div(tiling.width // matrices * size, _LINE_BYTES)
        line = (chunks_left - 1) * threads + code.special("tid.x") - tiling.warps * LANES
        column = code.number("first_output") + tile.first_slot // matrices + line % row_lines * (_LINE_BYTES // size)
        index = (tile.first_x_slot + line // row_lines).times(code.number("n")) + column.widen()
        exists = (line // row_lines < tile.group.rows) & (column < code.number("n"))
        code.emit(f"prefetch.global.L2 [{code.pointer('add') + index * size}]", exists)

    def _copy(self, stage: Int, chunks: Sequence[Long], full: Barrier) -> None:
        code, tiling = self._code, self._tiling
        if tiling.target.has_bulk_copies:
            code.warp_barrier()  # a lane that fell a lap behind would wait for the wrong phase
            full.arrive_expecting(tiling.stage_bytes, lane(code).equals(0))
            code.warp_barrier()
            with code.when(code.elect_one_lane()):
                for i, chunk in enumerate(chunks):
                    full.copy_in_bulk(stage + i * tiling.chunk_bytes, chunk, tiling.chunk_bytes, None)
            return
        own = (code.special("tid.x") - tiling.warps * LANES) * VECTOR_BYTES
        for i, chunk in enumerate(chunks):
            for at in range(0, tiling.chunk_bytes, tiling.fetching_threads * VECTOR_BYTES):
                copy_vector(stage + own + (i * tiling.chunk_bytes + at), chunk + own.widen() + at)
        full.arrive_after_copies()

    def _row(self, tile: _Tile, in_group: Int) -> _Row:
        code, slot, exists = self._code, tile.first_x_slot + in_group, in_group < tile.group.rows
        (scale,) = code.load_or_zero("global", workspace.word_address("scales", slot), 0, WORD_BYTES, exists)
        if not self._kernel.with_experts:
            return _Row(slot, exists, scale.as_float())
        (number,) = code.load_or_zero("global", workspace.word_address("rows", slot), 0, WORD_BYTES, exists)
        return _Row(number, exists, tile.group.expert.nan_if_missing(scale.as_float()))

    def _write_results(self, tile: _Tile, rows: Sequence[_Row], sums: Sequence[Sequence[Int]]) -> None:
        """A run is a lane's sums for one vector of a row. Some runs' loads come first, so that they overlap."""
        code, finish, outputs = self._code, self._kernel.finish, lane_outputs(self._kernel.finish)
        run = outputs * (1 + finish.has_gate_weights)
        own = loops.corner_of_warp(code, self._tiling)[1] + lane_quarter(code) * run
        first_column = code.number("first_output") + (tile.first_slot + own) // (run // outputs)
        scales, finished = scale_address(tile.first_slab_slot + own), []
        for first in range(0, self._tiling.warp_width // LANES_PER_ROW, run):
            column = first_column + first // run * outputs * LANES_PER_ROW
            epilogue = Epilogue(
                finish, tile.group.expert.matrix, column, outputs, self._kernel.is_aligned, Sharing.ROWS
            )
            factors = _load_floats(scales, first * LANES_PER_ROW, run)
            expanded = epilogue.expanded([Sums(row.number, row.exists, ()) for row in rows])
            for i, row in enumerate(rows):
                half, own_sums = i % (MMA_HEIGHT // MMA_WIDTH), sums[i // 2]
                integers = [own_sums[at // 2 * 4 + half * 2 + at % 2] for at in range(first, first + run)]
                values = [
                    total.to_float() * factor * row.scale for total, factor in zip(integers, factors, strict=True)
                ]
                scaled = expanded[i]._replace(values=values)
                finished.append((epilogue, scaled, epilogue.results(scaled)))
            if len(finished) * run >= _SUMS_AT_ONCE or (first + run) * LANES_PER_ROW == self._tiling.warp_width:
                for epilogue, scaled, results in finished:
                    epilogue.store(scaled, results)
                finished.clear()


def _load_floats(address: Long, first: int, count: int) -> list[Float]:
    offsets = range(first * WORD_BYTES, (first + count) * WORD_BYTES, VECTOR_BYTES)
    return [word.as_float() for at in offsets for word in address.code.load("global", address, at, VECTOR_BYTES)]
