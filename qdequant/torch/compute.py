"""What the operators do with real tensors: our kernels on a GPU, and the reference decoder on the CPU."""

import functools
import math
from collections.abc import Sequence

import torch

from qdequant.device import AMPERE, Backend
from qdequant.device.memory import scratch_from
from qdequant.errors import warn_caller
from qdequant.formats import find_format, reference
from qdequant.ops.dequantize.launch import launch_dequantize
from qdequant.ops.linear import multiply
from qdequant.ops.linear.call import Arrays
from qdequant.ops.linear.checks import rows_shape
from qdequant.tensor.layout import Layout, as_shape, layout_of
from qdequant.tensor.packed import PackedData
from qdequant.torch import arrays, checks
from qdequant.torch.arrays import borrow

DENSE_ROWS = 2048
"""From about here, decoding a weight first costs less than cuBLAS's lead over our product, on an H100."""

_CPU_SLICE_VALUES = 2**20
"""The reference decoder's temporaries are many times its result."""


def dequantize(data: torch.Tensor, qtype: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    checks.check_dequantize(data, dtype)
    layout, data = _layout(qtype, tuple(shape), data.numel()), data.contiguous()
    if (backend := arrays.backend_for(data)) is None:
        _say_cpu_is_slow()
        return decode_on_cpu(data, layout, dtype)
    out = data.new_empty(shape, dtype=dtype)
    if layout.nbytes:
        with backend.driver.torch_scope(data.get_device()):
            launch_dequantize(backend, PackedData(borrow(backend, data), layout), borrow(backend, out))
    return out


def linear(
    x: torch.Tensor, data: torch.Tensor, qtype: str, shape: Sequence[int], bias: torch.Tensor | None = None
) -> torch.Tensor:
    checks.check_linear(x, data, shape, bias)
    layout = _layout(qtype, tuple(shape), data.numel())
    rows = rows_shape(tuple(x.shape), layout, None)
    if backend := arrays.backend_for(x):
        with backend.driver.torch_scope(x.get_device()):
            if _should_stay_packed(backend, layout, rows, x.dtype):
                return _multiply_packed(backend, x, data, layout, bias, rows)
    weight = dequantize(data, qtype, shape, x.dtype)
    return torch.nn.functional.linear(x, weight, None if bias is None else bias.to(x.dtype)).contiguous()


def decode_on_cpu(data: torch.Tensor, layout: Layout, dtype: torch.dtype) -> torch.Tensor:
    format, (columns, row_bytes), out = layout.format, layout.unit, data.new_empty(layout.shape, dtype=dtype)
    step = max(1, _CPU_SLICE_VALUES // columns)
    for rows, target in zip(data.view(-1, row_bytes).split(step), out.view(-1, columns).split(step), strict=True):
        values = torch.from_numpy(reference.dequantize(rows.numpy(), format))
        target.copy_(values.view(-1, row_bytes // format.block_bytes * format.block_values)[:, :columns])
    return out


def _should_stay_packed(backend: Backend, layout: Layout, rows: tuple[int, ...], dtype: torch.dtype) -> bool:
    count = math.prod(rows)
    if not (count and layout.nbytes) or layout.is_flat or backend.driver.properties().compute_capability < AMPERE:
        return False
    return count < DENSE_ROWS or dtype is torch.float32  # for which torch does not use the tensor cores


def _multiply_packed(
    backend: Backend,
    x: torch.Tensor,
    data: torch.Tensor,
    layout: Layout,
    bias: torch.Tensor | None,
    rows: tuple[int, ...],
) -> torch.Tensor:
    out = x.new_empty((*rows, layout.shape[0]))
    x, data, bias = x.contiguous(), data.contiguous(), None if bias is None else bias.contiguous()
    weights, bias_array = borrow(backend, data), None if bias is None else borrow(backend, bias)
    operands = Arrays(borrow(backend, x), weights, None, None, None, bias_array, None, borrow(backend, out))
    with scratch_from(arrays.scratch_beside(backend, data)):
        multiply(backend, operands, PackedData(weights, layout), None, "", rows)
    return out


@functools.lru_cache(maxsize=1024)
def _layout(qtype: str, shape: tuple[int, ...], nbytes: int) -> Layout:
    return layout_of(find_format(qtype), as_shape(shape), nbytes)


@functools.cache
def _say_cpu_is_slow() -> None:
    warn_caller("packed weights on the CPU are dequantized by NumPy at each use, which is slow: move them to a GPU")
