"""What the rest of the library may ask of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

from qdequant.errors import NoDeviceError

Array: TypeAlias = Any
"""A `cupy.ndarray`, or a `numpy.ndarray` under the emulator."""

AMPERE = 80
"""The first compute capability with `cp.async` and `mma.m16n8k16`."""
DEFAULT_SHARED_BYTES = 48 * 1024
"""What a block may have without asking."""

_DRIVER_SHARED_BYTES = 1024  # in each block
_DLPACK_GPU_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged


def is_on_gpu(value: Any) -> bool:
    """Whether `value` is some library's array in GPU memory. Needs no GPU itself."""
    if type(value).__module__ == "cupy":  # asking it takes microseconds
        return True
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in _DLPACK_GPU_DEVICES
    return hasattr(value, "__cuda_array_interface__")


def stream_handle(stream: Any) -> int:
    """The `cudaStream_t` of a CuPy or torch stream, or a handle itself."""
    handle = (
        stream.__cuda_stream__()[1] if hasattr(stream, "__cuda_stream__") else getattr(stream, "cuda_stream", stream)
    )
    if not isinstance(handle, int | np.integer) or isinstance(handle, bool) or handle < 0:
        raise TypeError(f"stream must be a CuPy stream, a torch stream or a handle, found {stream!r}")
    return int(handle)


@dataclass(frozen=True)
class Properties:
    name: str
    compute_capability: int
    """90 for sm_90."""
    multiprocessors: int
    shared_bytes_per_block: int
    """The most that `Module.kernel` can grant."""
    shared_bytes_per_multiprocessor: int

    def blocks_that_fit(self, shared_bytes: int) -> int:
        """How many blocks of that size a multiprocessor's shared memory holds."""
        return self.shared_bytes_per_multiprocessor // (shared_bytes + _DRIVER_SHARED_BYTES)

    def require_ampere(self, what: str) -> None:
        if self.compute_capability < AMPERE:
            raise NoDeviceError(
                f"{what} needs a GPU of compute capability {AMPERE / 10} (Ampere) or later, "
                f"found {self.compute_capability / 10} ({self.name})"
            )


class Kernel(Protocol):
    def __call__(
        self, grid: tuple[int, ...], block: tuple[int, ...], args: tuple[Any, ...], *, shared_mem: int = 0
    ) -> None:
        """Launches on the current stream. Arrays go by address, Python ints as 64 bits, NumPy scalars as they are."""


class Module(Protocol):
    def kernel(self, name: str, max_shared_bytes: int = 0) -> Kernel:
        """Looks up an entry point. More shared memory than `DEFAULT_SHARED_BYTES` must be asked for here."""


class Backend(ABC):
    """A kind of device. Work goes to its current device and stream, which `scope` sets."""

    xp: ModuleType
    """`cupy` or `numpy`."""

    @abstractmethod
    def scope(self, stream: object, *arrays: Array) -> AbstractContextManager[object]:
        """Makes the arrays' device and `stream` current. `None` keeps the stream, and is skipped among arrays.

        The arrays may be any library's. Call `as_array` inside the scope, so that the stream waits for their producer.
        """

    @abstractmethod
    def current_device(self) -> int: ...

    @abstractmethod
    def properties(self) -> Properties: ...

    @abstractmethod
    def is_capturing(self) -> bool:
        """Whether the current stream is recording a CUDA graph."""

    @abstractmethod
    def is_device_data(self, value: object) -> bool:
        """Whether `value` is an array that only kernels may read. A NumPy array never is."""

    @abstractmethod
    def as_array(self, value: object, name: str, writable: bool = False) -> Array:
        """Any library's device array as ours, without a copy. `name` is for the error message."""

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def upload(self, host: npt.NDArray[Any]) -> Array:
        """A C-contiguous device copy, in stream order. `host` may change as soon as this returns."""

    @abstractmethod
    def upload_all(self, hosts: Sequence[npt.NDArray[np.uint8]], advance: Callable[[int], object]) -> list[Array]:
        """`upload` for many flat byte arrays, calling `advance` with each number of bytes done.

        If they do not all fit, raises a `MemoryError` that says how much was needed, and keeps none of them.
        """

    @abstractmethod
    def download(self, array: Array) -> npt.NDArray[Any]:
        """A host copy. Waits for the current stream."""

    @abstractmethod
    def load_ptx(self, text: str) -> Module:
        """The current device's one module for this PTX."""

    @abstractmethod
    def load_cuda(self, source: str) -> Module:
        """A module with a constant bank of its own. The self-contained C++ `source` is compiled only once."""

    @abstractmethod
    def write_constant(self, modules: Sequence[Module], symbol: str, data: npt.NDArray[Any]) -> None:
        """Copies `data` to the start of a `__constant__` variable of each module, in stream order."""

    @abstractmethod
    def multiply_transposed(self, x: Array, w: Array, out: Array, scales: Array | None = None) -> None:
        """`out[...] = x @ w.T`, summed in float32. `x` and `w` are C-contiguous; `out` may be some columns of a matrix.

        `scales` is two float32 on the device: a factor for the result, and zero.
        """

    def prepare(self, *numbers: int) -> tuple[object, ...]:
        """64-bit kernel arguments in the form that launches fastest, for a caller that keeps them."""
        return numbers

    def scratch(self, shape: int | tuple[int, ...], dtype: npt.DTypeLike) -> Array:
        """Memory that one call writes. During graph capture it is never freed, since replays will write it again."""
        return self.xp.empty(shape, dtype)

    def contiguous(self, array: Array, alignment: int = 1) -> Array:
        """`array` if it is C-contiguous and aligned to that many bytes, else a scratch copy that is."""
        if array.flags.c_contiguous and self.address(array) % alignment == 0:
            return array
        copy = self.scratch(array.shape, array.dtype)
        copy[...] = array
        return copy

    def as_output(self, out: object, shape: tuple[int, ...], dtype: np.dtype[Any] | None) -> Array:
        """The caller's `out=` as an array that a kernel may fill. A `dtype` of None accepts any."""
        array = self.as_array(out, "out", writable=True)
        if array.shape != shape:
            raise ValueError(f"out must have shape {shape}, found {array.shape}")
        if dtype is not None and array.dtype != dtype:
            raise TypeError(f"out must have dtype {dtype}, found {array.dtype}")
        if not array.flags.c_contiguous:
            raise ValueError(f"out must be C-contiguous, found strides {array.strides} for shape {shape}")
        if self.address(array) % array.itemsize:
            raise ValueError(f"out must be aligned to {array.itemsize} bytes, found address {self.address(array):#x}")
        return array
