"""GPU memory from CuPy's allocator, and copies to it that never make the host wait for the stream."""

import collections
import contextlib
import functools
import itertools
import math
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np
import numpy.typing as npt
from cupy.cuda import runtime

from qdequant.device.cuda import bindings
from qdequant.device.cuda.streams import is_capturing
from qdequant.device.host_bytes import Bytes, check_intact
from qdequant.device.host_memory import HostMemoryError, copy_in_threads
from qdequant.device.memory import Array, DeviceMemory
from qdequant.device.staging import SMALLEST_PIECE, Staging, Transfer
from qdequant.sizes import round_up

_POOL_UNIT = 512
_MAX_INLINE_BYTES = 16 * 1024
"""The driver puts a copy of up to 64 KB of pageable memory into the stream itself, and does not wait. Up to this size,
that was measured to be quicker than pinning."""
_PendingCopies = collections.deque[tuple[cupy.cuda.Event, object]]


class CudaMemory(DeviceMemory):
    address = operator.attrgetter("data.ptr")
    is_contiguous = operator.attrgetter("_c_contiguous")  # `flags` builds an object, which takes a microsecond

    def __init__(self) -> None:
        self._held_by_graphs: list[object] = []
        self._graph_pool = cupy.cuda.MemoryPool()
        self._scratch_pools: dict[int, cupy.cuda.MemoryPool] = {}
        self._pending_copies: dict[int, _PendingCopies] = collections.defaultdict(collections.deque)
        self._pending_lock = threading.Lock()
        self._staging = Staging()
        self._side_streams: dict[int, cupy.cuda.Stream] = {}

    def allocate(self, shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
        if not is_capturing():
            return cupy.ndarray(shape, dtype)
        # Any allocator but a plain pool may be stream-ordered: the graph would then allocate again at each replay.
        pool = getattr(cupy.cuda.get_allocator(), "__self__", None)
        with cupy.cuda.using_allocator((pool if isinstance(pool, cupy.cuda.MemoryPool) else self._graph_pool).malloc):
            return self._hold_for_graph(cupy.ndarray, shape, dtype)

    def _own_scratch(self, shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
        """Scratch from CuPy. A graph keeps its scratch for good, so its calls reuse a pool, stream by stream."""
        if not is_capturing():
            return cupy.ndarray(shape, dtype)
        capture = bindings.capture_id(cupy.cuda.get_current_stream().ptr)
        if capture not in self._scratch_pools:
            self._scratch_pools[capture] = cupy.cuda.MemoryPool(self._block_for_graph)
        return cupy.ndarray(
            shape, dtype, self._scratch_pools[capture].malloc(math.prod(shape) * np.dtype(dtype).itemsize)
        )

    def _block_for_graph(self, nbytes: int) -> cupy.cuda.MemoryPointer:
        block = self.allocate((nbytes,), np.uint8)
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(block.data.ptr, nbytes, block, block.device.id), 0)

    def write(self, array: Array, host: npt.NDArray[Any]) -> None:
        # A graph reads its pinned memory again at every replay, so it cannot share the staging buffers.
        if host.nbytes < 2 * SMALLEST_PIECE or is_capturing():
            check_intact(host)
            self._copy_from_host(host, [array.data.ptr])
        else:
            source = np.ascontiguousarray(host).reshape(-1).view(np.uint8)
            self._stage([Transfer(source, array.data.ptr)], lambda nbytes: None)

    def join_in_scratch(self, pieces: Sequence[bytes | memoryview]) -> Array:
        """Joins them in pinned memory, since a large temporary would have its pages faulted in at every call."""
        bounds, stream = [0, *itertools.accumulate(map(len, pieces))], cupy.cuda.get_current_stream()
        array, pinned = self.scratch((bounds[-1],), np.uint8), cupy.cuda.alloc_pinned_memory(bounds[-1])
        joined = np.frombuffer(pinned, np.uint8).data
        for piece, start in zip(pieces, bounds, strict=False):
            joined[start : start + len(piece)] = piece
        runtime.memcpyAsync(array.data.ptr, pinned.ptr, array.nbytes, runtime.memcpyHostToDevice, stream.ptr)
        self._hold_until_done(pinned, stream)
        return array

    def write_constant(
        self, modules: Sequence[Any], symbol: str, data: npt.NDArray[Any], targets: Sequence[Array] = ()
    ) -> None:
        self._copy_from_host(data, [module.address_of(symbol) for module in modules])

    def copy_to_constant(self, modules: Sequence[Any], symbol: str, data: Array, targets: Sequence[Array] = ()) -> None:
        source, stream = data.data.ptr, cupy.cuda.get_current_stream().ptr
        for module in modules:
            runtime.memcpyAsync(module.address_of(symbol), source, data.nbytes, runtime.memcpyDeviceToDevice, stream)

    def copy(self, target: Array, source: Array) -> None:
        if source.nbytes:
            target.data.copy_from_device_async(source.data, source.nbytes)

    def copy_aside(self, copies: Sequence[tuple[Array, Array]]) -> Callable[[], None]:
        current, device = cupy.cuda.get_current_stream(), runtime.getDevice()
        if device not in self._side_streams:
            self._side_streams[device] = cupy.cuda.Stream(non_blocking=True)
        side = self._side_streams[device]
        side.wait_event(current.record())
        for target, source in copies:
            runtime.memcpyAsync(target.data.ptr, source.data.ptr, source.nbytes, runtime.memcpyDefault, side.ptr)
        return functools.partial(current.wait_event, side.record())

    def free_bytes(self) -> int:
        pool = cupy.get_default_memory_pool()
        free: int = runtime.memGetInfo()[0] + pool.free_bytes()
        return min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free

    def release_unused(self) -> None:
        cupy.get_default_memory_pool().free_all_blocks()

    def hold_for_queued_work(self, array: Array) -> None:
        self._hold_until_done(array, cupy.cuda.get_current_stream())

    def upload_all(self, hosts: Sequence[Sequence[Bytes]], advance: Callable[[int], object]) -> list[Array]:
        if is_capturing():
            raise RuntimeError("a model cannot be loaded while the stream is capturing a CUDA graph")
        arrays, transfers = _allocate_all([sum(piece.size for piece in pieces) for pieces in hosts]), []
        for pieces, array in zip(hosts, arrays, strict=True):
            addresses = itertools.accumulate((piece.size for piece in pieces), initial=array.data.ptr)
            transfers += list(map(Transfer, pieces, addresses))
        self._stage(transfers, advance)
        return arrays

    def pin_all(self, hosts: Sequence[Sequence[Bytes]], advance: Callable[[int], object]) -> list[Array]:
        sizes = [sum(piece.size for piece in pieces) for pieces in hosts]
        arrays, copies = list[Array](), list[tuple[Bytes, Bytes]]()
        for pieces, size in zip(hosts, sizes, strict=True):
            array, rest = _pinned_array(size, sum(sizes[: len(arrays)]), sum(sizes))
            arrays.append(array)
            for piece in pieces:
                copies.append((piece, rest[: piece.size]))
                rest = rest[piece.size :]
        copy_in_threads(copies, advance)
        return arrays

    def download(self, array: Array) -> npt.NDArray[Any]:
        return array.get()  # type: ignore[no-any-return]

    def download_later(self, array: Array) -> Callable[[], npt.NDArray[Any]]:
        stream, pinned = cupy.cuda.get_current_stream(), cupy.cuda.alloc_pinned_memory(array.nbytes)
        runtime.memcpyAsync(pinned.ptr, array.data.ptr, array.nbytes, runtime.memcpyDeviceToHost, stream.ptr)
        self._hold_until_done(pinned, stream)
        done = stream.record(cupy.cuda.Event(disable_timing=True))
        host = np.frombuffer(pinned, array.dtype, array.size).reshape(array.shape)

        def wait() -> npt.NDArray[Any]:
            done.synchronize()
            return host

        return wait

    def _hold_for_graph(self, allocate: Callable[..., Any], *arguments: object) -> Any:
        with bindings.relaxed_capture():
            memory = allocate(*arguments)
        self._held_by_graphs.append(memory)
        return memory

    def _stage(self, transfers: Sequence[Transfer], advance: Callable[[int], object]) -> None:
        current, bus = cupy.cuda.get_current_stream(), _CopyStream()
        bus.stream.wait_event(current.record())  # queued work may still use the memory that the pool handed out
        try:
            self._staging.upload(transfers, bus, advance)
        finally:
            current.wait_event(bus.stream.record())

    def _copy_from_host(self, host: npt.NDArray[Any], addresses: Sequence[int]) -> None:
        if not host.nbytes or not addresses:
            return
        stream, capturing, pin = cupy.cuda.get_current_stream(), is_capturing(), cupy.cuda.alloc_pinned_memory
        if host.nbytes <= _MAX_INLINE_BYTES and not capturing:
            pageable = host.copy()  # `host` itself may be pinned, and would then be read only later
            source = pageable.ctypes.data
            for address in addresses:
                runtime.memcpyAsync(address, source, host.nbytes, runtime.memcpyHostToDevice, stream.ptr)
            return
        pinned = self._hold_for_graph(pin, host.nbytes) if capturing else pin(host.nbytes)
        np.frombuffer(pinned, np.uint8, host.nbytes).view(host.dtype).reshape(host.shape)[...] = host
        for address in addresses:
            runtime.memcpyAsync(address, pinned.ptr, host.nbytes, runtime.memcpyHostToDevice, stream.ptr)
        if not capturing:
            self._hold_until_done(pinned, stream)

    def _hold_until_done(self, memory: object, stream: cupy.cuda.Stream) -> None:
        """Keeps `memory` from returning to its pool until the stream's queued work is done."""
        with self._pending_lock:
            pending, spare_event = self._pending_copies[runtime.getDevice()], None
            while pending and pending[0][0].done:
                spare_event, _ = pending.popleft()
            pending.append((stream.record(spare_event), memory))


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


def _pinned_array(nbytes: int, done: int, total: int) -> tuple[Array, Bytes]:
    """The same bytes for kernels and for the host. CuPy's pool would round the size up to a power of two."""
    try:
        pinned = cupy.cuda.PinnedMemory(nbytes, runtime.hostAllocMapped)
    except runtime.CUDARuntimeError as error:
        raise HostMemoryError(
            f"the system lets only {done:,} of {total:,} bytes of host memory be pinned: {error}"
        ) from None
    for_kernels = cupy.cuda.UnownedMemory(pinned.ptr, nbytes, pinned, runtime.getDevice())
    for_host = np.frombuffer(cupy.cuda.PinnedMemoryPointer(pinned, 0), np.uint8, nbytes)
    return cupy.ndarray((nbytes,), np.uint8, cupy.cuda.MemoryPointer(for_kernels, 0)), for_host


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
