"""The one seam to hardware: CUDA through CuPy, or the emulator."""

import contextlib
import functools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

from qdequant.device.backend import Backend
from qdequant.device.driver import (
    AMPERE,
    BLACKWELL,
    HOPPER,
    MAX_GRID_HEIGHT,
    PASCAL,
    Geometry,
    Kernel,
    Module,
    Properties,
)
from qdequant.device.memory import Array
from qdequant.errors import NoDeviceError

__all__ = [
    "AMPERE",
    "BLACKWELL",
    "HOPPER",
    "MAX_GRID_HEIGHT",
    "PASCAL",
    "Array",
    "Backend",
    "Geometry",
    "Kernel",
    "Module",
    "Properties",
    "array_module",
    "emulated_backend",
    "get_backend",
    "is_emulated",
    "starting_cuda",
]

DEVICE_VARIABLE = "QDEQUANT_DEVICE"


def get_backend() -> Backend:
    """The back end that `QDEQUANT_DEVICE` selects. Never falls back from one to the other."""
    return _open_backend(os.environ.get(DEVICE_VARIABLE) or "cuda")


def emulated_backend() -> Backend:
    """For work that only plans, and so needs no GPU."""
    return _open_backend("emulator")


def is_emulated() -> bool:
    """Whether the emulator is selected. Unlike `get_backend`, this needs no GPU."""
    return os.environ.get(DEVICE_VARIABLE) == "emulator"


def array_module() -> ModuleType:
    """The module of the arrays that qdequant returns: `cupy`, or `numpy` under the emulator."""
    return get_backend().xp


@contextlib.contextmanager
def starting_cuda() -> Iterator[None]:
    """Starts the driver and the first GPU's context beside the body. If that fails, `get_backend` will say why."""
    with ThreadPoolExecutor() as pool:
        if not is_emulated():
            with contextlib.suppress(ImportError):
                from cupy.cuda import runtime

                pool.submit(runtime.deviceSynchronize)  # unlike CuPy's queries, it releases the GIL
        yield


@functools.cache
def _open_backend(name: str) -> Backend:
    if name == "emulator":
        from qdequant.device import emulated

        return emulated.open_backend()
    if name != "cuda":
        raise ValueError(f"{DEVICE_VARIABLE} must be 'cuda' or 'emulator', found {name!r}")
    try:
        from qdequant.device import cuda
    except ImportError as error:
        raise _no_device(f"CuPy cannot be imported ({_first_line(error)})") from error
    try:
        return cuda.open_backend()
    except RuntimeError as error:
        raise _no_device(f"CUDA finds no usable GPU ({_first_line(error)})") from error


def _first_line(error: Exception) -> str:
    return next((line for line in str(error).splitlines() if line.strip("= ")), type(error).__name__)


def _no_device(cause: str) -> NoDeviceError:
    return NoDeviceError(
        f"{cause}. qdequant needs an NVIDIA GPU, its driver and CuPy: pip install 'qdequant[cuda13]' "
        f"(or [cuda12]). To run the kernels on the CPU instead, set {DEVICE_VARIABLE}=emulator."
    )
