"""What the operators do with real tensors: our kernels on a GPU, and the reference decoder on the CPU.

Checking and planning take longer than a launch, so they are done once for all arguments that look alike.
"""

import functools
import math
from collections.abc import Sequence

import torch

from qdequant.device import AMPERE, is_emulated
from qdequant.device.torch_internals import is_on_another_gpu
from qdequant.errors import warn_caller
from qdequant.formats import find_format, reference
from qdequant.ops.linear.call import Stored
from qdequant.ops.linear.checks import rows_shape
from qdequant.ops.linear.int8.plan import suits_int8
from qdequant.ptx import VECTOR_BYTES
from qdequant.tensor.layout import Layout, as_shape, layout_of
from qdequant.torch import checks, launches, precision
from qdequant.torch.checks import Outline

DENSE_ROWS = 1024
"""From about here, decoding a weight first costs less than cuBLAS's lead over our product, on an H100."""

_CPU_SLICE_VALUES = 2**20
"""The reference decoder's temporaries are many times its result."""

_Looks = tuple[torch.Size, torch.dtype, torch.device]
"""The fields of an `Outline`, since a plain tuple is quicker to make."""
_Weight = tuple[_Looks, int, str, tuple[int, ...], bool]
"""The bytes' looks and skew, the type, the shape, and whether kernels can read it."""


def dequantize(data: torch.Tensor, qtype: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    if is_on_another_gpu(data):
        with torch.cuda.device(data.device):
            return dequantize(data, qtype, shape, dtype)
    data = data.contiguous()
    return _plan_dequantize(_describe(data, qtype, shape), dtype)(data)


def linear(
    x: torch.Tensor, data: torch.Tensor, qtype: str, shape: Sequence[int], bias: torch.Tensor | None = None
) -> torch.Tensor:
    """It reads the precision only as it runs. In a compiled graph, which is kept on disk, that would go stale."""
    if is_on_another_gpu(data):
        with torch.cuda.device(data.device):
            return linear(x, data, qtype, shape, bias)
    data, bias_looks = data.contiguous(), None if bias is None else (bias.shape, bias.dtype, bias.device)
    multiply = _plan_linear((x.shape, x.dtype, x.device), _describe(data, qtype, shape), bias_looks, precision.current)
    return multiply(x, data, bias)


def decode_on_cpu(data: torch.Tensor, layout: Layout, dtype: torch.dtype) -> torch.Tensor:
    format, (columns, row_bytes), out = layout.format, layout.unit, data.new_empty(layout.shape, dtype=dtype)
    step = max(1, _CPU_SLICE_VALUES // columns)
    for rows, target in zip(data.view(-1, row_bytes).split(step), out.view(-1, columns).split(step), strict=True):
        values = torch.from_numpy(reference.dequantize(rows.numpy(), format))
        target.copy_(values.view(-1, row_bytes // format.block_bytes * format.block_values)[:, :columns])
    return out


def _describe(data: torch.Tensor, qtype: str, shape: Sequence[int]) -> _Weight:
    has_kernels = data.is_cuda or is_emulated()  # under the emulator, the CPU stands for the GPU
    return (data.shape, data.dtype, data.device), data.data_ptr() % VECTOR_BYTES, qtype, tuple(shape), has_kernels


@functools.lru_cache(maxsize=4096)
def _plan_dequantize(weight: _Weight, dtype: torch.dtype) -> launches.Decode:
    looks, skew, qtype, shape, has_kernels = weight
    checks.check_dequantize(data := Outline(*looks), dtype)
    layout = _layout(qtype, shape, data)
    if has_kernels:
        return launches.load_decode(data.device, Stored(layout, skew), dtype)

    def decode(data: torch.Tensor) -> torch.Tensor:
        _say_cpu_is_slow()
        return decode_on_cpu(data, layout, dtype)

    return decode


@functools.lru_cache(maxsize=4096)
def _plan_linear(x_looks: _Looks, weight: _Weight, bias_looks: _Looks | None, allowed: str) -> launches.Multiply:
    looks, skew, qtype, shape, has_kernels = weight
    x, data, bias = Outline(*x_looks), Outline(*looks), bias_looks and Outline(*bias_looks)
    checks.check_linear(x, data, shape, bias)
    layout, allows_int8 = _layout(qtype, shape, data), allowed == "int8"
    if has_kernels and _should_stay_packed(x, layout, allows_int8):
        return launches.load_multiply(x, Stored(layout, skew), bias, allows_int8)
    decode, is_matrix = _plan_dequantize(weight, x.dtype), len(x.shape) == 2

    def multiply(x: torch.Tensor, data: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if bias is not None and bias.dtype is not x.dtype:
            bias = bias.to(x.dtype)
        if is_matrix:
            return torch.nn.functional.linear(x, decode(data), bias)
        product = torch.nn.functional.linear(x, decode(data), bias).contiguous()
        return product.detach()  # or it is a view, which autograd would not let the caller change in place

    return multiply


def _should_stay_packed(x: Outline, layout: Layout, allows_int8: bool) -> bool:
    count = math.prod(rows_shape(tuple(x.shape), layout, None))
    if not (count and layout.nbytes) or layout.is_flat:
        return False
    if (gpu := launches.backend_for(x.device).driver.properties()).compute_capability < AMPERE:
        return False
    if allows_int8 and suits_int8(layout, count, gpu):
        return True
    return count < DENSE_ROWS or x.dtype is torch.float32  # for which torch does not use the tensor cores


def _layout(qtype: str, shape: tuple[int, ...], data: Outline) -> Layout:
    return layout_of(find_format(qtype), as_shape(shape), math.prod(data.shape))


@functools.cache
def _say_cpu_is_slow() -> None:
    warn_caller("packed weights on the CPU are dequantized by NumPy at each use, which is slow: move them to a GPU")
