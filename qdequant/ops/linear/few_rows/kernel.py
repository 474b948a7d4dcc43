"""The skeleton that turns any format into a product with a few rows, which never writes the weights out."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from qdequant.formats import BlockFormat, CodeBook
from qdequant.ops import code_book
from qdequant.ops.linear import merge, picks
from qdequant.ops.linear.epilogue import PAIR_BYTES, Epilogue, Sums
from qdequant.ops.linear.few_rows import fetch
from qdequant.ops.linear.few_rows.banked_book import BankedBook
from qdequant.ops.linear.few_rows.factored import FactoredProduct
from qdequant.ops.linear.few_rows.one_row import CodeProduct, PlainProduct, steps_of_halves
from qdequant.ops.linear.few_rows.several_rows import DecodedProduct, Staging
from qdequant.ops.linear.few_rows.step import LookAhead, Rows, StepProduct
from qdequant.ops.linear.few_rows.tiling import RowTiling
from qdequant.ops.linear.halves import MMA_ROWS
from qdequant.ops.linear.low_rank import Sharing
from qdequant.ops.linear.module import SHARED, product_module
from qdequant.ops.linear.problem import Finish
from qdequant.ops.linear.strip import LANES_PER_ROW, warp
from qdequant.ops.linear.weights import StripPosition, own_rows, own_starts, row_offset
from qdequant.ptx import LANES, VECTOR_BYTES, Code, Float, Int, Target
from qdequant.ptx.pipeline import Ring, let_next_kernel_start, wait_for_previous_kernel


class RowKernel(NamedTuple):
    target: Target
    tiling: RowTiling
    dtype: str
    finish: Finish | None
    """None if blocks share their strips, so that the sums are left for merging."""
    with_experts: bool
    expert_weights: str | None
    is_pooled: bool = False

    def module_text(self) -> str:
        code, tiling = Code(), self.tiling
        _RowKernelWriter(code, self).write()
        title = f"{tiling.height} rows of {self.dtype} times {tiling.strip.format.name}"
        threads, blocks = tiling.threads, tiling.resident_blocks
        return product_module(title, self.target, code, threads, blocks, tiling.strip.format, self.finish)


class _RowKernelWriter:
    def __init__(self, code: Code, kernel: RowKernel) -> None:
        """Writes all that needs no array, which may thus run while the previous kernel does."""
        self._code, self._kernel, self._tiling, self._strip = code, kernel, kernel.tiling, kernel.tiling.strip
        target, tiling, shared = kernel.target, kernel.tiling, code.value(Int, SHARED)
        let_next_kernel_start(code, target)
        number, self._row = code.special("ctaid.x"), code.special("ctaid.y") * tiling.height
        fewest, longer = code.number("fewest_strips"), code.number("longer_blocks")
        self._first_output = (number * fewest + number.min(longer)) * self._strip.outputs
        self._strips = (number < longer).select(fewest + 1, fewest)
        self._first_step, self._end_step = code.value(Int, 0), code.number("steps")
        if kernel.finish is None:
            self._first_step = code.special("ctaid.z") * code.number("run_steps")
            self._end_step = self._end_step.min(self._first_step + code.number("run_steps"))
        if target.has_dependent_launch and not kernel.with_experts:
            with code.when(warp(code) < self._strips.min(code.number("prefetched"))):
                fetch.prefetch(self._strip, self._position(code.value(Int, 0), warp(code), self._first_step))
        barriers, arrivals = shared + tiling.barriers_offset, fetch.count_arrivals(target)
        self._ring = Ring(target, barriers, tiling.stages, arrivals, tiling.warps, target.has_bulk_copies)
        self._shared, x = shared, picks.x_address_of(self._row, kernel.with_experts, kernel.dtype)
        self._x = Rows(x, code.number("rows") - self._row, kernel.dtype)
        code.barrier()

    def write(self) -> None:
        """Writes the kernel's body. Without experts, each warp waits for the previous kernel as late as it can."""
        code, kernel, expert = self._code, self._kernel, picks.Expert(self._code.value(Int, 0))
        if kernel.with_experts:
            wait_for_previous_kernel(code, kernel.target)
            expert = picks.expert_of(self._row)
        if kernel.expert_weights:
            code.exit(picks.is_skipped(picks.expert_weight_of(self._row, kernel.expert_weights)))
        matrix = expert.stored_at(kernel.is_pooled)
        if kernel.is_pooled:
            code.exit(matrix.is_negative())
        with code.when(warp(code) >= self._tiling.warps):
            self._fetch(matrix)
        with code.when(warp(code) < self._tiling.warps):
            self._multiply(matrix)
        code.barrier()
        self._write_results(expert)

    def _position(self, expert: Int, strip_number: Int, step: Int) -> StripPosition:
        first = StripPosition(self._first_output, row_offset(expert, self._first_output), step)
        return first.rows_on(strip_number * self._strip.outputs)

    def _each_pass(self) -> AbstractContextManager[Int]:
        """A loop over the passes, which gives each one's first step."""
        if self._tiling.has_one_pass:
            return nullcontext(self._first_step)
        return self._code.repeat(self._end_step, self._first_step, self._tiling.warps)

    def _fetch(self, expert: Int) -> None:
        code, strip = self._code, self._strip
        with self._each_pass() as step, code.repeat(self._strips) as number:
            stage, full = self._ring.next_empty()
            address, position = self._shared + stage * strip.stage_bytes, self._position(expert, number, step)
            fetch.fill(strip, self._kernel.target, address, position, self._end_step, full)

    def _multiply(self, expert: Int) -> None:
        """Writes the multiplying warps' loop. A warp that has no step in the last pass only lets the stages go by."""
        code, strip, tiling, own = self._code, self._strip, self._tiling, warp(self._code)
        write_book = BankedBook if tiling.has_banked_book else code_book.in_shared_memory
        book = write_book(strip.format, self._shared + tiling.code_book_offset, tiling.warps * LANES)
        own_sums = self._shared + tiling.sums_offset + own * (tiling.strip_pairs * PAIR_BYTES)
        wait_for_previous_kernel(code, self._kernel.target)
        product = self._step_product(book)
        with self._each_pass() as first_step:
            step, is_later_pass = first_step + own, self._first_step < first_step
            with code.when(step >= self._end_step), code.repeat(self._strips):
                self._ring.release(self._ring.acquire())
            with code.when(step < self._end_step):
                product.take_up(step)
                starts_of = self._row_starts(expert, first_step)
                with code.repeat(self._strips) as number:
                    stage = self._ring.acquire()
                    offset = (stage * strip.stage_bytes).uniform()  # which loads then add for nothing
                    sums = product.multiply(own_rows(strip, starts_of(number), offset))
                    self._ring.release(stage)
                    product.accumulate(sums, own_sums + number * tiling.strip_sums_bytes, is_later_pass)

    def _step_product(self, book: CodeBook) -> StepProduct:
        tiling, strip, x, own = self._tiling, self._strip, self._x, warp(self._code)
        first_step, staging = self._first_step + own, self._shared + tiling.x_offset + own * tiling.staging_bytes
        blocks = strip.format if isinstance(strip.format, BlockFormat) else None
        if tiling.height == 1:
            steps = steps_of_halves(strip, first_step) if tiling.looks_ahead else []
            ahead = [LookAhead(strip, x, step) for step in steps]
            return (CodeProduct if blocks else PlainProduct)(strip, x, ahead, staging, book)
        ahead = [LookAhead(strip, x, first_step, row) for row in range(tiling.height) if tiling.looks_ahead]
        several = FactoredProduct if blocks and blocks.has_factors else DecodedProduct
        return several(strip, tiling.height, x, ahead, Staging(staging, tiling.staged_rows), book)

    def _row_starts(self, expert: Int, first_step: Int) -> Callable[[Int], list[Int]]:
        """Gives a strip's `own_starts` in this pass. Strips that lie whole vectors apart all have the same."""
        strip, own_step = self._strip, self._shared + warp(self._code) * self._strip.step_bytes

        def starts_of(number: Int) -> list[Int]:
            return own_starts(strip, own_step, self._position(expert, number, first_step))

        if strip.outputs * strip.row_alignment % VECTOR_BYTES:
            return starts_of
        common = [start.kept() for start in starts_of(self._code.value(Int, 0))]
        return lambda number: common

    def _write_results(self, expert: picks.Expert) -> None:
        """Stores the results. A thread takes an upper and a lower row of weights, with one row of `x`.

        With a LoRA, four lanes share out the rows of `x` instead, so that the tensor cores can expand it.
        """
        code, tiling, strip, finish = self._code, self._tiling, self._strip, self._kernel.finish
        shares_columns = finish is not None and finish.rank > 0 and tiling.height >= MMA_ROWS
        lanes, sharing = (LANES_PER_ROW, Sharing.COLUMNS) if shares_columns else (tiling.height, Sharing.NOTHING)
        rows = tiling.height // lanes
        with code.count(code.special("tid.x"), self._strips * (tiling.strip_pairs // rows), tiling.threads) as item:
            column = self._first_output + item // lanes * strip.lane_outputs
            batch = [self._sums_of(item * rows + i, expert) for i in range(rows)]
            if finish is None:
                merge.leave_sums(code.special("ctaid.z"), column // strip.lane_outputs, batch)
            else:
                Epilogue(finish, expert.matrix, column, strip.lane_outputs, sharing=sharing).write(batch)

    def _sums_of(self, pair: Int, expert: picks.Expert) -> Sums:
        row, (upper, lower) = pair % self._tiling.height, map(expert.nan_if_missing, self._add_up(pair))
        return Sums(self._row + row, row < self._x.number, [upper + lower] if self._strip.is_folded else [upper, lower])

    def _add_up(self, pair: Int) -> list[Float]:
        """Adds a pair's sums over the warps, in a fixed order. In a short last run, some had no step."""
        code, tiling, pairs = self._code, self._tiling, self._tiling.strip_pairs
        own = pair // pairs * tiling.strip_sums_bytes + pair % pairs * PAIR_BYTES
        address, steps = self._shared + tiling.sums_offset + own, self._end_step - self._first_step
        shares = [
            code.load("shared", address, i * pairs * PAIR_BYTES, PAIR_BYTES)
            if self._kernel.finish
            else code.load_or_zero("shared", address, i * pairs * PAIR_BYTES, PAIR_BYTES, steps >= i + 1)
            for i in range(tiling.warps)
        ]
        return [
            functools.reduce(Float.__add__, (word.as_float() for word in words)) for words in zip(*shares, strict=True)
        ]
