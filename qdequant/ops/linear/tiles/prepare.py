"""The kernel that rewrites `x` as chunks, a vector to a thread. Wider types are scaled to fit float16, row by row."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from qdequant.dtypes import FLOAT_BYTES
from qdequant.formats import QUAD
from qdequant.ops.floats import packed_words, unpack
from qdequant.ops.linear import halves, picks
from qdequant.ops.linear.module import SHARED, product_module
from qdequant.ops.linear.strip import lane, warp
from qdequant.ops.linear.tiles import route, workspace
from qdequant.ops.linear.tiles.tiling import CHUNK_ROW_BYTES, CHUNK_SLABS, SLAB_COLUMNS, SWIZZLE_ROWS
from qdequant.ptx import LANES, VECTOR_BYTES, WORD_BYTES, Code, Float, Int, Long, Target, Variable
from qdequant.ptx.pipeline import let_next_kernel_start, wait_for_previous_kernel

MAX_THREADS = 256
_VECTORS_AT_ONCE = 4
"""The vectors that a thread takes in one trip of the loop, whose loads overlap."""
SHARED_BYTES = MAX_THREADS // LANES * WORD_BYTES
assert SHARED_BYTES <= route.COUNTERS_OFFSET


class SlabOrder(NamedTuple):
    """The fields of a `Strip` that say in which order its lanes take the columns."""

    step_values: int
    quartering: tuple[int, int]
    pairing: tuple[int, ...]

    def count_slabs(self, code: Code) -> Int:
        return code.number("steps") * (self.step_values // SLAB_COLUMNS)


class PrepareKernel(NamedTuple):
    target: Target
    dtype: str
    order: SlabOrder
    with_experts: bool
    own_routing: route.RouteKernel | None = None
    """The kernel that is left out if each block finds its row's slot by itself."""

    def module_text(self) -> str:
        code = Code()
        _write_kernel(code, self)
        return product_module(f"rows of {self.dtype} as chunks", self.target, code, MAX_THREADS)


def _write_kernel(code: Code, kernel: PrepareKernel) -> None:
    let_next_kernel_start(code, kernel.target)
    row, threads = code.special("ctaid.x"), code.special("ntid.x")
    x = picks.x_address_of(row, kernel.with_experts, kernel.dtype)
    slabs = kernel.order.count_slabs(code)
    if kernel.own_routing:
        route.clear_counters(code)
    wait_for_previous_kernel(code, kernel.target)

    slot = _claim_slot(row, kernel.own_routing) if kernel.with_experts else row
    factor = None if kernel.dtype == "float16" else _find_factor(kernel.dtype, x, slot)
    first = code.special("ctaid.y") * threads + code.special("tid.x")
    with code.count(first, slabs * 2, threads * code.special("nctaid.y")) as number:
        quads = load_slab(kernel.order, kernel.dtype, x, number // 2)
        if factor is not None:
            quads = [packed_words([value * factor for value in unpack(q, kernel.dtype)], "float16") for q in quads]
        of_first, of_second = halves.pair_selectors(kernel.order.pairing)
        selector = (number % 2).equals(0).select(code.value(Int, of_first), of_second)
        words = [low.permute(high, selector) for low, high in quads]
        code.store("global", vector_address(slot, number, slabs), words, VECTOR_BYTES)


def _claim_slot(row: Int, own_routing: route.RouteKernel | None) -> Int:
    code = row.code
    if own_routing:
        slot = route.find_slot(own_routing, row)
    else:
        (slot,) = code.load("global", workspace.word_address("slots", row), 0, WORD_BYTES)
    code.exit(slot.equals(workspace.NO_SLOT))
    code.store("global", workspace.word_address("rows", slot), [row], WORD_BYTES, code.special("tid.x").equals(0))
    return slot


def _find_factor(dtype: str, x: Long, slot: Int) -> Float:
    """The power of two that fits a row into float16. Each of the row's blocks finds it from the whole row."""
    code, size = x.code, FLOAT_BYTES[dtype]
    thread, threads = code.special("tid.x"), code.special("ntid.x")
    own, vectors = Variable(code.value(Float, 0)), code.number("k") // (VECTOR_BYTES // size)
    with code.count(thread, vectors, threads * _VECTORS_AT_ONCE) as first:
        numbers = [first + threads * i for i in range(_VECTORS_AT_ONCE)]
        loaded = [code.load_or_zero("global", x + i.times(VECTOR_BYTES), 0, VECTOR_BYTES, i < vectors) for i in numbers]
        own.set(functools.reduce(Float.max, (abs(v) for words in loaded for v in unpack(words, dtype)), own.get()))
    factor = halves.fitting_factor(reduce_in_block(own.get(), lambda value: halves.largest_in_warp([value])))
    scale = factor.reciprocal_of_power_of_two() * 2.0**halves.TOP_EXPONENT
    code.store("global", workspace.word_address("scales", slot), [scale], WORD_BYTES, thread.equals(0))
    return factor


def reduce_in_block(own: Float, reduce_in_warp: Callable[[Float], Float]) -> Float:
    """Every thread gets the result. It takes a word of shared memory for each warp, and zeros must not count."""
    code = own.code
    shared, in_warp = code.value(Int, SHARED), reduce_in_warp(own)
    code.store("shared", shared + warp(code) * WORD_BYTES, [in_warp], WORD_BYTES, lane(code).equals(0))
    code.barrier()
    address, warps = shared + lane(code) * WORD_BYTES, code.special("ntid.x") // LANES
    (of_a_warp,) = code.load_or_zero("shared", address, 0, WORD_BYTES, lane(code) < warps)
    return reduce_in_warp(of_a_warp.as_float())


def load_slab(order: SlabOrder, dtype: str, x: Long, slab: Int) -> list[list[Int]]:
    """The four values that each of a weight row's lanes has in that slab. Zeros past the last column."""
    code, size, (low, high) = x.code, FLOAT_BYTES[dtype], order.quartering
    first = slab * QUAD
    for bit in low, high:  # which are left free for the lanes
        first += first // bit * bit
    address = x + first.times(size)
    return [
        code.load_or_zero("global", address, quarter * size, QUAD * size, first + quarter < code.number("k"))
        for quarter in (0, low, high, low + high)
    ]


def vector_address(slot: Int, number: Int, slabs: Int) -> Long:
    """The address, among the chunks, of the row's vector with that number."""
    code, height, chunk_vectors = slot.code, slot.code.number("height"), CHUNK_ROW_BYTES // VECTOR_BYTES
    chunk = (slot // height).times(slabs // CHUNK_SLABS) + (number // chunk_vectors).widen()
    row = workspace.start_of(code, "chunks") + (chunk * height.widen() + (slot % height).widen()) * CHUNK_ROW_BYTES
    return row + (number % chunk_vectors ^ slot % SWIZZLE_ROWS).times(VECTOR_BYTES)
