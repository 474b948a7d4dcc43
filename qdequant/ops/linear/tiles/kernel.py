"""The skeleton that turns any format into a product with groups of rows, which never writes the weights out."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from qdequant.ops import code_book
from qdequant.ops.linear import halves, merge
from qdequant.ops.linear.decode import RowDecoder
from qdequant.ops.linear.epilogue import Epilogue, Sums
from qdequant.ops.linear.low_rank import Sharing
from qdequant.ops.linear.module import SHARED, product_module
from qdequant.ops.linear.problem import Finish
from qdequant.ops.linear.strip import lane, lane_row, warp
from qdequant.ops.linear.tiles import items
from qdequant.ops.linear.tiles.copier import StripCopier
from qdequant.ops.linear.tiles.items import Item, RowGroup
from qdequant.ops.linear.tiles.loops import Loop, MmaLoop, WgmmaLoop
from qdequant.ops.linear.tiles.rings import WeightRing, XRing
from qdequant.ops.linear.tiles.slots import Slots
from qdequant.ops.linear.tiles.tiling import FETCHER_REGISTERS, Tiling
from qdequant.ops.linear.weights import StripPosition, own_rows, own_starts, row_offset, weight_arrays
from qdequant.ptx import LANES, Code, Float, Int, Memory, Target, Variable
from qdequant.ptx.pipeline import let_next_kernel_start, prefetch_to_l2


class TileKernel(NamedTuple):
    target: Target
    tiling: Tiling
    is_x_scaled: bool
    with_experts: bool
    finish: Finish | None
    """None if tiles are shared, so that the sums are left for merging."""
    stores_pairs: bool
    is_pooled: bool = False

    def module_text(self) -> str:
        code, tiling = Code(), self.tiling
        _TileKernelWriter(code, self).write()
        title = f"groups of {tiling.height} rows times {tiling.strip.format.name}"
        threads, blocks = tiling.threads, tiling.resident_blocks
        return product_module(title, self.target, code, threads, blocks, tiling.strip.format, self.finish)


class _TileKernelWriter:
    def __init__(self, code: Code, kernel: TileKernel) -> None:
        self._code, self._kernel, self._tiling, self._strip = code, kernel, kernel.tiling, kernel.tiling.strip
        target, tiling, shared = kernel.target, kernel.tiling, code.value(Int, SHARED)
        let_next_kernel_start(code, target)
        if target.has_dependent_launch and not kernel.with_experts:
            self._prefetch(items.item_at(tiling, items.first_position(code)))
        self._shared = shared
        self._weights, self._x = WeightRing(tiling, target, shared), XRing(tiling, target, shared)
        code.barrier()

    def write(self) -> None:
        code, tiling, role = self._code, self._tiling, warp(self._code)
        with code.when(role >= tiling.warps):
            if tiling.moves_registers:
                code.emit(f"setmaxnreg.dec.sync.aligned.u32 {FETCHER_REGISTERS}")
            with code.when(role < tiling.first_weight_fetcher), self._each_item() as item:
                self._x.fill(item)
            with code.when(role >= tiling.first_weight_fetcher):
                copier = StripCopier(code, self._strip)
                with self._each_item() as item:
                    self._weights.fill(item, self._matrix(self._group(item)), copier)
            code.emit("cp.async.wait_all")
            code.exit()
        if tiling.moves_registers:
            code.emit(f"setmaxnreg.inc.sync.aligned.u32 {tiling.registers}")
        book = self._shared + tiling.code_book_offset
        self._book = code_book.in_shared_memory(self._strip.format, book, tiling.warps * LANES)
        with self._each_item() as item:
            self._multiply(item, self._group(item))

    def _each_item(self) -> AbstractContextManager[Item]:
        return items.each_item(self._tiling, self._kernel.target, self._kernel.with_experts, self._code)

    def _group(self, item: Item) -> RowGroup:
        return items.find_group(self._tiling.height, item.group, self._kernel.with_experts)

    def _matrix(self, group: RowGroup) -> Int:
        matrix = group.expert.stored_at(self._kernel.is_pooled)
        return matrix.uniform() if self._kernel.is_pooled else matrix

    def _prefetch(self, item: Item) -> None:
        """Each lane asks for the beginning of one of its warp's rows."""
        code, strip, step_bytes = self._code, self._strip, self._strip.step_bytes
        row, start = item.first_output + warp(code) * strip.outputs + lane(code), item.first_step * step_bytes
        nbytes = (item.steps * step_bytes).min(code.number("row_bytes") - start).min(code.number("prefetched"))
        with code.when((warp(code) < self._tiling.warps) & (lane(code) < strip.outputs) & (row < code.number("n"))):
            for array in weight_arrays(code, self._strip):
                prefetch_to_l2(array + row_offset(code.value(Int, 0), row) + start.widen(), nbytes)

    def _multiply(self, item: Item, group: RowGroup) -> None:
        code, tiling, strip = self._code, self._tiling, self._strip
        first_output = item.first_output + warp(code) * strip.outputs
        first_byte = row_offset(self._matrix(group), first_output)
        decoders = [RowDecoder(strip, self._book, self._tiling.height) for _ in range(2)]
        sums = [Variable(code.value(Float, 0)) for _ in range(tiling.lane_sums)]
        loop_type: type[Loop] = WgmmaLoop if self._kernel.target.has_wgmma else MmaLoop
        loop = loop_type(tiling, self._x, [total.register for total in sums])
        with code.repeat(item.first_step + item.steps, item.first_step) as step:
            stage = self._weights.acquire()
            position = StripPosition(first_output, first_byte, step)
            rows = own_rows(strip, own_starts(strip, self._weights.address(stage, warp(code)), position))
            self._multiply_step(loop, list(zip(decoders, rows, strict=True)), sums)
            self._weights.release(stage)
        slots = Slots(tiling.height, item.group, group.rows, self._kernel.with_experts, self._kernel.is_x_scaled)
        loop.end()
        x_unit = 2.0**-halves.TOP_EXPONENT if self._kernel.is_x_scaled else 1.0
        _scale_rows(sums, [group.expert.nan_if_missing(decoder.restoring_factor(x_unit)) for decoder in decoders])
        slots.hand_over([total.get() for total in sums], self._writer(item, group, first_output))

    def _multiply_step(self, loop: Loop, rows: list[tuple[RowDecoder, Memory]], sums: list[Variable[Float]]) -> None:
        if rows[0][0].needs_factor:
            sizes = [(decoder, decoder.largest(row)) for decoder, row in rows]
            upper, lower = (decoder.overflows(size) for decoder, size in sizes)
            with self._code.when((upper | lower).in_any_lane()):
                ratios = [decoder.make_room(size) for decoder, size in sizes]
                loop.pause()
                _scale_rows(sums, ratios)
        pairs, positions = [decoder.pairs_of(row) for decoder, row in rows], self._strip.positions(self._code)
        loop.multiply(lambda slab: halves.fragment(*(decode(positions[slab]) for decode in pairs)))

    def _writer(self, item: Item, group: RowGroup, first_output: Int) -> Callable[[Sequence[Sums]], None]:
        finish, strip, own = self._kernel.finish, self._strip, lane_row(self._code)
        if finish is None:
            return functools.partial(merge.leave_sums, item.share, first_output // strip.lane_outputs + own)
        column, is_aligned = first_output + own * strip.lane_outputs, self._kernel.stores_pairs
        return Epilogue(finish, group.expert.matrix, column, strip.lane_outputs, is_aligned, Sharing.COLUMNS).write


def _scale_rows(sums: Sequence[Variable[Float]], factors: Sequence[Float]) -> None:
    """Multiplies the sums by `factors`, which has one for the upper row and one for the lower."""
    for i, total in enumerate(sums):
        total.set(total.get() * factors[i // 2 % 2])
