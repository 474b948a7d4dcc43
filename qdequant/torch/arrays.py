"""Torch's memory as the core's arrays, so that kernels run on torch's stream and allocate only through torch."""

import functools
import math
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from qdequant.device import DEVICE_VARIABLE, Array, Backend, get_backend, is_emulated
from qdequant.device.host_bytes import Bytes, copy_bytes
from qdequant.device.memory import ScratchAllocator
from qdequant.dtypes import FLOAT_NAMES, float_type
from qdequant.errors import NoDeviceError
from qdequant.tensor.packed import BYTE

FLOATS = tuple(getattr(torch, name) for name in FLOAT_NAMES)


def check_float(dtype: object, name: str) -> None:
    if dtype not in FLOATS:
        raise TypeError(f"{name} must be torch.float32, torch.float16 or torch.bfloat16, found {dtype!r}")


def backend_for(tensor: torch.Tensor) -> Backend | None:
    """The one whose kernels can read the tensor: under the emulator, the CPU stands for the GPU."""
    if tensor.is_cpu:
        return get_backend() if is_emulated() else None
    backend = get_backend()
    if backend.xp is np:
        raise NoDeviceError(f"{DEVICE_VARIABLE} selects the emulator, which cannot read a tensor on {tensor.device}")
    return backend


def borrow(backend: Backend, tensor: torch.Tensor) -> Array:
    """The tensor must be contiguous, hold bytes or floats, and live until the kernels are queued."""
    return backend.interop.borrow(tensor, tensor.shape, _numpy_dtype(tensor.dtype))


def scratch_beside(backend: Backend, data: torch.Tensor) -> ScratchAllocator:
    """On the device of those bytes. What it gives lasts as long as it does."""
    held = []

    def allocate(shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
        dtype = np.dtype(dtype)
        held.append(data.new_empty(math.prod(shape) * dtype.itemsize))
        return backend.interop.borrow(held[-1], shape, dtype)

    return allocate


def upload(host: Bytes, device: torch.device) -> torch.Tensor:
    """A copy of flat bytes, which may lie in a mapped file."""
    data = torch.empty(host.size, dtype=torch.uint8, device=device)
    if data.is_cuda and (backend := backend_for(data)):
        with backend.driver.torch_scope(data.get_device()):
            backend.memory.write(borrow(backend, data), host)
    elif data.is_cpu:
        copy_bytes(host, data.numpy())
    elif not data.is_meta:
        raise ValueError(f"device must be a CPU, a CUDA or the meta device, found {data.device}")
    return data


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return BYTE if dtype is torch.uint8 else float_type(dtype)
