"""The product for GPUs before Ampere: dequantizes a slab of the weights at a time, and hands it to cuBLAS."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from qdequant.device import AMPERE, Array, Backend, Geometry, Kernel
from qdequant.dtypes import FLOAT_BYTES, FLOAT_QTYPES
from qdequant.ops.dequantize.launch import launch_dequantize
from qdequant.ops.linear import plan, range_kernel
from qdequant.ops.linear.call import Arrays
from qdequant.ops.linear.problem import Problem
from qdequant.ptx import VECTOR_BYTES
from qdequant.sizes import ceil_div
from qdequant.tensor.packed import PackedData

_SLAB_ROW_MULTIPLE = 256
"""Slabs of a multiple of this many rows keep their parts of the result aligned for cuBLAS's fastest kernels."""


def count_slab_rows(problem: Problem) -> int | None:
    """The weight rows in one slab, or None if cuBLAS can read the weight as it is."""
    if problem.layout.format.name == FLOAT_QTYPES[problem.dtype] and not problem.skew:
        return None
    n, k = problem.layout.shape
    rows = max(1, plan.SCRATCH_BYTES // (k * FLOAT_BYTES[problem.dtype]))
    return min(n, rows // _SLAB_ROW_MULTIPLE * _SLAB_ROW_MULTIPLE or rows)


class SlabProduct:
    def __init__(self, backend: Backend, problem: Problem) -> None:
        self._backend, self._problem, self._slab_rows = backend, problem, count_slab_rows(problem)

    def __call__(self, arrays: Arrays) -> None:
        backend, slab_rows, weight = self._backend, self._slab_rows, PackedData(arrays.weights, self._problem.layout)
        if backend.driver.is_capturing():  # CuPy refuses to capture cuBLAS
            backend.driver.properties().require(AMPERE, "linear in a CUDA graph")
        n, k = weight.layout.shape
        x = arrays.x if arrays.x.shape[-1] == k else backend.memory.contiguous(arrays.x[..., :k], VECTOR_BYTES)
        x, out = x.reshape(-1, k), arrays.out.reshape(-1, n)
        if slab_rows is None:
            backend.multiply_transposed(x, weight.flat_bytes().view(x.dtype).reshape(n, k), out)
            return
        scratch = backend.memory.scratch((slab_rows, k), x.dtype)
        # Float16 alone is too narrow for weights as they come: tiny ones would lose bits, and huge ones overflow.
        divisor = self._find_divisor(weight) if self._problem.dtype == "float16" else None
        for packed, slab, columns in [(weight, scratch, out)] if slab_rows == n else _slabs(weight, scratch, out):
            launch_dequantize(backend, packed, slab, divisor=divisor)
            backend.multiply_transposed(x, slab, columns, divisor)

    def _find_divisor(self, weight: PackedData) -> Array:
        kernel, geometry, count = self._range_launch
        divisor = self._backend.memory.scratch((2,), np.float32)
        divisor.fill(0)  # the second stays zero, as `multiply_transposed` needs
        kernel.launch(geometry, {"source": weight.data, "divisor": divisor, "count": count})
        return divisor

    @functools.cached_property
    def _range_launch(self) -> tuple[Kernel, Geometry, int]:
        """The range kernel, its geometry, and the number of values, padding included."""
        format, nbytes = self._problem.layout.format, self._problem.layout.nbytes
        text = range_kernel.write_module(format, math.gcd(self._problem.skew, format.block_bytes, VECTOR_BYTES))
        kernel = self._backend.driver.load_ptx(text).entry(range_kernel.KERNEL, range_kernel.PARAMETERS)
        count = nbytes // format.block_bytes * format.block_values
        blocks = ceil_div(count, range_kernel.values_per_thread_block(format))
        return kernel, Geometry((blocks, 1, 1), (range_kernel.THREADS, 1, 1)), count


def _slabs(weight: PackedData, scratch: Array, out: Array) -> Iterator[tuple[PackedData, Array, Array]]:
    """Some rows of the weight, where they are dequantized to, and their columns of the result."""
    rows = weight.layout.shape[0]
    for start in range(0, rows, len(scratch)):
        slab = scratch[: rows - start]
        yield weight.slices(start, (len(slab),)), slab, out[:, start : start + len(slab)]
