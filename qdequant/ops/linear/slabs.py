"""The product with many rows: dequantizes a slab of the weights at a time, and hands it to cuBLAS."""

import math

import numpy as np

from qdequant.device import Array, Backend
from qdequant.dtypes import FLOAT16, FLOAT_QTYPES, float_name
from qdequant.ops.dequantize import launch
from qdequant.ops.linear import range_kernel
from qdequant.ptx import VECTOR_BYTES
from qdequant.sizes import ceil_div
from qdequant.tensor import Packed

_SLAB_BYTES = 240_000_000
"""Keeps the scratch under 256 MB, yet takes a 14336 x 4096 weight whole even in float32."""
_GEMM_ALIGNMENT = 16
_SLAB_ROW_MULTIPLE = 256
"""Keeps each slab's part of the result aligned for cuBLAS's fastest kernels."""


def multiply(backend: Backend, x: Array, weight: Packed, out: Array) -> None:
    n, k = weight.layout.shape
    x, out = backend.contiguous(x, _GEMM_ALIGNMENT).reshape(-1, k), out.reshape(-1, n)
    is_ready = weight.layout.format.name == FLOAT_QTYPES[float_name(x.dtype)]
    if is_ready and backend.address(weight.data) % _GEMM_ALIGNMENT == 0:
        backend.multiply_transposed(x, weight.flat_bytes().view(x.dtype).reshape(n, k), out)
        return

    slab_rows = max(1, _SLAB_BYTES // (k * x.itemsize))
    slab_rows = slab_rows // _SLAB_ROW_MULTIPLE * _SLAB_ROW_MULTIPLE or slab_rows
    scratch = backend.scratch((min(n, slab_rows), k), x.dtype)
    # Float16 alone is too narrow for weights as they come: tiny ones would lose bits, and huge ones overflow.
    divisor = _find_divisor(backend, weight) if x.dtype == FLOAT16 else None
    for start in range(0, n, slab_rows):
        slab = scratch[: n - start]
        launch(backend, weight.slices(start, (len(slab),)), slab, divisor=divisor)
        backend.multiply_transposed(x, slab, out[:, start : start + len(slab)], divisor)


def _find_divisor(backend: Backend, weight: Packed) -> Array:
    format = weight.layout.format
    count = weight.layout.nbytes // format.block_bytes * format.block_values
    alignment = math.gcd(backend.address(weight.data), format.block_bytes, VECTOR_BYTES)
    divisor = backend.xp.zeros(2, np.float32)  # the second stays zero, as `multiply_transposed` needs
    kernel = backend.load_ptx(range_kernel.write_module(format, alignment)).kernel(range_kernel.KERNEL)
    grid = (ceil_div(count, range_kernel.values_per_thread_block(format)),)
    kernel(grid, (range_kernel.THREADS,), (weight.data, divisor, count))
    return divisor
