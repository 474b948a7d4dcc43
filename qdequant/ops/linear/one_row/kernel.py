"""The skeleton that turns any format into a product with one row, which never writes the weights out."""

import functools
from typing import NamedTuple

from qdequant.dtypes import FLOAT_BYTES
from qdequant.formats import BlockFormat
from qdequant.ops import code_book
from qdequant.ops.linear import picks
from qdequant.ops.linear.epilogue import Epilogue, Sums
from qdequant.ops.linear.module import SHARED, product_module
from qdequant.ops.linear.one_row import fetch
from qdequant.ops.linear.one_row.products import LANE_VALUES, CodeProduct, PlainProduct, Product
from qdequant.ops.linear.one_row.tiling import WARP_SUMS_BYTES, X_BYTES, RowTiling
from qdequant.ops.linear.problem import Finish
from qdequant.ops.linear.strip import HALF_ROWS, lane, lane_quarter, lane_row, warp
from qdequant.ops.linear.weights import Place, own_rows, row_offset
from qdequant.ptx import VECTOR_BYTES, WORD_BYTES, Code, Float, Int, Predicate, Target, Variable
from qdequant.ptx.pipeline import Ring, let_next_kernel_start, wait_for_previous_kernel


class RowKernel(NamedTuple):
    target: Target
    tiling: RowTiling
    dtype: str
    finish: Finish
    with_experts: bool
    pick_weights: str | None

    def module_text(self) -> str:
        return _write_module(self)


@functools.cache
def _write_module(kernel: RowKernel) -> str:
    code, tiling = Code(), kernel.tiling
    _Writer(code, kernel).write()
    title = f"one row of {kernel.dtype} times {tiling.strip.format.name}"
    return product_module(title, kernel.target, code, tiling.threads, tiling.resident_blocks, tiling.strip.format)


class _Writer:
    def __init__(self, code: Code, kernel: RowKernel) -> None:
        """Writes all that needs no array, which may thus run while the previous kernel does."""
        self._code, self._kernel, self._tiling, self._strip = code, kernel, kernel.tiling, kernel.tiling.strip
        target, tiling, shared = kernel.target, kernel.tiling, code.value(Int, SHARED)
        if not tiling.late:
            let_next_kernel_start(code, target)
        # Neighbouring blocks have the same strips, which share their way through the L2 if the experts are the same.
        block, rows = code.special("ctaid.x"), code.number("rows")
        self._row, number = block % rows, block // rows
        fewest, longer = code.number("fewest_strips"), code.number("longer_blocks")
        self._first_output = (number * fewest + number.min(longer)) * self._strip.outputs
        self._strips = (number < longer).select(fewest + 1, fewest)
        if target.has_dependent_launch and not kernel.with_experts:
            self._prefetch()
        self._book = code_book.in_shared_memory(self._strip.format, shared + tiling.code_book_offset, tiling.threads)
        barriers, arrivals = shared + tiling.barriers_offset, fetch.count_arrivals(target)
        self._ring = Ring(target, barriers, tiling.stages, arrivals, tiling.warps, target.has_bulk_copies)
        self._shared, x_row = shared, picks.x_row_of(self._row, kernel.with_experts)
        self._x = code.pointer("x") + x_row.times(code.number("k")) * FLOAT_BYTES[kernel.dtype]
        code.barrier()

    def write(self) -> None:
        code, kernel = self._code, self._kernel
        wait_for_previous_kernel(code, kernel.target)
        expert = picks.expert_of(self._row) if kernel.with_experts else picks.Expert(code.value(Int, 0))
        if kernel.pick_weights:
            code.exit(picks.is_skipped(picks.pick_weight_of(self._row, kernel.pick_weights)))
        with code.when(warp(code) >= self._tiling.warps):
            self._fetch(expert.matrix)
            if self._tiling.late:
                let_next_kernel_start(code, kernel.target)
        with code.when(warp(code) < self._tiling.warps):
            if self._tiling.late == 2:
                let_next_kernel_start(code, kernel.target)
            self._multiply(expert.matrix)
        code.barrier()
        self._write_results(expert)

    def _place(self, expert: Int, strip_number: Int, step: Int) -> Place:
        first = Place(self._first_output, row_offset(expert, self._first_output), step)
        return first.rows_on(strip_number * self._strip.outputs)

    def _prefetch(self) -> None:
        """The first stages, one to a warp."""
        code = self._code
        with code.count(warp(code), code.number("prefetched"), self._tiling.warps + 1) as stage:
            step = stage // self._strips * self._strip.stage_steps
            with code.when(step < code.number("steps")):
                fetch.prefetch(self._strip, self._place(code.value(Int, 0), stage % self._strips, step))

    def _fetch(self, expert: Int) -> None:
        code, strip = self._code, self._strip
        with code.repeat(code.number("steps"), stride=strip.stage_steps) as step, code.repeat(self._strips) as number:
            stage, full = self._ring.next_empty()
            address = self._shared + stage * strip.stage_bytes
            fetch.fill(strip, self._kernel.target, address, self._place(expert, number, step), full)

    def _multiply(self, expert: Int) -> None:
        """A warp that has no step in the last pass only lets the stages go by."""
        code, strip, tiling, own = self._code, self._strip, self._tiling, warp(self._code)
        product_type: type[Product] = CodeProduct if isinstance(strip.format, BlockFormat) else PlainProduct
        staging, own_start = self._shared + tiling.x_offset + own * X_BYTES, self._shared + own * strip.step_bytes
        x = [Variable(word) for word in self._load_x(own)]
        with code.repeat(code.number("steps"), stride=strip.stage_steps) as first_step:
            step = first_step + own
            with code.when(step >= code.number("steps")), code.repeat(self._strips):
                self._ring.release(self._ring.acquire())
            with code.when(step < code.number("steps")):
                product = product_type(strip, self._kernel.dtype, [word.get() for word in x], staging, step)
                for variable, word in zip(x, self._load_x(step + strip.stage_steps), strict=True):
                    variable.set(word)
                with code.repeat(self._strips) as number:
                    stage = self._ring.acquire()
                    place = self._place(expert, number, first_step)
                    sums = product.multiply(own_rows(strip, own_start + stage * strip.stage_bytes, place), self._book)
                    self._ring.release(stage)
                    self._accumulate(number, first_step >= 1, *sums)

    def _load_x(self, step: Int) -> list[Int]:
        """Zeros past the last column."""
        code, size = self._code, FLOAT_BYTES[self._kernel.dtype]
        column = step * self._strip.step_values + lane(code) * LANE_VALUES % self._strip.step_values
        address, exists = self._x + column.times(size), column < code.number("k")
        offsets = range(0, LANE_VALUES * size, VECTOR_BYTES)
        return [word for at in offsets for word in code.load_or_zero("global", address, at, VECTOR_BYTES, exists)]

    def _accumulate(self, strip_number: Int, is_later_pass: Predicate, upper: Float, lower: Float) -> None:
        """Sums over a row's four lanes. Lane 4g then adds to the warp's upper sum g, and lane 4g + 1 to the lower."""
        code, quarter, tiling = self._code, lane_quarter(self._code), self._tiling
        own = warp(code) * WARP_SUMS_BYTES + (lane_row(code) * 2 + quarter % 2) * WORD_BYTES
        address = self._shared + tiling.sums_offset + own + strip_number * tiling.strip_sums_bytes
        (earlier,) = code.load_or_zero("shared", address, 0, WORD_BYTES, is_later_pass & (quarter < 2))
        keeps_upper = (quarter % 2).equals(0)
        total = keeps_upper.select(upper, lower) + keeps_upper.select(lower, upper).shuffle("bfly", 1)
        total += total.shuffle("bfly", 2)
        code.store("shared", address, [total + earlier.as_float()], WORD_BYTES, quarter < 2)

    def _write_results(self, expert: picks.Expert) -> None:
        """A thread adds up the warps' sums of one upper and lower row, in a fixed order."""
        code, tiling, pair_bytes = self._code, self._tiling, 2 * WORD_BYTES
        with code.count(code.special("tid.x"), self._strips * HALF_ROWS, tiling.threads) as pair:
            own = pair // HALF_ROWS * tiling.strip_sums_bytes + pair % HALF_ROWS * pair_bytes
            address = self._shared + tiling.sums_offset + own
            shares = [code.load("shared", address, i * WARP_SUMS_BYTES, pair_bytes) for i in range(tiling.warps)]
            upper, lower = (
                expert.nan_if_missing(functools.reduce(Float.__add__, (word.as_float() for word in words)))
                for words in zip(*shares, strict=True)
            )
            column = self._first_output + pair * self._strip.lane_outputs
            epilogue = Epilogue(self._kernel.finish, expert.matrix, column, stores_pairs=False)
            epilogue.write([Sums(self._row, column < code.number("n"), upper, lower)])
