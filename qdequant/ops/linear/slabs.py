"""Launches the product with many rows: dequantizes a slab of the weights at a time, and hands it to cuBLAS."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from qdequant.device import Array, Backend, Geometry, Kernel
from qdequant.ops.dequantize.launch import launch_dequantize
from qdequant.ops.linear import range_kernel
from qdequant.ops.linear.plan import Problem, SlabPlan
from qdequant.ptx import VECTOR_BYTES
from qdequant.sizes import ceil_div
from qdequant.tensor.packed import PackedData


class SlabProduct:
    def __init__(self, backend: Backend, problem: Problem, plan: SlabPlan) -> None:
        self._backend, self._problem, self._plan = backend, problem, plan

    def __call__(self, x: Array, weight: PackedData, ids: None, out: Array) -> None:
        backend, (n, k), (slab_rows, divides) = self._backend, weight.layout.shape, self._plan
        x, out = backend.memory.contiguous(x, VECTOR_BYTES).reshape(-1, k), out.reshape(-1, n)
        if slab_rows is None:
            backend.multiply_transposed(x, weight.flat_bytes().view(x.dtype).reshape(n, k), out)
            return
        scratch = backend.memory.scratch((slab_rows, k), x.dtype)
        divisor = self._find_divisor(weight) if divides else None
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
        """With the number of values, padding included."""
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
