"""The back end that runs kernels on the CPU, on NumPy arrays."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from qdequant import emulator
from qdequant.device.backend import (
    AMPERE,
    DEFAULT_SHARED_BYTES,
    Array,
    Backend,
    Kernel,
    Module,
    Properties,
    is_on_gpu,
    stream_handle,
)
from qdequant.device.host_bytes import check_intact, copy_bytes
from qdequant.device.nvrtc import compile_to_ptx
from qdequant.dtypes import bfloat16

# The oldest GPU that runs every kernel, with few multiprocessors so that small inputs still split and loop.
_PROPERTIES = Properties(
    name="emulator",
    compute_capability=AMPERE,
    multiprocessors=4,
    shared_bytes_per_block=99 * 1024,
    shared_bytes_per_multiprocessor=100 * 1024,
)


class EmulatedModule:
    def __init__(self, text: str) -> None:
        self.module = emulator.Module(text)

    def kernel(self, name: str, max_shared_bytes: int = 0) -> Kernel:
        granted = min(max(max_shared_bytes, DEFAULT_SHARED_BYTES), _PROPERTIES.shared_bytes_per_block)

        def launch(
            grid: tuple[int, ...], block: tuple[int, ...], args: tuple[Any, ...], *, shared_mem: int = 0
        ) -> None:
            if shared_mem > granted:
                raise emulator.EmulatorError(f"{name} may use {granted} bytes of shared memory, not {shared_mem}")
            arrays = {f"argument {i}": value for i, value in enumerate(args) if isinstance(value, np.ndarray)}
            parameters = b""
            for value in args:
                scalar = np.asarray(value.ctypes.data if isinstance(value, np.ndarray) else value)
                parameters += bytes(-len(parameters) % scalar.dtype.alignment) + scalar.tobytes()
            self.module.launch(name, grid, block, parameters, arrays, shared_mem)

        return launch


_load_ptx = functools.cache(EmulatedModule)


class EmulatedBackend(Backend):
    xp = np

    def scope(self, stream: object, *arrays: Array) -> contextlib.AbstractContextManager[object]:
        if stream is not None:
            stream_handle(stream)
        return contextlib.nullcontext()

    def current_device(self) -> int:
        return 0

    def properties(self) -> Properties:
        return _PROPERTIES

    def is_capturing(self) -> bool:
        return False

    def is_device_data(self, value: object) -> bool:
        return hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)

    def as_array(self, value: Any, name: str, writable: bool = False) -> Array:
        array = value if isinstance(value, np.ndarray) else self._from_dlpack(value, name)
        if writable and not array.flags.writeable:
            raise ValueError(f"{name} must be writable, found a read-only array")
        return array

    def _from_dlpack(self, value: Any, name: str) -> Array:
        if is_on_gpu(value) or not self.is_device_data(value):
            raise TypeError(f"under the emulator {name} must be an array on the CPU, found {type(value).__name__}")
        if str(getattr(value, "dtype", "")) == "torch.bfloat16":  # which NumPy's DLPack import refuses
            import torch

            return np.from_dlpack(value.view(torch.int16)).view(bfloat16())
        return np.from_dlpack(value)

    def address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def upload(self, host: npt.NDArray[Any]) -> Array:
        check_intact(host)
        return np.array(host, order="C")

    def upload_all(self, hosts: Sequence[npt.NDArray[np.uint8]], advance: Callable[[int], object]) -> list[Array]:
        try:
            arrays = [np.empty(host.size, np.uint8) for host in hosts]
        except MemoryError:
            raise MemoryError(f"out of memory: {sum(host.size for host in hosts):,} bytes are needed") from None
        for host, array in zip(hosts, arrays, strict=True):
            copy_bytes(host, array)
            advance(host.size)
        return arrays

    def download(self, array: Array) -> npt.NDArray[Any]:
        return np.array(array)

    def load_ptx(self, text: str) -> Module:
        return _load_ptx(text)

    def load_cuda(self, source: str) -> Module:
        return EmulatedModule(compile_to_ptx(source))

    def write_constant(self, modules: Sequence[Module], symbol: str, data: npt.NDArray[Any]) -> None:
        for module in modules:
            assert isinstance(module, EmulatedModule)
            module.module.write_symbol(symbol, data)

    def multiply_transposed(self, x: Array, w: Array, out: Array, scales: Array | None = None) -> None:
        with np.errstate(all="ignore"):
            out[...] = x.astype(np.float32) @ w.astype(np.float32).T * (1 if scales is None else scales[0])
