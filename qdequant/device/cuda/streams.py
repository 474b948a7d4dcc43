"""Which stream the work goes on."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import cupy
from cupy.cuda import get_current_stream, runtime

from qdequant.device import torch_internals
from qdequant.device.cuda import bindings
from qdequant.device.interop import stream_handle

LEGACY: int = runtime.streamLegacy
"""The default stream, which is also handle 0. It cannot capture, and asking it while another does is an error."""
PER_THREAD: int = runtime.streamPerThread
_ANY_DEVICE = -1


def is_capturing() -> bool:
    handle = get_current_stream().ptr
    return handle > LEGACY and bool(runtime.streamIsCapturing(handle))


def capture_by_torch(device: int) -> int | None:
    """The stream of an open `torch.cuda.graph`, unless CuPy's captures too. Work on another would miss the graph."""
    torch: Any = sys.modules["torch"]
    if not torch.cuda.is_initialized():
        return None
    handle = torch_internals.current_stream(device)
    if handle <= LEGACY or not runtime.streamIsCapturing(handle):
        return None
    with cupy.cuda.Device(device):
        return None if is_capturing() else handle


@contextlib.contextmanager
def switched(device: int | None, stream: object) -> Iterator[None]:
    with cupy.cuda.Device(device) as gpu:
        previous = get_current_stream()
        wanted = previous if stream is None else as_stream(stream)
        if (owner := _device_of(stream, wanted)) not in (_ANY_DEVICE, gpu.id):
            raise ValueError(f"stream must be on GPU {gpu.id}, found one on GPU {owner}")
        wanted.use()  # `with wanted` would forget a stream that the caller has set by `use`
        try:
            yield
        finally:
            previous.use()


def as_stream(stream: Any) -> cupy.cuda.Stream:
    if isinstance(stream, cupy.cuda.Stream):
        return stream
    return cupy.cuda.Stream.from_external(_StreamHandle(stream_handle(stream)))


class _StreamHandle:
    def __init__(self, handle: int) -> None:
        self.handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def _device_of(given: object, stream: cupy.cuda.Stream) -> int:
    """The stream's GPU. CuPy knows it only for streams that it made, and torch for all of its own."""
    if stream.ptr <= PER_THREAD:  # each GPU has a default stream under that handle
        return _ANY_DEVICE
    device = int(getattr(given, "device_index", stream.device_id))
    if device == _ANY_DEVICE and runtime.getDeviceCount() > 1:
        return bindings.device_of_stream(stream.ptr)
    return device
