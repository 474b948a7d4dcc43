"""The kernel that takes `prepare`'s place behind a model's RMS norm, and does both. That saves a launch and a pass.

A block holds a row of float32 in its registers, a slab to a thread. The norm's weights must keep it within float16.
"""

import functools
from typing import NamedTuple

from qdequant.ops.floats import packed_words
from qdequant.ops.linear import halves, picks
from qdequant.ops.linear.module import product_module
from qdequant.ops.linear.tiles.prepare import SlabOrder, load_slab, reduce_in_block, vector_address
from qdequant.ptx import LANES, VECTOR_BYTES, WORD_BYTES, Code, Float, Int, Long, Target
from qdequant.ptx.pipeline import let_next_kernel_start, prefetch_to_l2, wait_for_previous_kernel

MAX_THREADS = 1024
SHARED_BYTES = MAX_THREADS // LANES * WORD_BYTES


class NormalizeKernel(NamedTuple):
    target: Target
    order: SlabOrder
    columns: int
    epsilon: float

    def module_text(self) -> str:
        code = Code()
        _write_kernel(code, self)
        return product_module("normalized rows as chunks", self.target, code, MAX_THREADS)


def _write_kernel(code: Code, kernel: NormalizeKernel) -> None:
    let_next_kernel_start(code, kernel.target)
    row, slab, slabs = code.special("ctaid.x"), code.special("tid.x"), kernel.order.count_slabs(code)

    def own_quads(start: Long) -> list[list[Float]]:
        return [[word.as_float() for word in quad] for quad in load_slab(kernel.order, "float32", start, slab)]

    if kernel.target.has_dependent_launch:  # a model's matrices have pushed the weights out of the L2
        with code.when((row | slab).equals(0)):
            prefetch_to_l2(code.pointer("norm_weight"), code.value(Int, kernel.columns * WORD_BYTES))
    wait_for_previous_kernel(code, kernel.target)
    weights = own_quads(code.pointer("norm_weight"))
    quads = own_quads(picks.x_address_of(row, with_experts=False, dtype="float32"))
    squares = functools.reduce(lambda total, x: x.fma(x, total), (x for q in quads for x in q), code.value(Float, 0))
    mean = reduce_in_block(squares, sum_in_warp) * (1 / kernel.columns)
    factor = code.compute(Float, "rsqrt.approx.f32", f"{mean + kernel.epsilon}")
    packed = [
        packed_words([x * factor * weight for x, weight in zip(*pair, strict=True)], "float16")
        for pair in zip(quads, weights, strict=True)
    ]
    for half, selector in enumerate(halves.pair_selectors(kernel.order.pairing)):
        words = [low.permute(high, selector) for low, high in packed]
        code.store("global", vector_address(row, slab * 2 + half, slabs), words, VECTOR_BYTES, slab < slabs)


def sum_in_warp(own: Float) -> Float:
    for distance in 16, 8, 4, 2, 1:
        own += own.shuffle("bfly", distance)
    return own
