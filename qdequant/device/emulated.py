"""The back end that runs kernels on the CPU, on NumPy arrays."""

import contextlib
import contextvars
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from qdequant import emulator
from qdequant.device.backend import Backend
from qdequant.device.compiler import compile_to_ptx
from qdequant.device.driver import (
    AMPERE,
    DEFAULT_SHARED_BYTES,
    HOPPER,
    Chain,
    Driver,
    Geometry,
    Kernel,
    Launches,
    Module,
    Properties,
)
from qdequant.device.host_bytes import Bytes, check_intact, copy_bytes
from qdequant.device.interop import Interop, from_host_dlpack, is_on_gpu, is_torch_tensor, stream_handle
from qdequant.device.memory import Array, DeviceMemory
from qdequant.structs import Struct

# The oldest GPU that runs every kernel, with few multiprocessors so that small inputs still split and loop.
_PROPERTIES = Properties(
    name="emulator",
    compute_capability=AMPERE,
    multiprocessors=4,
    shared_bytes_per_block=99 * 1024,
    shared_bytes_per_multiprocessor=100 * 1024,
)
_FREE_BYTES = 8 * 2**30

_recording: contextvars.ContextVar[list[Callable[[], None]] | None] = contextvars.ContextVar("recording", default=None)
"""The launches of the graph that this thread is recording."""


def open_backend() -> Backend:
    memory = _EmulatedMemory()
    return Backend(np, _EmulatedDriver(), memory, _EmulatedInterop(memory, np.negative), _multiply_transposed)


@dataclass(frozen=True)
class _EmulatedKernel:
    driver: Driver
    module: "_EmulatedModule"
    name: str
    struct: Struct
    max_shared_bytes: int

    def launch(self, geometry: Geometry, parameters: Mapping[str, Any]) -> None:
        if (graph := _recording.get()) is not None:
            graph.append(functools.partial(self.launch, geometry, dict(parameters)))
            return
        grid, block, shared_bytes, cluster, dependent = geometry
        properties = self.driver.properties()  # anew each time, since tests pretend to have other GPUs
        if cluster or dependent:
            properties.require(HOPPER, "a cluster or a dependent launch")
        if cluster:
            raise emulator.EmulatorError("the emulator has no clusters")
        granted = min(max(self.max_shared_bytes, DEFAULT_SHARED_BYTES), properties.shared_bytes_per_block)
        if shared_bytes > granted:
            raise emulator.EmulatorError(f"{self.name} may use {granted} bytes of shared memory, not {shared_bytes}")
        values = self.struct.flatten(parameters)
        arrays = {name: values[at] for at, name in self.struct.pointers if values[at] is not None}
        for at, name in self.struct.pointers:
            values[at] = arrays[name].ctypes.data if name in arrays else 0
        arrays |= self.module.targets
        self.module.launch(self.name, grid, block, self.struct.packer.pack(*values), arrays, shared_bytes, dependent)


class _EmulatedModule(emulator.Module):
    def __init__(self, driver: Driver, ptx_text: str) -> None:
        super().__init__(ptx_text)
        self._driver = driver
        self.targets: dict[str, Array] = {}

    def entry(self, name: str, parameters: Struct, max_shared_bytes: int = 0) -> Kernel:
        return _EmulatedKernel(self._driver, self, name, parameters, max_shared_bytes)


_load_ptx = functools.cache(_EmulatedModule)


class _EmulatedRecorder:
    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        launches: list[Callable[[], None]] = []
        token = _recording.set(launches)
        try:
            work()
        finally:
            _recording.reset(token)
        return lambda: [launch() for launch in launches]


class _EmulatedDriver(Driver):
    """Nothing is ever queued, so there is only one stream."""

    recorder = _EmulatedRecorder

    def scope(self, stream: object, *arrays: Any) -> contextlib.AbstractContextManager[object]:
        if stream is not None:
            stream_handle(stream)
        return contextlib.nullcontext()

    def current_device(self) -> int:
        return 0

    def properties(self) -> Properties:
        return _PROPERTIES

    def is_capturing(self) -> bool:
        return False

    def load_ptx(self, text: str) -> Module:
        return _load_ptx(self, text)

    def load_cuda(self, source: str) -> Module:
        return _EmulatedModule(self, compile_to_ptx(source, _PROPERTIES.compute_capability))

    def compile_ptx(self, text: str) -> None:
        """Modules are parsed as they load."""

    def compile_cuda(self, source: str) -> None:
        compile_to_ptx(source, _PROPERTIES.compute_capability)

    def new_stream(self) -> object:
        return None

    def synchronize(self) -> None:
        """All work is done already."""

    def attach(self, device: int) -> None:
        """Any thread is ready."""

    def torch_chain(self, launches: Launches, parameters: Struct, numbers: Mapping[str, int]) -> Chain:
        launch = self.chain(launches, parameters, numbers)
        return lambda tensors: launch([None if each is None else from_host_dlpack(each.detach()) for each in tensors])


class _EmulatedMemory(DeviceMemory):
    address = operator.attrgetter("ctypes.data")
    is_contiguous = operator.attrgetter("flags.c_contiguous")

    def allocate(self, shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
        return np.empty(shape, dtype)

    def write(self, array: Array, host: npt.NDArray[Any]) -> None:
        check_intact(host)
        array[...] = host

    def write_constant(
        self, modules: Sequence[Module], symbol: str, data: npt.NDArray[Any], targets: Sequence[Array] = ()
    ) -> None:
        for module in modules:
            assert isinstance(module, _EmulatedModule)
            module.write_symbol(symbol, data)
            module.targets = {f"{symbol}'s array {i}": array for i, array in enumerate(targets)}

    copy_to_constant = write_constant

    def copy(self, target: Array, source: Array) -> None:
        assert self.is_contiguous(target)
        assert self.is_contiguous(source)
        target[...] = source

    def copy_aside(self, copies: Sequence[tuple[Array, Array]]) -> Callable[[], None]:
        """It spoils the targets at once and fills them as late as it may, so that a missing wait shows."""
        for target, _ in copies:
            target.view(np.uint8).fill(0xFF)

        def finish() -> None:
            for target, source in copies:
                self.copy(target, source)

        return finish

    def free_bytes(self) -> int:
        return _FREE_BYTES

    def release_unused(self) -> None:
        """NumPy keeps none."""

    def hold_for_queued_work(self, array: Array) -> None:
        """Nothing is ever queued."""

    def upload_all(self, hosts: Sequence[Sequence[Bytes]], advance: Callable[[int], object]) -> list[Array]:
        sizes = [sum(piece.size for piece in pieces) for pieces in hosts]
        try:
            arrays = [np.empty(size, np.uint8) for size in sizes]
        except MemoryError:
            raise MemoryError(f"out of memory: {sum(sizes):,} bytes are needed") from None
        for pieces, rest in zip(hosts, arrays, strict=True):
            for piece in pieces:
                copy_bytes(piece, rest[: piece.size])
                advance(piece.size)
                rest = rest[piece.size :]
        return arrays

    pin_all = upload_all

    def download(self, array: Array) -> npt.NDArray[Any]:
        return np.array(array)


class _EmulatedInterop(Interop):
    def is_device_data(self, value: object) -> bool:
        return hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)

    def adopt(self, value: Any, name: str, writable: bool = False) -> Array:
        if isinstance(value, np.ndarray):
            array = value
        elif is_on_gpu(value) or not self.is_device_data(value):
            raise TypeError(f"under the emulator {name} must be an array on the CPU, found {type(value).__name__}")
        else:
            array = self._adopt_torch(value, name, writable) if is_torch_tensor(value) else self._from_dlpack(value)
        if writable and not array.flags.writeable:
            raise ValueError(f"{name} must be writable, found a read-only array")
        return array

    def _from_dlpack(self, value: Any) -> Array:
        return from_host_dlpack(value)


def _multiply_transposed(x: Array, w: Array, out: Array, scales: Array | None = None) -> None:
    with np.errstate(all="ignore"):
        out[...] = x.astype(np.float32) @ w.astype(np.float32).T * (1 if scales is None else scales[0])
