"""Loads PTX and CUDA C++ as `cupy.RawModule`s."""

import collections
import functools
import itertools
import os
import weakref

import cupy
from cupy.cuda import compiler, nvrtc, runtime

from qdequant.device import disk_cache
from qdequant.device.backend import DEFAULT_SHARED_BYTES, Kernel
from qdequant.device.nvrtc import OPTIONS


class CudaModule:
    def __init__(self, raw: cupy.RawModule) -> None:
        self.raw = raw
        self._kernels: dict[str, cupy.RawKernel] = {}
        self._addresses: dict[str, int] = {}

    def kernel(self, name: str, max_shared_bytes: int = 0) -> Kernel:
        if name not in self._kernels:
            self._kernels[name] = self.raw.get_function(name)
        kernel = self._kernels[name]
        if max_shared_bytes > DEFAULT_SHARED_BYTES and max_shared_bytes > kernel.max_dynamic_shared_size_bytes:
            kernel.max_dynamic_shared_size_bytes = max_shared_bytes
        return kernel  # type: ignore[no-any-return]

    def address_of(self, symbol: str) -> int:
        if symbol not in self._addresses:
            self._addresses[symbol] = self.raw.get_global(symbol).ptr
        return self._addresses[symbol]


@functools.cache
def load_ptx(text: str, device: int) -> CudaModule:
    return CudaModule(cupy.RawModule(path=str(disk_cache.stored(text.encode("ascii"), ".ptx"))))


class _Copies:
    """The loaded copies of one cubin on one device. CuPy never unloads a module, so dropped copies are reused."""

    # One count for all: two sources may give the same cubin, and two threads may compile the same source.
    _numbers = itertools.count()

    def __init__(self, cubin: bytes) -> None:
        self._cubin = cubin
        self._idle: collections.deque[cupy.RawModule] = collections.deque()

    def take(self) -> CudaModule:
        try:
            raw = self._idle.pop()
        except IndexError:
            raw = self._load()
        else:
            runtime.deviceSynchronize()  # its last owner's kernels may still be reading the bank
        module = CudaModule(raw)
        weakref.finalize(module, self._idle.append, raw)
        return module

    def _load(self) -> cupy.RawModule:
        # CuPy keeps one module, and so one constant bank, per path: each copy spells the path differently.
        path = disk_cache.stored(self._cubin, ".cubin")
        detour = "".join(f".{os.sep * (1 + int(bit))}" for bit in f"{next(self._numbers):b}")
        raw = cupy.RawModule(path=f"{path.parent}{os.sep}{detour}{path.name}")
        raw.compile()
        return raw


@functools.cache
def _copies(source: str, device: int) -> _Copies:
    key = f"{nvrtc.getVersion()} {OPTIONS} {cupy.cuda.Device(device).compute_capability} {source}"
    return _Copies(disk_cache.remembered(key, lambda: compiler.compile_using_nvrtc(source, OPTIONS)[0]))


def load_cuda(source: str, device: int) -> CudaModule:
    return _copies(source, device).take()
