"""The kernel that rewrites `x` as chunks, a row to a block. Wider types are divided by a power of two to fit float16."""

import functools
from typing import NamedTuple

from qdequant.dtypes import FLOAT_BYTES
from qdequant.formats import QUAD
from qdequant.ops.floats import packed_words, unpack
from qdequant.ops.linear import halves, picks
from qdequant.ops.linear.module import SHARED, product_module
from qdequant.ops.linear.strip import lane, warp
from qdequant.ops.linear.tiles import workspace
from qdequant.ops.linear.tiles.tiling import CHUNK_ROW_BYTES, CHUNK_SLABS, SLAB_COLUMNS, SWIZZLE_ROWS
from qdequant.ptx import LANES, VECTOR_BYTES, WORD_BYTES, Code, Float, Int, Long, Target, Variable
from qdequant.ptx.pipeline import let_next_kernel_start, wait_for_previous_kernel

MAX_THREADS = 1024
SHARED_BYTES = MAX_THREADS // LANES * WORD_BYTES


class PrepareKernel(NamedTuple):
    target: Target
    dtype: str
    step_values: int
    quartering: tuple[int, int]
    with_experts: bool

    def module_text(self) -> str:
        return _write_module(self)


@functools.cache
def _write_module(kernel: PrepareKernel) -> str:
    code = Code()
    _write_kernel(code, kernel)
    return product_module(f"rows of {kernel.dtype} as chunks", kernel.target, code, MAX_THREADS, 2)


def _write_kernel(code: Code, kernel: PrepareKernel) -> None:
    row, thread, threads = code.special("ctaid.x"), code.special("tid.x"), code.special("ntid.x")
    x_row = picks.x_row_of(row, kernel.with_experts)
    x = code.pointer("x") + x_row.times(code.number("k")) * FLOAT_BYTES[kernel.dtype]
    slabs = code.number("steps") * (kernel.step_values // SLAB_COLUMNS)
    let_next_kernel_start(code, kernel.target)
    wait_for_previous_kernel(code, kernel.target)

    _clear_counters(row.times(threads) + thread.widen(), code.special("nctaid.x").times(threads))
    slot = _claim_slot(row) if kernel.with_experts else row
    factor = None if kernel.dtype == "float16" else _find_factor(kernel, x, slabs, slot)
    with code.count(thread, slabs, threads) as slab:
        quads = _load_slab(kernel, x, slab)
        if factor is not None:
            quads = [packed_words([value * factor for value in _values(q, kernel.dtype)], "float16") for q in quads]
        for pair in range(2):
            code.store("global", _vector_address(slot, slab, slabs, pair), [q[pair] for q in quads], VECTOR_BYTES)


def _clear_counters(thread: Long, threads: Long) -> None:
    code, counters = thread.code, thread.code.parameter("counters")
    with code.count(thread.min(counters).low(), counters.low(), threads.min(counters).low()) as number:
        code.store("global", workspace.word_address("counters", number), [code.value(Int, 0)], WORD_BYTES)


def _claim_slot(row: Int) -> Int:
    code = row.code
    (slot,) = code.load("global", workspace.word_address("slots", row), 0, WORD_BYTES)
    code.exit(slot.equals(workspace.NO_SLOT))
    code.store("global", workspace.word_address("rows", slot), [row], WORD_BYTES, code.special("tid.x").equals(0))
    return slot


def _find_factor(kernel: PrepareKernel, x: Long, slabs: Int, slot: Int) -> Float:
    code = x.code
    thread, threads, shared = code.special("tid.x"), code.special("ntid.x"), code.value(Int, SHARED)
    own = Variable(code.value(Float, 0))
    with code.count(thread, slabs, threads) as slab:
        values = [value for quad in _load_slab(kernel, x, slab) for value in _values(quad, kernel.dtype)]
        own.set(functools.reduce(Float.max, map(abs, values), own.get()))
    in_warp = halves.largest_in_warp([own.get()])
    code.store("shared", shared + warp(code) * WORD_BYTES, [in_warp], WORD_BYTES, lane(code).equals(0))
    code.barrier()
    (of_a_warp,) = code.load_or_zero(
        "shared", shared + lane(code) * WORD_BYTES, 0, WORD_BYTES, lane(code) < threads // LANES
    )
    factor = halves.fitting_factor(halves.largest_in_warp([of_a_warp.as_float()]))
    scale = factor.reciprocal_of_power_of_two() * 2.0**halves.TOP_EXPONENT
    code.store("global", workspace.word_address("scales", slot), [scale], WORD_BYTES, thread.equals(0))
    return factor


def _load_slab(kernel: PrepareKernel, x: Long, slab: Int) -> list[list[Int]]:
    """The four values that each of a weight row's lanes has in that slab. Zeros past the last column."""
    code, size, (low, high) = x.code, FLOAT_BYTES[kernel.dtype], kernel.quartering
    first = slab * QUAD
    for bit in low, high:  # which are left free for the lanes
        first += first // bit * bit
    address = x + first.times(size)
    return [
        code.load_or_zero("global", address, quarter * size, QUAD * size, first + quarter < code.number("k"))
        for quarter in (0, low, high, low + high)
    ]


def _values(words: list[Int], dtype: str) -> list[Float]:
    return [value for word in words for value in unpack(word, dtype)]


def _vector_address(slot: Int, slab: Int, slabs: Int, pair: int) -> Long:
    code, height = slot.code, slot.code.number("height")
    chunk = (slot // height).times(slabs // CHUNK_SLABS) + (slab // CHUNK_SLABS).widen()
    row = workspace.start_of(code, "chunks") + (chunk * height.widen() + (slot % height).widen()) * CHUNK_ROW_BYTES
    return row + (slab % CHUNK_SLABS * 2 + pair ^ slot % SWIZZLE_ROWS).times(VECTOR_BYTES)
