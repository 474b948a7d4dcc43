"""The one way to load a module, and the one way to launch its kernels.

A plain `cupy.RawModule` looks its code up by path or source, in a table that `cupy.clear_memo` empties. So two of
them may share a constant bank, and one may come to have two. These subclasses own their code instead.
"""

import collections
import contextlib
import struct
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver, get_current_stream, runtime

from qdequant.device import torch_internals
from qdequant.device.cuda import bindings
from qdequant.device.cuda.graphs import recording
from qdequant.device.driver import DEFAULT_SHARED_BYTES, Geometry
from qdequant.structs import Struct

_dropped: dict[int, collections.deque[cupy.cuda.Module]] = collections.defaultdict(collections.deque)
_shared_limit_lock = threading.Lock()


class CudaModule(cupy.RawModule):  # type: ignore[misc]
    def __init__(self, image: bytes) -> None:
        """`image` is PTX or a cubin."""
        super().__init__(path="<bytes>")
        self._loaded = cupy.cuda.Module()
        self._loaded.load(image)
        self._addresses: dict[str, int] = {}
        # The collector may run during a capture, or while kernels are queued, so unloading waits for a safe time.
        weakref.finalize(self, _dropped[runtime.getDevice()].append, self._loaded)

    @property
    def module(self) -> cupy.cuda.Module:
        return self._loaded

    def compile(self, log_stream: object = None) -> None:
        """There is nothing left to do."""

    def get_function(self, name: str) -> cupy.RawKernel:
        return _OwnedKernel(self, name)

    def entry(self, name: str, parameters: Struct, max_shared_bytes: int = 0) -> "CudaKernel":
        kernel = CudaKernel(self, name, parameters)
        with _shared_limit_lock:  # or a thread that needs less could undo what another has just raised
            if max_shared_bytes > DEFAULT_SHARED_BYTES and max_shared_bytes > kernel.max_dynamic_shared_size_bytes:
                kernel.max_dynamic_shared_size_bytes = max_shared_bytes
        return kernel

    def address_of(self, symbol: str) -> int:
        if symbol not in self._addresses:
            self._addresses[symbol] = self.get_global(symbol).ptr
        return self._addresses[symbol]


def unload_dropped() -> None:
    """Unloads the current device's modules that nothing holds any more. Waits for the device, if there are any."""
    dropped, unloading = _dropped[runtime.getDevice()], []
    with contextlib.suppress(IndexError):
        while True:
            unloading.append(dropped.popleft())
    if unloading:
        runtime.deviceSynchronize()


class _OwnedKernel(cupy.RawKernel):  # type: ignore[misc]
    def __init__(self, module: CudaModule, name: str) -> None:
        super().__init__(None, name)
        self._owner = module
        self._function = module.module.get_function(name)

    @property
    def kernel(self) -> cupy.cuda.Function:
        return self._function

    def compile(self, log_stream: object = None) -> None:
        """There is nothing left to do."""


class CudaKernel(_OwnedKernel):
    def __init__(self, module: CudaModule, name: str, parameters: Struct) -> None:
        super().__init__(module, name)
        self._handle, self._device = self._function.ptr, runtime.getDevice()
        self._flatten, self._pack = parameters.flatten, parameters.packer.pack_into
        self._pointers = [at for at, _ in parameters.pointers]
        self._buffers = _ParameterBuffers(parameters)

    def launch(self, geometry: Geometry, parameters: Mapping[str, Any]) -> None:
        values, (buffer, table) = self._flatten(parameters), self._buffers.own
        for at in self._pointers:
            values[at] = 0 if (array := values[at]) is None else array.data.ptr
        self._pack(buffer, 0, *values)
        if graph := recording.get():
            graph.add(self._handle, geometry, table)
            return
        (x, y, z), (width, height, depth), shared_bytes, cluster, dependent = geometry
        stream = get_current_stream(self._device).ptr
        if cluster or dependent:
            bindings.checked(bindings.prepared_launch(self._handle, geometry, stream, table)())
        else:
            driver.launchKernel(self._handle, x, y, z, width, height, depth, shared_bytes, stream, table, 0)


class CudaChain:
    """Packs the numbers once, and the pointers once for all kernels."""

    def __init__(
        self, launches: Sequence[tuple[Any, Geometry]], parameters: Struct, numbers: Mapping[str, int]
    ) -> None:
        self._launches, self._device = launches, runtime.getDevice()
        pointers = {name: 0 for _, name in parameters.pointers}
        self._numbers = parameters.pack(**pointers, **numbers)[parameters.offsets[len(pointers)] :]
        self._pack = struct.Struct(f"<{len(pointers)}Q{len(self._numbers)}s").pack_into
        self._buffers = _ParameterBuffers(parameters)
        self._prepared: tuple[tuple[int, int] | None, list[Callable[[], bindings.Reply]]] = None, []
        """The launches that were prepared for the last stream and thread."""

    def __call__(self, arrays: Sequence[Any]) -> None:
        self._launch([0 if array is None else array.data.ptr for array in arrays], get_current_stream(self._device).ptr)

    def _launch(self, addresses: list[int], stream: int) -> None:
        buffer, table = self._buffers.own
        self._pack(buffer, 0, *addresses, self._numbers)
        if graph := recording.get():
            for kernel, geometry in self._launches:
                graph.add(kernel.kernel.ptr, geometry, table)
            return
        key, launches = self._prepared
        if key != (wanted := (stream, table)):
            launches = [bindings.prepared_launch(kernel.kernel.ptr, shape, *wanted) for kernel, shape in self._launches]
            self._prepared = wanted, launches
        for launch in launches:
            bindings.checked(launch())


class TorchChain(CudaChain):
    def __call__(self, tensors: Sequence[Any]) -> None:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        self._launch(addresses, torch_internals.current_stream(self._device))


class _ParameterBuffers(threading.local):
    """Each thread's packed parameters, and a table of their addresses. A kernel that takes a struct reads the first."""

    def __init__(self, parameters: Struct) -> None:
        runtime.setDevice(runtime.getDevice())  # a new thread has no context, and the driver will not make one
        buffer = bytearray(parameters.size)
        start = np.frombuffer(buffer, np.uint8).ctypes.data
        self._table = np.array([start + offset for offset in parameters.offsets], np.uintp)
        self.own = buffer, self._table.ctypes.data
