"""The GPUs, and the modules on each."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import cupy
from cupy.cuda import runtime

from qdequant.device.compiler import assemble_for_gpu, compile_for_gpu
from qdequant.device.cuda import bindings, streams
from qdequant.device.cuda.graphs import CudaRecorder, recording
from qdequant.device.cuda.interop import device_of
from qdequant.device.cuda.modules import CudaChain, CudaModule, TorchChain, unload_dropped
from qdequant.device.driver import PASCAL, Driver, Module, Properties
from qdequant.device.torch_internals import is_imported

_UNCHANGED = contextlib.nullcontext()
_assembled: dict[tuple[str, int], bytes] = {}
"""What `compile_ptx` made of a text for a device."""
_shared_modules: dict[tuple[str, int], CudaModule] = {}
"""Threads that load one at once must all get the one that is kept, since a graph does not keep its kernels loaded."""


class CudaDriver(Driver):
    current_device = staticmethod(runtime.getDevice)
    is_capturing = staticmethod(streams.is_capturing)
    chain = staticmethod(CudaChain)
    torch_chain = staticmethod(TorchChain)
    recorder = staticmethod(CudaRecorder)

    def scope(self, stream: object, *arrays: Any) -> contextlib.AbstractContextManager[object]:
        device = None
        for array in arrays:
            if array is None:
                continue
            found = array.data.device_id if type(array) is cupy.ndarray else device_of(array)
            if device is None:
                device = found
            elif found is not None and found != device:
                raise ValueError(f"all arrays must be on GPU {device}, found one on GPU {found}")
        if stream is None:
            current = runtime.getDevice()
            if is_imported("torch"):
                stream = streams.capture_by_torch(current if device is None else device)
            if stream is None and (device is None or device == current):
                return _UNCHANGED
        return streams.switched(device, stream)

    def properties(self) -> Properties:
        return _properties(runtime.getDevice())

    def load_ptx(self, text: str) -> Module:
        self.properties().require(PASCAL, "qdequant")
        if (key := (text, runtime.getDevice())) not in _shared_modules:
            _shared_modules.setdefault(key, CudaModule(_assembled.get(key) or text.encode("ascii")))
        return _shared_modules[key]

    def load_cuda(self, source: str) -> Module:
        if not self.is_capturing():
            unload_dropped()
        return CudaModule(compile_for_gpu(source, self.properties().compute_capability))

    def compile_ptx(self, text: str) -> None:
        if (key := (text, runtime.getDevice())) not in _assembled:
            _assembled[key] = assemble_for_gpu(text, self.properties().compute_capability)

    def compile_cuda(self, source: str) -> None:
        compile_for_gpu(source, self.properties().compute_capability)

    def aside(self, work: Callable[[], object]) -> Callable[[], None]:
        return graph.branch(work) if (graph := recording.get()) else super().aside(work)

    def new_stream(self) -> object:
        return cupy.cuda.Stream(non_blocking=True)

    def synchronize(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def record(self) -> Callable[[], None]:
        return cupy.cuda.get_current_stream().record().synchronize  # type: ignore[no-any-return]

    def attach(self, device: int) -> None:
        runtime.setDevice(device)
        bindings.relax_capture()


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
