"""The skeleton that turns any format into a product with one row, which never writes the weights out."""

import functools
from typing import NamedTuple

from qdequant.dtypes import FLOAT_BYTES
from qdequant.formats import BlockFormat
from qdequant.ops import code_book
from qdequant.ops.linear import picks
from qdequant.ops.linear.epilogue import Epilogue, Sums
from qdequant.ops.linear.module import SHARED, product_module
from qdequant.ops.linear.one_row.products import LANE_VALUES, CodeProduct, PlainProduct, Product
from qdequant.ops.linear.one_row.stream import WeightStream
from qdequant.ops.linear.one_row.tiling import STRIP_SUMS_BYTES, RowTiling
from qdequant.ops.linear.problem import Finish
from qdequant.ops.linear.strip import HALF_ROWS, lane, lane_quarter, lane_row, warp
from qdequant.ops.linear.weights import Place, row_offset, weight_arrays
from qdequant.ptx import LANES, VECTOR_BYTES, WORD_BYTES, Code, Float, Int, Long, Predicate, Target, Variable
from qdequant.ptx.pipeline import let_next_kernel_start, prefetch_to_l2, wait_for_previous_kernel


class RowKernel(NamedTuple):
    target: Target
    tiling: RowTiling
    dtype: str
    finish: Finish
    with_experts: bool
    pick_weights: str | None

    def module_text(self) -> str:
        return _write_module(self)


class _Cursor:
    """Goes through a warp's run: down the block's strips, and then on to the next step."""

    def __init__(self, first: Int, count: Int, strips: Int) -> None:
        self._strips = strips
        self.step, self.strip, self.left = Variable(first // strips), Variable(first % strips), Variable(count)

    def take(self) -> tuple[Int, Int, Predicate]:
        """A strip and a step, and whether they are still within the run."""
        strip, step, left = self.strip.get(), self.step.get(), self.left.get()
        stays = strip + 1 < self._strips
        self.strip.set(stays.select(strip + 1, 0))
        self.step.set(stays.select(step, step + 1))
        self.left.set(left - 1)
        return strip, step, ~(left - 1).is_negative()


@functools.cache
def _write_module(kernel: RowKernel) -> str:
    code, tiling = Code(), kernel.tiling
    _Writer(code, kernel).write()
    title = f"one row of {kernel.dtype} times {tiling.strip.format.name}"
    return product_module(title, kernel.target, code, tiling.threads, tiling.resident_blocks, tiling.strip.format)


class _Writer:
    def __init__(self, code: Code, kernel: RowKernel) -> None:
        self._code, self._kernel, self._tiling, self._strip = code, kernel, kernel.tiling, kernel.tiling.strip
        block, rows = code.special("ctaid.x"), code.number("rows")
        # Neighbouring blocks have the same strips, which share their way through the L2 if the experts are the same.
        self._row = block % rows
        first_strip, self._strips = (block // rows).share_of(code.number("tiles"), code.number("blocks_per_row"))
        self._first_output = first_strip * self._strip.outputs
        self._shared = code.value(Int, SHARED)
        self._own_shared = self._shared + warp(code) * self._tiling.warp_bytes

    def write(self) -> None:
        code, kernel, tiling = self._code, self._kernel, self._tiling
        let_next_kernel_start(code, kernel.target)
        if kernel.target.has_dependent_launch and not kernel.with_experts:
            self._prefetch()
        self._book = code_book.in_shared_memory(
            self._strip.format, self._shared + tiling.code_book_offset, tiling.threads
        )
        for start in range(0, tiling.x_offset, LANES * VECTOR_BYTES):
            zeros = [code.value(Int, 0)] * 4
            code.store("shared", self._own_shared + lane(code) * VECTOR_BYTES + start, zeros, VECTOR_BYTES)
        first, count = warp(code).share_of(self._strips * code.number("steps"), tiling.warps)
        fetching, decoding = (_Cursor(first, count, self._strips) for _ in range(2))
        stream = WeightStream(self._strip, tiling.stages, self._own_shared + tiling.ring_offset, tiling.late)
        x_row = picks.x_row_of(self._row, kernel.with_experts)
        self._x = code.pointer("x") + x_row.times(code.number("k")) * FLOAT_BYTES[kernel.dtype]
        code.barrier()

        wait_for_previous_kernel(code, kernel.target)
        self._expert = picks.expert_of(self._row) if kernel.with_experts else picks.Expert(code.value(Int, 0))
        if kernel.pick_weights:
            code.exit(picks.is_skipped(picks.pick_weight_of(self._row, kernel.pick_weights)))
        with code.when(count >= 1):
            self._multiply(stream, fetching, decoding)
        code.barrier()
        self._write_results()

    def _prefetch(self) -> None:
        """The block's rows lie together. Each warp asks for a piece of their beginning."""
        code, arrays = self._code, weight_arrays(self._code, self._strip)
        rows = (self._strips * self._strip.outputs).min(code.number("n") - self._first_output)
        nbytes = rows.times(code.number("row_bytes")).min(code.parameter("prefetch_bytes") // len(arrays)).low()
        first, count = warp(code).share_of(nbytes // VECTOR_BYTES, self._tiling.warps)
        with code.when(lane(code).equals(0)):
            for array in arrays:
                start = array + row_offset(code.value(Int, 0), self._first_output)
                prefetch_to_l2(start + first.times(VECTOR_BYTES), count * VECTOR_BYTES)

    def _multiply(self, stream: WeightStream, fetching: _Cursor, decoding: _Cursor) -> None:
        code, tiling, strip = self._code, self._tiling, self._strip

        first_byte = row_offset(self._expert.matrix, self._first_output)

        def place(strip_number: Int, step: Int) -> Place:
            return Place(self._first_output, first_byte, step).rows_on(strip_number * strip.outputs)

        def upcoming() -> tuple[Place, Predicate]:
            number, step, exists = fetching.take()
            return place(number, step), exists

        # Loads return in order, so the first activations go ahead of the weights.
        x = [Variable(word) for word in self._load_x(decoding.step.get())]
        stream.start(upcoming)
        product_type: type[Product] = CodeProduct if isinstance(strip.format, BlockFormat) else PlainProduct
        with code.loop() as next_step_if:
            product = product_type(strip, self._kernel.dtype, [w.get() for w in x], self._own_shared + tiling.x_offset)
            for variable, word in zip(x, self._load_x(decoding.step.get() + 1), strict=True):
                variable.set(word)
            with code.loop() as next_strip_if:
                number, step, _ = decoding.take()
                rows = stream.advance(place(number, step), upcoming)
                self._accumulate(number, *product.multiply(rows, self._book))
                stream.after(upcoming)
                next_strip_if(decoding.strip.get().min(decoding.left.get()) >= 1)
            next_step_if(decoding.left.get() >= 1)

    def _load_x(self, step: Int) -> list[Int]:
        """Zeros past the last column."""
        code, size = self._code, FLOAT_BYTES[self._kernel.dtype]
        own = (lane(code) * LANE_VALUES) % self._strip.step_values
        column = step * self._strip.step_values + own
        address: Long = self._x + column.times(size)
        return [
            word
            for offset in range(0, LANE_VALUES * size, VECTOR_BYTES)
            for word in code.load_or_zero("global", address, offset, VECTOR_BYTES, column < code.number("k"))
        ]

    def _accumulate(self, strip_number: Int, upper: Float, lower: Float) -> None:
        """Sums over a row's four lanes. Lane 4g then adds to the warp's upper sum g, and lane 4g + 1 to the lower."""
        code, quarter = self._code, lane_quarter(self._code)
        keeps_upper = (quarter % 2).equals(0)
        total = keeps_upper.select(upper, lower) + keeps_upper.select(lower, upper).shuffle("bfly", 1)
        total += total.shuffle("bfly", 2)
        own = self._own_shared + (lane_row(code) * 2 + quarter % 2) * WORD_BYTES
        address = own + strip_number * STRIP_SUMS_BYTES
        (earlier,) = code.load("shared", address, 0, WORD_BYTES, quarter < 2)
        code.store("shared", address, [total + earlier.as_float()], WORD_BYTES, quarter < 2)

    def _write_results(self) -> None:
        """A thread adds up the warps' sums of one upper and lower row, in a fixed order."""
        code, tiling, pair_bytes = self._code, self._tiling, 2 * WORD_BYTES
        with code.count(code.special("tid.x"), self._strips * HALF_ROWS, tiling.threads) as pair:
            address = self._shared + pair * pair_bytes
            shares = [code.load("shared", address, i * tiling.warp_bytes, pair_bytes) for i in range(tiling.warps)]
            upper, lower = (
                self._expert.nan_if_missing(functools.reduce(Float.__add__, (word.as_float() for word in words)))
                for words in zip(*shares, strict=True)
            )
            column = self._first_output + pair * self._strip.lane_outputs
            epilogue = Epilogue(self._kernel.finish, self._expert.matrix, column, stores_pairs=False)
            epilogue.write([Sums(self._row, column < code.number("n"), upper, lower)])
