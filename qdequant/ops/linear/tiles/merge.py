"""Where tiles are shared: how each item leaves its sums, and the kernel that adds them up in order and finishes them.

They lie as float32 pairs of an upper and a lower row's sum: by share, then by row of the result, then by column.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from qdequant.ops.linear.epilogue import Epilogue, Sums
from qdequant.ops.linear.module import product_module
from qdequant.ops.linear.problem import Finish
from qdequant.ops.linear.tiles import workspace
from qdequant.ops.linear.tiles.items import count_shares
from qdequant.ptx import VECTOR_BYTES, WORD_BYTES, Code, Float, Int, Long, Target, Variable
from qdequant.ptx.pipeline import let_next_kernel_start, wait_for_previous_kernel

THREADS = 256
PAIR_BYTES = 2 * WORD_BYTES
THREAD_PAIRS = VECTOR_BYTES // PAIR_BYTES
_SHARES_AT_ONCE = 5
"""So that their loads overlap."""


class MergeKernel(NamedTuple):
    target: Target
    finish: Finish
    stores_pairs: bool

    def module_text(self) -> str:
        return _write_module(self)


def leave_sums(share: Int, pair: Int, batch: Sequence[Sums]) -> None:
    for sums in batch:
        address = _address(share, sums.row, pair)
        share.code.store("global", address, [sums.upper, sums.lower], PAIR_BYTES, sums.exists)


def _address(share: Int, row: Int, pair: Int) -> Long:
    """All of them fit the scratch, and so 32 bits."""
    code = share.code
    row_bytes = code.number("tiles") * code.number("tile_pairs") * PAIR_BYTES
    first = share * code.number("rows") * row_bytes + pair * PAIR_BYTES
    return workspace.start_of(code, "partials") + (row * row_bytes + first).widen()


@functools.cache
def _write_module(kernel: MergeKernel) -> str:
    code = Code()
    _write_kernel(code, kernel)
    return product_module("sums of shared tiles", kernel.target, code, THREADS)


def _write_kernel(code: Code, kernel: MergeKernel) -> None:
    let_next_kernel_start(code, kernel.target)
    tiles, tile_pairs = code.number("tiles"), code.number("tile_pairs")
    number = (code.special("ctaid.x") * THREADS + code.special("tid.x")) * THREAD_PAIRS
    row, pair = number // (tiles * tile_pairs), number % (tiles * tile_pairs)
    shares = count_shares(row // code.number("height") * tiles + pair // tile_pairs)
    wait_for_previous_kernel(code, kernel.target)
    code.exit(row >= code.number("rows"))

    totals = [Variable(code.value(Float, 0)) for _ in range(2 * THREAD_PAIRS)]
    with code.repeat(shares, stride=_SHARES_AT_ONCE) as first:
        batch = [first + i for i in range(_SHARES_AT_ONCE)]
        loaded = [code.load_or_zero("global", _address(i, row, pair), 0, VECTOR_BYTES, i < shares) for i in batch]
        for total, words in zip(totals, zip(*loaded, strict=True), strict=True):
            total.set(functools.reduce(Float.__add__, (word.as_float() for word in words), total.get()))
    for i in range(THREAD_PAIRS):
        column = (pair + i) * (1 if kernel.finish.has_gate_weights else 2)
        epilogue = Epilogue(kernel.finish, code.value(Int, 0), column, kernel.stores_pairs)
        epilogue.write([Sums(row, column < code.number("n"), totals[2 * i].get(), totals[2 * i + 1].get())])
