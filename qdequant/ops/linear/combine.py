"""The kernel that weighs the results of a token's picks and adds them up, in their order.

It takes those results as `x`, in float32, and their number to a token as `steps`.
"""

from typing import NamedTuple

from qdequant.ops.linear import picks
from qdequant.ops.linear.epilogue import Epilogue, Sums
from qdequant.ops.linear.module import product_module
from qdequant.ops.linear.problem import Finish
from qdequant.ptx import WORD_BYTES, Code, Float, Int, Target, Variable
from qdequant.ptx.pipeline import let_next_kernel_start, wait_for_previous_kernel

THREADS = 128
BLOCK_COLUMNS = 2 * THREADS
_PICKS_AT_ONCE = 4
"""The picks in one trip of the loop, whose loads overlap."""


class CombineKernel(NamedTuple):
    target: Target
    expert_weights: str
    finish: Finish

    def module_text(self) -> str:
        code = Code()
        _write_kernel(code, self)
        return product_module("weighted sum of picks", self.target, code, THREADS)


def _write_kernel(code: Code, kernel: CombineKernel) -> None:
    block, tiles, n, count = code.special("ctaid.x"), *map(code.number, ("tiles", "n", "steps"))
    token, column = block // tiles, block % tiles * BLOCK_COLUMNS + code.special("tid.x") * 2
    let_next_kernel_start(code, kernel.target)
    wait_for_previous_kernel(code, kernel.target)

    totals = [Variable(code.value(Float, 0)) for _ in range(2)]
    with code.count(code.value(Int, 0), count, _PICKS_AT_ONCE) as first:
        for pick in (first + i for i in range(_PICKS_AT_ONCE)):
            row = token * count + pick
            weight = picks.expert_weight_of(row, kernel.expert_weights)
            counts = (pick < count) & ~picks.is_skipped(weight)
            address = code.pointer("x") + (row.times(n) + column.widen()) * WORD_BYTES
            for i, total in enumerate(totals):
                (word,) = code.load("global", address, i * WORD_BYTES, WORD_BYTES, (pick < count) & (column + i < n))
                total.set(counts.select(word.as_float().fma(weight, total.get()), total.get()))
    epilogue = Epilogue(kernel.finish, code.value(Int, 0), column, len(totals))
    epilogue.write([Sums(token, column < n, [total.get() for total in totals])])
