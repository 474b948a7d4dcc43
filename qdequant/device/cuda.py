"""The back end that runs kernels on NVIDIA GPUs, through CuPy."""

import collections
import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cupy
import numpy as np
import numpy.typing as npt
from cupy.cuda import function, runtime

from qdequant.device import cuda_modules
from qdequant.device.backend import Array, Backend, Module, Properties, is_on_gpu, stream_handle
from qdequant.device.host_bytes import Bytes, check_intact
from qdequant.device.staging import SMALLEST_PIECE, Staging, Transfer
from qdequant.sizes import round_up

_UNCHANGED = contextlib.nullcontext()
_DLPACK_NO_WAIT = -1
_POOL_UNIT = 512


class CudaBackend(Backend):
    xp = cupy

    def __init__(self) -> None:
        if runtime.getDeviceCount() == 0:
            raise RuntimeError("no device is visible")
        self._held_by_graphs: list[object] = []
        self._pending_copies: collections.deque[tuple[cupy.cuda.Event, object]] = collections.deque()
        self._pending_lock = threading.Lock()
        self._staging = Staging()

    def scope(self, stream: object, *arrays: Array) -> contextlib.AbstractContextManager[object]:
        device = None
        for array in arrays:
            if array is None:
                continue
            found = array.data.device_id if type(array) is cupy.ndarray else _foreign_device(array)
            if device is None:
                device = found
            elif found is not None and found != device:
                raise ValueError(f"all arrays must be on GPU {device}, found one on GPU {found}")
        if stream is None and (device is None or device == runtime.getDevice()):
            return _UNCHANGED
        return _switched(device, stream)

    def current_device(self) -> int:
        return runtime.getDevice()  # type: ignore[no-any-return]

    def properties(self) -> Properties:
        return _properties(runtime.getDevice())

    def is_capturing(self) -> bool:
        stream = cupy.cuda.get_current_stream()
        # The default stream cannot capture, and asking it while another stream does is an error.
        return bool(stream.ptr and stream.is_capturing())

    def is_device_data(self, value: object) -> bool:
        return is_on_gpu(value)

    def as_array(self, value: Any, name: str, writable: bool = False) -> Array:
        if isinstance(value, cupy.ndarray):
            return value
        if not is_on_gpu(value):
            raise TypeError(f"{name} must be an array on the GPU, found {type(value).__name__} on the host")
        if not hasattr(value, "__dlpack__"):
            if writable and value.__cuda_array_interface__["data"][1]:
                raise ValueError(f"{name} must be writable, found a read-only array")
            return self._from_array_interface(value)
        if getattr(value, "requires_grad", False):  # torch exports only tensors that autograd does not track
            value = value.detach()
        if self.is_capturing():  # a capturing stream must not wait for one outside the graph
            return cupy.from_dlpack(value.__dlpack__(stream=_DLPACK_NO_WAIT))
        return cupy.from_dlpack(value)

    def _from_array_interface(self, value: Any) -> Array:
        """`cupy.asarray` would block the host on the producer's stream; our stream waits for it instead."""
        producer = value.__cuda_array_interface__.get("stream")
        if producer is not None and not self.is_capturing():
            cupy.cuda.get_current_stream().wait_event(_as_stream(producer).record())
        return cupy.asarray(_WithoutStream(value))

    def address(self, array: Array) -> int:
        return array.data.ptr  # type: ignore[no-any-return]

    def upload(self, host: npt.NDArray[Any]) -> Array:
        array = self.scratch(host.shape, host.dtype)
        # A graph reads its pinned memory again at every replay, so it cannot share the staging buffers.
        if host.nbytes < 2 * SMALLEST_PIECE or self.is_capturing():
            check_intact(host)
            self._copy_from_host(host, [array.data.ptr])
        else:
            source = np.ascontiguousarray(host).reshape(-1).view(np.uint8)
            self._stage([Transfer(source, array.data.ptr)], lambda nbytes: None)
        return array

    def upload_all(self, hosts: Sequence[Bytes], advance: Callable[[int], object]) -> list[Array]:
        if self.is_capturing():
            raise RuntimeError("a model cannot be loaded while the stream is capturing a CUDA graph")
        arrays = _allocate_all([host.size for host in hosts])
        self._stage([Transfer(host, array.data.ptr) for host, array in zip(hosts, arrays, strict=True)], advance)
        return arrays

    def _stage(self, transfers: Sequence[Transfer], advance: Callable[[int], object]) -> None:
        current, bus = cupy.cuda.get_current_stream(), _CopyStream()
        bus.stream.wait_event(current.record())  # queued work may still use the memory that the pool handed out
        try:
            self._staging.upload(transfers, bus, advance)
        finally:
            current.wait_event(bus.stream.record())

    def download(self, array: Array) -> npt.NDArray[Any]:
        return array.get()  # type: ignore[no-any-return]

    def scratch(self, shape: int | tuple[int, ...], dtype: npt.DTypeLike) -> Array:
        return self._allocate(cupy.empty, shape, dtype)

    def _allocate(self, allocator: Callable[..., Any], *arguments: object) -> Any:
        if not self.is_capturing():
            return allocator(*arguments)
        with _relaxed_capture():
            memory = allocator(*arguments)
        self._held_by_graphs.append(memory)
        return memory

    def load_ptx(self, text: str) -> Module:
        return cuda_modules.load_ptx(text, runtime.getDevice())

    def load_cuda(self, source: str) -> Module:
        return cuda_modules.load_cuda(source, runtime.getDevice())

    def write_constant(self, modules: Sequence[Any], symbol: str, data: npt.NDArray[Any]) -> None:
        self._copy_from_host(data, [module.address_of(symbol) for module in modules])

    def prepare(self, *numbers: int) -> tuple[object, ...]:
        return tuple(map(function.CIntptr, numbers))

    def multiply_transposed(self, x: Array, w: Array, out: Array, scales: Array | None = None) -> None:
        from qdequant.device import cuda_blas  # loads cuBLAS, which nothing else needs

        cuda_blas.multiply_transposed(x, w, out, scales)

    def _copy_from_host(self, host: npt.NDArray[Any], addresses: Sequence[int]) -> None:
        """Copies through pinned memory, so that the host never waits for the stream."""
        if not host.nbytes or not addresses:
            return
        stream = cupy.cuda.get_current_stream()
        pinned = self._allocate(cupy.cuda.alloc_pinned_memory, host.nbytes)
        np.frombuffer(pinned, np.uint8, host.nbytes).view(host.dtype).reshape(host.shape)[...] = host
        for address in addresses:
            runtime.memcpyAsync(address, pinned.ptr, host.nbytes, runtime.memcpyHostToDevice, stream.ptr)
        if self.is_capturing():
            return
        # Pinned memory must not return to its pool while a copy from it is pending.
        with self._pending_lock:
            while self._pending_copies and self._pending_copies[0][0].done:
                self._pending_copies.popleft()
            self._pending_copies.append((stream.record(), pinned))


class _CopyStream:
    """The bus of one upload. The caller's stream will not do: a per-thread one means another in each thread."""

    def __init__(self) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self._device = runtime.getDevice()

    def attach(self) -> None:
        runtime.setDevice(self._device)

    def pin(self, nbytes: int) -> Bytes:
        return np.frombuffer(cupy.cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)

    def send(self, pinned: Bytes, address: int) -> Any:
        runtime.memcpyAsync(address, pinned.ctypes.data, pinned.size, runtime.memcpyHostToDevice, self.stream.ptr)
        return self.stream.record()


def _allocate_all(sizes: Sequence[int]) -> list[Array]:
    # The driver rounds each allocation up to 2 MiB. Out of one block left in the pool, the arrays are cut without
    # that waste, and each can still be freed alone. If there is no such block, they may yet fit in the pool's gaps.
    with contextlib.suppress(MemoryError):
        cupy.cuda.alloc(sum(round_up(size, _POOL_UNIT) for size in sizes))
    with contextlib.suppress(MemoryError):
        return [cupy.empty(size, np.uint8) for size in sizes]
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    free, total = runtime.memGetInfo()
    limit = f", and CuPy's pool is limited to {pool.get_limit():,}" if pool.get_limit() else ""
    raise MemoryError(
        f"out of GPU memory: {sum(sizes):,} bytes are needed, GPU {runtime.getDevice()} has {free:,} of {total:,} "
        f"free{limit}"
    )


class _WithoutStream:
    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.__cuda_array_interface__ = {**owner.__cuda_array_interface__, "stream": None}


class _StreamHandle:
    def __init__(self, handle: int) -> None:
        self.handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def _as_stream(stream: Any) -> cupy.cuda.Stream:
    if isinstance(stream, cupy.cuda.Stream):
        return stream
    return cupy.cuda.Stream.from_external(_StreamHandle(stream_handle(stream)))


def _foreign_device(value: Any) -> int | None:
    """The GPU that holds another library's array; None for anything that is not on one."""
    if not is_on_gpu(value):
        return None
    if hasattr(value, "__dlpack_device__"):
        return int(value.__dlpack_device__()[1])
    return int(cupy.asarray(_WithoutStream(value)).data.device_id)


@contextlib.contextmanager
def _switched(device: int | None, stream: object) -> Iterator[None]:
    with cupy.cuda.Device(device) as gpu:
        previous = cupy.cuda.get_current_stream()
        wanted = previous if stream is None else _as_stream(stream)
        if wanted.device_id not in (-1, gpu.id):
            raise ValueError(f"stream must be on GPU {gpu.id}, found one on GPU {wanted.device_id}")
        wanted.use()  # `with wanted` would forget a stream that the caller has set by `use`
        try:
            yield
        finally:
            previous.use()


@contextlib.contextmanager
def _relaxed_capture() -> Iterator[None]:
    """Lets this thread allocate during a capture in the strict mode that torch uses."""
    exchange = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1").cuThreadExchangeStreamCaptureMode
    mode = ctypes.c_int(runtime.streamCaptureModeRelaxed)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


@functools.cache
def _properties(device: int) -> Properties:
    found = runtime.getDeviceProperties(device)
    return Properties(
        name=found["name"].decode(),
        compute_capability=10 * found["major"] + found["minor"],
        multiprocessors=found["multiProcessorCount"],
        shared_bytes_per_block=found["sharedMemPerBlockOptin"],
        shared_bytes_per_multiprocessor=found["sharedMemPerMultiprocessor"],
    )
