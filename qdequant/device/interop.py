"""Other libraries' arrays and streams. None of those libraries is imported unless the caller has done so."""

import sys
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from qdequant.device.memory import Array, DeviceMemory
from qdequant.device.torch_rules import untracked
from qdequant.dtypes import bfloat16

_DLPACK_GPU_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged


def is_on_gpu(value: Any) -> bool:
    """Whether `value` is some library's array in GPU memory. Needs no GPU itself."""
    if type(value).__module__ == "cupy":  # asking it takes microseconds
        return True
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in _DLPACK_GPU_DEVICES
    return hasattr(value, "__cuda_array_interface__")


def is_torch_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def from_host_dlpack(value: Any) -> Array:
    if str(getattr(value, "dtype", "")) == "torch.bfloat16":  # which NumPy's DLPack import refuses
        return np.from_dlpack(value.view(sys.modules["torch"].int16)).view(bfloat16())
    return np.from_dlpack(value)


def stream_handle(stream: Any) -> int:
    """The `cudaStream_t` of a CuPy or torch stream, or a handle itself."""
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    elif hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
    elif getattr(getattr(stream, "device", None), "type", None) == "cuda":  # a torch.Stream
        handle = getattr(stream, "native_handle", None)
    else:
        handle = stream
    if not isinstance(handle, int | np.integer) or isinstance(handle, bool) or handle < 0:
        raise TypeError(f"stream must be a CuPy stream, a torch stream on a GPU or a handle, found {stream!r}")
    return int(handle)


class Interop(ABC):
    def __init__(self, memory: DeviceMemory, negative: Any) -> None:
        self._memory = memory
        self._negative = negative

    @abstractmethod
    def is_device_data(self, value: object) -> bool:
        """Whether `value` is an array that only kernels may read. A NumPy array never is."""

    @abstractmethod
    def adopt(self, value: object, name: str, writable: bool = False) -> Array:
        """Any library's device array as ours, over the same memory if that holds its values.

        `name` is for the error message.
        """

    def _adopt_torch(self, tensor: Any, name: str, writable: bool) -> Array:
        tensor = untracked(tensor, name, will_write=writable)
        if not tensor.is_neg():
            return self._from_dlpack(tensor)
        # DLPack drops the pending negation. `resolve_neg` would make a copy that only torch's own stream may use.
        if writable:
            raise ValueError(f"{name} must be writable, found a torch view with its negative bit set")
        stored = tensor.new_empty(0).set_(
            tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )
        array = self._from_dlpack(stored)
        return self._negative(array, out=self._memory.scratch(array.shape, array.dtype))

    @abstractmethod
    def _from_dlpack(self, value: Any) -> Array: ...
