"""Our kernels, bound to one case each, so that a call only allocates and launches: through torch, and on its stream.

The tensors' GPU must be the current one, at loading and at each call.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import numpy.typing as npt
import torch

from qdequant.device import DEVICE_VARIABLE, Backend, get_backend
from qdequant.device.torch_internals import strided_allocator
from qdequant.dtypes import float_name, float_type
from qdequant.errors import NoDeviceError
from qdequant.ops.dequantize import kernel
from qdequant.ops.dequantize.launch import loaded_launches
from qdequant.ops.linear.call import X_COLUMN_MULTIPLE, Arrays, Options, Stored
from qdequant.ops.linear.problem import describe_call
from qdequant.ops.linear.product import Launcher, load_product
from qdequant.ptx import VECTOR_BYTES
from qdequant.torch.checks import Outline

Decode = Callable[[torch.Tensor], torch.Tensor]
"""Takes the contiguous bytes."""
Multiply = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]
"""Takes `x`, the contiguous bytes and the bias."""


def backend_for(device: torch.device) -> Backend:
    backend = get_backend()
    if backend.xp is np and device.type != "cpu":
        raise NoDeviceError(f"{DEVICE_VARIABLE} selects the emulator, which cannot read a tensor on {device}")
    return backend


def load_decode(device: torch.device, weight: Stored, dtype: torch.dtype) -> Decode:
    backend, (layout, skew) = backend_for(device), weight
    allocate = _allocator(layout.shape, dtype, device)
    if not layout.nbytes:
        return lambda data: allocate()
    driver = backend.driver
    parts = loaded_launches(backend, driver.current_device(), layout, float_type(dtype), (skew, 0), None, divides=False)
    launches = [
        (part, driver.torch_chain([(entry, part.geometry)], kernel.parameters(part.kernel, divides=False), numbers))
        for part, entry, numbers in parts
    ]

    def decode(data: torch.Tensor) -> torch.Tensor:
        out = allocate()
        for part, launch in launches:
            if part.first_value:
                launch((data.view(-1)[part.first_byte :], out.view(-1)[part.first_value :], None))
            else:
                launch((data, out, None))
        return out

    return decode


def load_multiply(x: Outline, weight: Stored, bias: Outline | None, allows_int8: bool) -> Multiply:
    """For operands that are checked and not empty, from sm_80 on."""
    (*rows, columns), dtype, device = x
    driver, empty, padding = backend_for(device).driver, strided_allocator(device), -columns % X_COLUMN_MULTIPLE
    allocate = _allocator((*rows, weight.layout.shape[0]), dtype, device)

    def scratch(shape: tuple[int, ...], dtype: npt.DTypeLike) -> torch.Tensor:
        return empty((math.prod(shape) * np.dtype(dtype).itemsize,), (1,), torch.uint8)

    options = Options(bias=bias and _name(bias.dtype), allows_int8=allows_int8)
    call = describe_call(weight, _name(dtype), tuple(rows), is_out_aligned=True, options=options)
    product = load_product(Launcher(driver, driver.torch_chain, scratch), call)

    def multiply(x: torch.Tensor, data: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        x = (torch.nn.functional.pad(x, (0, padding)) if padding else x).contiguous()
        if x.data_ptr() % VECTOR_BYTES:
            x = x.clone()
        out = allocate()
        product(Arrays(x, data, None, None, None, None if bias is None else bias.contiguous(), None, out))
        return out

    return multiply


def _allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return functools.partial(strided_allocator(device), shape, strides, dtype)


def _name(dtype: torch.dtype) -> str:
    return float_name(float_type(dtype))
