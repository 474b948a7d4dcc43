"""The skeleton that turns any format into a product with groups of rows, which never writes the weights out."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from qdequant.ops import code_book
from qdequant.ops.linear import halves
from qdequant.ops.linear.epilogue import Epilogue
from qdequant.ops.linear.module import SHARED, product_module
from qdequant.ops.linear.problem import Finish
from qdequant.ops.linear.strip import lane, lane_row, warp
from qdequant.ops.linear.tiles.activations import XRing
from qdequant.ops.linear.tiles.decode import RowDecoder
from qdequant.ops.linear.tiles.items import Group, Item, count_items, find_group, find_item
from qdequant.ops.linear.tiles.loops import multiply_by_mma, multiply_by_wgmma
from qdequant.ops.linear.tiles.results import Slots, merge_splits
from qdequant.ops.linear.tiles.tiling import PRODUCER_REGISTERS, Tiling
from qdequant.ops.linear.weights import Place, WeightStream, row_offset, weight_arrays
from qdequant.ptx import Code, Float, Int, Memory, Predicate, Target, Variable
from qdequant.ptx.pipeline import let_next_kernel_start, prefetch_to_l2, wait_for_previous_kernel


class TileKernel(NamedTuple):
    target: Target
    tiling: Tiling
    is_x_scaled: bool
    finish: Finish
    stores_pairs: bool
    with_experts: bool

    def module_text(self) -> str:
        return _write_module(self)


@functools.cache
def _write_module(kernel: TileKernel) -> str:
    code, tiling = Code(), kernel.tiling
    _Writer(code, kernel).write()
    title = f"groups of {tiling.height} rows times {tiling.strip.format.name}"
    return product_module(title, kernel.target, code, tiling.threads, tiling.resident_blocks, tiling.strip.format)


class _Writer:
    def __init__(self, code: Code, kernel: TileKernel) -> None:
        self._code, self._kernel, self._tiling, self._strip = code, kernel, kernel.tiling, kernel.tiling.strip
        self._shared, self._first_item = code.value(Int, SHARED), code.special("ctaid.x")

    def write(self) -> None:
        code, kernel, tiling = self._code, self._kernel, self._tiling
        let_next_kernel_start(code, kernel.target)
        multiplies = warp(code) < tiling.warps
        if kernel.target.has_dependent_launch and not kernel.with_experts:
            with code.when(multiplies):
                self._prefetch(find_item(tiling, self._first_item))
        book = code_book.in_shared_memory(self._strip.format, self._shared + tiling.code_book_offset, tiling.threads)
        ring = XRing(tiling, kernel.target, self._shared)
        code.barrier()

        wait_for_previous_kernel(code, kernel.target)
        items = count_items(code, kernel.with_experts)
        code.exit(self._first_item >= items)
        with code.when(~multiplies):
            self._fetch_x(ring, items)
            code.exit()
        if tiling.moves_registers:
            code.emit(f"setmaxnreg.inc.sync.aligned.u32 {tiling.registers}")
        self._multiply_items(ring, book, items)

    def _prefetch(self, item: Item) -> None:
        """Each lane asks for the beginning of one of the warp's rows."""
        code, step_bytes = self._code, self._strip.step_bytes
        row, start = item.first_output + lane(code), item.first_step * step_bytes
        nbytes = (item.steps * step_bytes).min(code.number("row_bytes") - start).min(code.number("prefetch_bytes"))
        with code.when((lane(code) < self._tiling.warp_outputs) & (row < code.number("n"))):
            for array in weight_arrays(code, self._strip):
                prefetch_to_l2(array + row_offset(code.value(Int, 0), row) + start.widen(), nbytes)

    def _fetch_x(self, ring: XRing, items: Int) -> None:
        code, tiling = self._code, self._tiling
        if tiling.moves_registers:
            code.emit(f"setmaxnreg.dec.sync.aligned.u32 {PRODUCER_REGISTERS}")
            code.exit(warp(code) >= tiling.warps + 1)
        with code.repeat(items, self._first_item, code.special("nctaid.x")) as number:
            ring.fill(find_item(tiling, number))
        if not self._kernel.target.has_bulk_copies:
            code.emit("cp.async.wait_all")

    def _multiply_items(self, ring: XRing, book: Memory, items: Int) -> None:
        code, tiling, blocks = self._code, self._tiling, self._code.special("nctaid.x")
        own_ring = self._shared + tiling.rings_offset + warp(code) * tiling.ring_bytes
        stream = WeightStream(self._strip, tiling.strips, tiling.weight_stages, own_ring)
        self._start_item(stream, self._first_item)
        with code.repeat(items, self._first_item, blocks) as number:
            item, group = self._find(number)
            decoders = [RowDecoder(self._strip, book) for _ in range(2 * tiling.strips)]
            sums = [[Variable(code.value(Float, 0)) for _ in range(tiling.height // 2)] for _ in range(tiling.strips)]
            first = _first_place(item, group)
            with code.repeat(item.steps) as turn:
                ahead = functools.partial(_later, first, turn + (tiling.weight_stages - 1), item.steps)
                rows = stream.advance(_later(first, turn, item.steps)[0], ahead)
                self._multiply_step(ring, decoders, rows, sums)
            with code.when(number + blocks < items):  # its weights then arrive while these results are written
                self._start_item(stream, number + blocks)
            self._conclude(number, decoders, sums)

    def _find(self, number: Int) -> tuple[Item, Group]:
        item = find_item(self._tiling, number)
        return item, find_group(self._tiling, item.group, self._kernel.with_experts)

    def _start_item(self, stream: WeightStream, number: Int) -> None:
        (item, group), turns = self._find(number), Variable(self._code.value(Int, 0))
        first = _first_place(item, group)

        def upcoming() -> tuple[Place, Predicate]:
            turn = turns.get()
            turns.set(turn + 1)
            return _later(first, turn, item.steps)

        stream.start(upcoming)

    def _multiply_step(
        self, ring: XRing, decoders: list[RowDecoder], rows: list[Memory], sums: list[list[Variable[Float]]]
    ) -> None:
        if decoders[0].needs_factor:
            self._make_room(decoders, rows, sums)
        factors, positions = [decoder.factor() for decoder in decoders], self._strip.positions(self._code)

        def decode(slab: int) -> list[list[Int]]:
            pairs = [d.pairs(row, positions[slab], f) for d, row, f in zip(decoders, rows, factors, strict=True)]
            return list(map(halves.fragment, pairs[::2], pairs[1::2]))

        multiply = multiply_by_wgmma if self._kernel.target.has_wgmma else multiply_by_mma
        multiply(self._tiling, ring, decode, [[total.register for total in strip_sums] for strip_sums in sums])

    def _make_room(self, decoders: list[RowDecoder], rows: list[Memory], sums: list[list[Variable[Float]]]) -> None:
        sizes = [(decoder, decoder.largest(row)) for decoder, row in zip(decoders, rows, strict=True)]
        overflows = functools.reduce(Predicate.__or__, (decoder.overflows(size) for decoder, size in sizes))
        with self._code.when(overflows.in_any_lane()):
            _scale_rows(sums, [decoder.make_room(size) for decoder, size in sizes])

    def _conclude(self, number: Int, decoders: list[RowDecoder], sums: list[list[Variable[Float]]]) -> None:
        code, kernel, strip = self._code, self._kernel, self._strip
        item, group = self._find(number)
        slots = Slots(self._tiling.height, item.group, group.rows, kernel.with_experts, kernel.is_x_scaled)
        x_unit = 2.0**-halves.TOP_EXPONENT if kernel.is_x_scaled else 1.0
        _scale_rows(sums, [group.expert.nan_if_missing(decoder.restoring_factor(x_unit)) for decoder in decoders])
        with code.when(merge_splits(self._tiling, number, [total for strip_sums in sums for total in strip_sums])):
            first = item.first_output + lane_row(code) * strip.lane_outputs
            epilogues = [
                Epilogue(kernel.finish, group.expert.matrix, first + i * strip.outputs, kernel.stores_pairs)
                for i in range(len(sums))
            ]
            slots.write(epilogues, [[total.get() for total in strip_sums] for strip_sums in sums])


def _first_place(item: Item, group: Group) -> Place:
    return Place(item.first_output, row_offset(group.expert.matrix, item.first_output), item.first_step)


def _later(first: Place, turn: Int, turns: Int) -> tuple[Place, Predicate]:
    return first._replace(step=first.step + turn), turn < turns


def _scale_rows(sums: Sequence[Sequence[Variable[Float]]], factors: Sequence[Float]) -> None:
    """`factors` are for the upper and the lower row of each strip."""
    for strip, strip_sums in enumerate(sums):
        for i, total in enumerate(strip_sums):
            total.set(total.get() * factors[2 * strip + i // 2 % 2])
