"""Hopper's operand layouts, as the PTX manual draws them, and pieces of kernels that use them."""

import numpy as np

HEADER = ".version 8.0\n.target sm_90a\n.address_size 64\n"
SWIZZLED = 1 << 62 | 64 << 32 | 1 << 16  # a descriptor without its start address


def small_integers(seed, *shape):
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(np.float16)


def swizzle(tiles):
    """Rows of 64 values, with each row's 16-byte chunks exchanged by its number."""
    row, column = np.indices(tiles.shape[-2:])
    swizzled = np.empty_like(tiles)
    swizzled[..., row, (column // 8 ^ row % 8) * 8 + column % 8] = tiles
    return swizzled


def fragment_places(rows, columns):
    """The row and the column of each thread's values, for A and for the accumulators alike."""
    thread, value = np.indices((2 * rows, columns // 2))
    return thread // 32 * 16 + thread % 32 // 4 + value // 2 % 2 * 8, value // 4 * 8 + thread % 4 * 2 + value % 2


def to_fragments(matrices):
    return np.ascontiguousarray(matrices[..., *fragment_places(*matrices.shape[-2:])])


def vector(name, count, first=0):
    return "{" + ", ".join(f"%{name}{first + i}" for i in range(count)) + "}"


def wgmma(width, first_a=0, descriptor="descriptor", accumulates="1"):
    operands = f"{vector('d', width // 2)}, {vector('a', 4, first_a)}, {descriptor}, {accumulates}, 1, 1, 0"
    return f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.f16.f16 {operands};"


def store_accumulators(width, thread):
    stores = "".join(f"st.global.v4.f32 [out+{4 * i}], {vector('d', 4, i)};\n" for i in range(0, width // 2, 4))
    return f"mad.wide.u32 out, {thread}, {2 * width}, out;\n{stores}"


def spin(barrier, parity, action="try_wait"):
    return f"{{ WAIT: mbarrier.{action}.parity.shared.b64 %p3, [{barrier}], {parity}; @!%p3 bra WAIT; }}"
