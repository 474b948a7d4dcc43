"""The skeleton that turns any format into a product with a few rows, which never writes the weights out."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from qdequant.dtypes import FLOAT_BYTES
from qdequant.formats import BlockFormat
from qdequant.ops import code_book
from qdequant.ops.linear import picks
from qdequant.ops.linear.epilogue import Epilogue, Sums
from qdequant.ops.linear.few_rows import fetch
from qdequant.ops.linear.few_rows.one_row import CodeProduct, PlainProduct
from qdequant.ops.linear.few_rows.several_rows import DecodedProduct
from qdequant.ops.linear.few_rows.step import Product, Rows
from qdequant.ops.linear.few_rows.tiling import PAIR_BYTES, RowTiling
from qdequant.ops.linear.module import SHARED, product_module
from qdequant.ops.linear.problem import Finish
from qdequant.ops.linear.strip import warp
from qdequant.ops.linear.weights import Place, own_rows, row_offset
from qdequant.ptx import Code, Float, Int, Target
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
    title = f"{tiling.height} rows of {kernel.dtype} times {tiling.strip.format.name}"
    return product_module(title, kernel.target, code, tiling.threads, tiling.resident_blocks, tiling.strip.format)


class _Writer:
    def __init__(self, code: Code, kernel: RowKernel) -> None:
        """Writes all that needs no array, which may thus run while the previous kernel does."""
        self._code, self._kernel, self._tiling, self._strip = code, kernel, kernel.tiling, kernel.tiling.strip
        target, tiling, shared = kernel.target, kernel.tiling, code.value(Int, SHARED)
        let_next_kernel_start(code, target)
        number, self._row = code.special("ctaid.x"), code.special("ctaid.y") * tiling.height
        fewest, longer = code.number("fewest_strips"), code.number("longer_blocks")
        self._first_output = (number * fewest + number.min(longer)) * self._strip.outputs
        self._strips = (number < longer).select(fewest + 1, fewest)
        if target.has_dependent_launch and not kernel.with_experts:
            self._prefetch()
        self._book = code_book.in_shared_memory(self._strip.format, shared + tiling.code_book_offset, tiling.threads)
        barriers, arrivals = shared + tiling.barriers_offset, fetch.count_arrivals(target)
        self._ring = Ring(target, barriers, tiling.stages, arrivals, tiling.warps, target.has_bulk_copies)
        self._shared, x_row = shared, picks.x_row_of(self._row, kernel.with_experts)
        x = code.pointer("x") + x_row.times(code.number("k")) * FLOAT_BYTES[kernel.dtype]
        self._x = Rows(x, code.number("rows") - self._row, kernel.dtype)
        code.barrier()

    def write(self) -> None:
        code, kernel = self._code, self._kernel
        wait_for_previous_kernel(code, kernel.target)
        expert = picks.expert_of(self._row) if kernel.with_experts else picks.Expert(code.value(Int, 0))
        if kernel.pick_weights:
            code.exit(picks.is_skipped(picks.pick_weight_of(self._row, kernel.pick_weights)))
        with code.when(warp(code) >= self._tiling.warps):
            self._fetch(expert.matrix)
        with code.when(warp(code) < self._tiling.warps):
            self._multiply(expert.matrix)
        code.barrier()
        self._write_results(expert)

    def _place(self, expert: Int, strip_number: Int, step: Int) -> Place:
        first = Place(self._first_output, row_offset(expert, self._first_output), step)
        return first.rows_on(strip_number * self._strip.outputs)

    def _each_pass(self) -> AbstractContextManager[Int]:
        """Gives its first step."""
        if self._tiling.has_one_pass:
            return nullcontext(self._code.value(Int, 0))
        return self._code.repeat(self._code.number("steps"), stride=self._tiling.warps)

    def _prefetch(self) -> None:
        """The first stages, one to a warp."""
        code = self._code
        with code.count(warp(code), code.number("prefetched"), self._tiling.warps + 1) as stage:
            step = stage // self._strips * self._strip.stage_steps
            with code.when(step < code.number("steps")):
                fetch.prefetch(self._strip, self._place(code.value(Int, 0), stage % self._strips, step))

    def _fetch(self, expert: Int) -> None:
        code, strip = self._code, self._strip
        with self._each_pass() as step, code.repeat(self._strips) as number:
            stage, full = self._ring.next_empty()
            address = self._shared + stage * strip.stage_bytes
            fetch.fill(strip, self._kernel.target, address, self._place(expert, number, step), full)

    def _multiply(self, expert: Int) -> None:
        """A warp that has no step in the last pass only lets the stages go by."""
        code, strip, tiling, own = self._code, self._strip, self._tiling, warp(self._code)
        staging = self._shared + tiling.x_offset + own * tiling.staging_bytes
        product = _product_type(tiling)(strip, tiling.height, self._x, own, staging, self._book)
        own_start = self._shared + own * strip.step_bytes
        own_sums = self._shared + tiling.sums_offset + own * (tiling.strip_pairs * PAIR_BYTES)
        with self._each_pass() as first_step:
            step = first_step + own
            with code.when(step >= code.number("steps")), code.repeat(self._strips):
                self._ring.release(self._ring.acquire())
            with code.when(step < code.number("steps")):
                product.take_up(step)
                with code.repeat(self._strips) as number:
                    stage = self._ring.acquire()
                    place = self._place(expert, number, first_step)
                    sums = product.multiply(own_rows(strip, own_start + stage * strip.stage_bytes, place))
                    self._ring.release(stage)
                    product.accumulate(sums, own_sums + number * tiling.strip_sums_bytes, first_step >= 1)

    def _write_results(self, expert: picks.Expert) -> None:
        """A thread adds up the warps' sums of one upper and lower row, in a fixed order."""
        code, tiling, pairs = self._code, self._tiling, self._tiling.strip_pairs
        with code.count(code.special("tid.x"), self._strips * pairs, tiling.threads) as pair:
            own = pair // pairs * tiling.strip_sums_bytes + pair % pairs * PAIR_BYTES
            address = self._shared + tiling.sums_offset + own
            shares = [code.load("shared", address, i * pairs * PAIR_BYTES, PAIR_BYTES) for i in range(tiling.warps)]
            upper, lower = (
                expert.nan_if_missing(functools.reduce(Float.__add__, (word.as_float() for word in words)))
                for words in zip(*shares, strict=True)
            )
            row, column = pair % tiling.height, self._first_output + pair // tiling.height * self._strip.lane_outputs
            epilogue = Epilogue(self._kernel.finish, expert.matrix, column, stores_pairs=False)
            epilogue.write([Sums(self._row + row, row < self._x.number, upper, lower)])


def _product_type(tiling: RowTiling) -> type[Product]:
    if tiling.height > 1:
        return DecodedProduct
    return CodeProduct if isinstance(tiling.strip.format, BlockFormat) else PlainProduct
