"""The limit that memory sets: kernels that move the bytes and decode nothing."""

import math
from collections.abc import Sequence

import cupy
import numpy as np

from benchmarks.timing import copies_past_l2, graph_us, random_bytes

_THREADS = 256
_VECTOR_BYTES = 16
_BLOCK_VECTORS = 4 * _THREADS

_MODULE = cupy.RawModule(
    code=f"constexpr unsigned THREADS = {_THREADS}, BLOCK_VECTORS = {_BLOCK_VECTORS};"
    + r"""
__device__ void mix(uint4& sum, uint4 vector) {
    sum = {sum.x ^ vector.x, sum.y ^ vector.y, sum.z ^ vector.z, sum.w ^ vector.w};
}

extern "C" __global__ void move(const uint4* source, uint4* out, unsigned reads, unsigned writes, unsigned share) {
    uint4 sum = {1, 2, 3, threadIdx.x};
    for (unsigned i = threadIdx.x; i < share; i += THREADS)
        if (unsigned at = blockIdx.x * share + i; at < reads) mix(sum, __ldg(source + at));
#pragma unroll
    for (unsigned i = 0; i < BLOCK_VECTORS; i += THREADS)
        if (unsigned at = blockIdx.x * BLOCK_VECTORS + i + threadIdx.x; at < writes) out[at] = sum;
}

extern "C" __global__ void read(const uint4* source, unsigned* sink, unsigned reads) {
    uint4 sum = {};
#pragma unroll
    for (unsigned i = 0; i < BLOCK_VECTORS; i += THREADS)
        if (unsigned at = blockIdx.x * BLOCK_VECTORS + i + threadIdx.x; at < reads) mix(sum, __ldg(source + at));
    // A store that all but never happens keeps the loads alive.
    if ((sum.x ^ sum.y ^ sum.z ^ sum.w) == 0x9e3779b9u) *sink = 1;
}
""",
    options=("--std=c++17",),
)


def move_us(sources: Sequence[cupy.ndarray], outs: Sequence[cupy.ndarray]) -> float:
    """Time to read one of `sources` and write one of `outs`, taking each in turn, inside a graph."""
    reads, writes = sources[0].nbytes // _VECTOR_BYTES, outs[0].nbytes // _VECTOR_BYTES
    blocks = math.ceil(writes / _BLOCK_VECTORS)
    counts = np.uint32(reads), np.uint32(writes), np.uint32(math.ceil(reads / blocks))
    kernel = _MODULE.get_function("move")
    return graph_us(
        lambda i: kernel((blocks,), (_THREADS,), (sources[i % len(sources)], outs[i % len(outs)], *counts)),
        calls=max(len(sources), len(outs)),
    )


def read_us(nbytes: int) -> float:
    """Time to read that many bytes that are not in the L2, inside a graph."""
    sources = [random_bytes(nbytes) for _ in range(copies_past_l2(nbytes))]
    sink, reads = cupy.zeros(1, cupy.uint32), nbytes // _VECTOR_BYTES
    kernel = _MODULE.get_function("read")
    grid = (math.ceil(reads / _BLOCK_VECTORS),)
    return graph_us(lambda i: kernel(grid, (_THREADS,), (sources[i], sink, np.uint32(reads))), len(sources))
