"""Other libraries' GPU arrays as CuPy's, by DLPack or the CUDA array interface."""

from typing import Any

import cupy

from qdequant.device.cuda import streams
from qdequant.device.interop import Interop, is_on_gpu, is_torch_tensor
from qdequant.device.memory import Array

_DLPACK_NO_WAIT = -1


class CudaInterop(Interop):
    is_device_data = staticmethod(is_on_gpu)

    def adopt(self, value: Any, name: str, writable: bool = False) -> Array:
        if isinstance(value, cupy.ndarray):
            return value
        if not is_on_gpu(value):
            raise TypeError(f"{name} must be an array on the GPU, found {type(value).__name__} on the host")
        if is_torch_tensor(value):
            return self._adopt_torch(value, name, writable)
        if hasattr(value, "__dlpack__"):
            return self._from_dlpack(value)
        if writable and value.__cuda_array_interface__["data"][1]:
            raise ValueError(f"{name} must be writable, found a read-only array")
        return _from_array_interface(value)

    def _from_dlpack(self, value: Any) -> Array:
        if streams.is_capturing():  # a capturing stream must not wait for one outside the graph
            return cupy.from_dlpack(value.__dlpack__(stream=_DLPACK_NO_WAIT))
        if cupy.cuda.get_current_stream().ptr == streams.PER_THREAD:  # torch refuses it, and it follows the legacy one
            return cupy.from_dlpack(value.__dlpack__(stream=streams.LEGACY))
        return cupy.from_dlpack(value)


def device_of(value: Any) -> int | None:
    """The GPU that holds any library's array; None for anything that is not on one."""
    if not is_on_gpu(value):
        return None
    if hasattr(value, "__dlpack_device__"):
        return int(value.__dlpack_device__()[1])
    return int(cupy.asarray(_WithoutStream(value)).data.device_id)


def _from_array_interface(value: Any) -> Array:
    """Adopts the array, and has our stream wait for its producer's. `cupy.asarray` would block the host on that."""
    producer = value.__cuda_array_interface__.get("stream")
    if producer is not None and not streams.is_capturing():
        cupy.cuda.get_current_stream().wait_event(streams.as_stream(producer).record())
    return cupy.asarray(_WithoutStream(value))


class _WithoutStream:
    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.__cuda_array_interface__ = {**owner.__cuda_array_interface__, "stream": None}
