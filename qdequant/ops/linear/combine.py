"""The kernel that weighs the results of a token's picks and adds them up, in their order.

It takes those results as `x`, and their number to a token as `steps`.
"""

from typing import NamedTuple

from qdequant.dtypes import FLOAT_BYTES
from qdequant.ops.floats import unpack
from qdequant.ops.linear import picks
from qdequant.ops.linear.epilogue import Epilogue, Sums
from qdequant.ops.linear.module import product_module
from qdequant.ops.linear.problem import Finish
from qdequant.ptx import WORD_BYTES, Code, Float, Int, Predicate, Target, Variable
from qdequant.ptx.pipeline import let_next_kernel_start, wait_for_previous_kernel

THREADS = 128
THREAD_BYTES = 2 * WORD_BYTES
"""What a thread reads of each pick's result."""
_PICKS_AT_ONCE = 4
"""The picks in one trip of the loop, whose loads overlap."""


class CombineKernel(NamedTuple):
    target: Target
    expert_weights: str
    finish: Finish
    dtype: str
    """That of the picks' results. If it is narrower than float32, a thread's columns must be whole and aligned."""

    @property
    def thread_columns(self) -> int:
        return THREAD_BYTES // FLOAT_BYTES[self.dtype]

    def module_text(self) -> str:
        code = Code()
        _write_kernel(code, self)
        return product_module("weighted sum of picks", self.target, code, THREADS)


def _write_kernel(code: Code, kernel: CombineKernel) -> None:
    block, tiles, n, count = code.special("ctaid.x"), *map(code.number, ("tiles", "n", "steps"))
    token, column = block // tiles, (block % tiles * THREADS + code.special("tid.x")) * kernel.thread_columns
    let_next_kernel_start(code, kernel.target)
    wait_for_previous_kernel(code, kernel.target)

    totals = [Variable(code.value(Float, 0)) for _ in range(kernel.thread_columns)]
    with code.count(code.value(Int, 0), count, _PICKS_AT_ONCE) as first:
        for pick in (first + i for i in range(_PICKS_AT_ONCE)):
            row = token * count + pick
            weight = picks.expert_weight_of(row, kernel.expert_weights)
            counts = (pick < count) & ~picks.is_skipped(weight)
            for total, value in zip(totals, _load_results(kernel.dtype, row, column, pick < count), strict=True):
                total.set(counts.select(value.fma(weight, total.get()), total.get()))
    epilogue = Epilogue(kernel.finish, code.value(Int, 0), column, len(totals), is_aligned=kernel.dtype != "float32")
    epilogue.write([Sums(token, column < n, [total.get() for total in totals])])


def _load_results(dtype: str, row: Int, column: Int, exists: Predicate) -> list[Float]:
    code, n = row.code, row.code.number("n")
    address = code.pointer("x") + (row.times(n) + column.widen()) * FLOAT_BYTES[dtype]
    if dtype != "float32":
        return unpack(code.load("global", address, 0, THREAD_BYTES, exists & (column < n)), dtype)
    return [
        code.load("global", address, i * WORD_BYTES, WORD_BYTES, exists & (column + i < n))[0].as_float()
        for i in range(THREAD_BYTES // WORD_BYTES)
    ]
