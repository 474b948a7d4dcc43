"""Device memory: where it comes from, and copies to and from it."""

import contextlib
import contextvars
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from qdequant.device.driver import Module
from qdequant.device.host_bytes import Bytes

Array: TypeAlias = Any
"""A `cupy.ndarray`, or a `numpy.ndarray` under the emulator."""

ScratchAllocator = Callable[[tuple[int, ...], npt.DTypeLike], Array]
"""Gives a C-contiguous array, aligned to 16 bytes, that the current stream may use until the array is dropped."""

_scratch_allocator: contextvars.ContextVar[ScratchAllocator | None] = contextvars.ContextVar("scratch", default=None)


@contextlib.contextmanager
def scratch_from(allocator: ScratchAllocator) -> Iterator[None]:
    """Has this thread's calls take their scratch from `allocator`, which then answers for it in graphs too."""
    token = _scratch_allocator.set(allocator)
    try:
        yield
    finally:
        _scratch_allocator.reset(token)


class DeviceMemory(ABC):
    address: Callable[[Array], int]
    is_contiguous: Callable[[Array], bool]

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
        """Memory that outlives the call. During graph capture it is never freed, since replays will use it again."""

    @abstractmethod
    def write(self, array: Array, host: npt.NDArray[Any]) -> None:
        """Fills a C-contiguous array of the same shape and dtype, in stream order. `host` may change at once."""

    @abstractmethod
    def write_constant(
        self, modules: Sequence[Module], symbol: str, data: npt.NDArray[Any], targets: Sequence[Array] = ()
    ) -> None:
        """Copies `data` to the start of a `__constant__` variable of each module, in stream order.

        `targets` are the arrays whose addresses it holds. The emulator lets the modules' kernels touch those.
        """

    @abstractmethod
    def copy_to_constant(
        self, modules: Sequence[Module], symbol: str, data: Array, targets: Sequence[Array] = ()
    ) -> None:
        """As `write_constant`, from a C-contiguous array on the device."""

    @abstractmethod
    def copy(self, target: Array, source: Array) -> None:
        """Copies between C-contiguous device arrays of one size, in stream order and with no kernel to compile."""

    @abstractmethod
    def copy_aside(self, copies: Sequence[tuple[Array, Array]]) -> Callable[[], None]:
        """Has the copy engine fill each target from its source, after the stream's queued work but beside its next.

        It gives what makes the stream wait for that. Until then, the targets may hold anything.
        """

    @abstractmethod
    def free_bytes(self) -> int:
        """About how much `allocate` could still give."""

    @abstractmethod
    def release_unused(self) -> None:
        """Gives the memory that no array holds back to the driver."""

    @abstractmethod
    def hold_for_queued_work(self, array: Array) -> None:
        """Keeps the array alive until the current stream's work is done, which its own stream may know nothing of."""

    @abstractmethod
    def upload_all(self, hosts: Sequence[Sequence[Bytes]], advance: Callable[[int], object]) -> list[Array]:
        """Uploads many flat byte arrays, each joined from some pieces. Calls `advance` with each number of bytes done.

        If they do not all fit, raises a `MemoryError` that says how much was needed, and keeps none of them.
        """

    @abstractmethod
    def pin_all(self, hosts: Sequence[Sequence[Bytes]], advance: Callable[[int], object]) -> list[Array]:
        """As `upload_all`, but the arrays lie in pinned host memory, which kernels read across the bus.

        Ask `check_host_room` first, for all that is to be pinned.
        """

    @abstractmethod
    def download(self, array: Array) -> npt.NDArray[Any]:
        """A host copy of the array. Waits for the current stream."""

    def download_later(self, array: Array) -> Callable[[], npt.NDArray[Any]]:
        """Queues a copy of a C-contiguous array, and gives what waits for just that."""
        host = self.download(array)
        return lambda: host

    def scratch(self, shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
        """Memory that only this call uses."""
        return (_scratch_allocator.get() or self._own_scratch)(shape, dtype)

    def _own_scratch(self, shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
        return self.allocate(shape, dtype)

    def upload(self, host: npt.NDArray[Any]) -> Array:
        self.write(array := self.allocate(host.shape, host.dtype), host)
        return array

    def upload_to_scratch(self, host: npt.NDArray[Any]) -> Array:
        self.write(array := self.scratch(host.shape, host.dtype), host)
        return array

    def join_in_scratch(self, pieces: Sequence[bytes | memoryview]) -> Array:
        """Uploads the pieces' bytes, one after another."""
        return self.upload_to_scratch(np.frombuffer(b"".join(pieces), np.uint8))

    def contiguous(self, array: Array, alignment: int = 1) -> Array:
        """`array` if it is C-contiguous and aligned to that many bytes, else a scratch copy that is."""
        if self.is_contiguous(array) and self.address(array) % alignment == 0:
            return array
        copy = self.scratch(array.shape, array.dtype)
        copy[...] = array
        return copy
