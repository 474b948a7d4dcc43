"""What the rest of the library may ask of a device."""

from dataclasses import dataclass
from types import ModuleType
from typing import Protocol

from qdequant.device.driver import Driver
from qdequant.device.interop import Interop
from qdequant.device.memory import Array, DeviceMemory


class MultiplyTransposed(Protocol):
    def __call__(self, x: Array, w: Array, out: Array, scales: Array | None = None) -> None:
        """`out[...] = x @ w.T`, summed in float32. `x` and `w` are C-contiguous; `out` may be some columns of a matrix.

        `scales` is two float32 on the device: a factor for the result, and zero.
        """


@dataclass(frozen=True, eq=False)
class Backend:
    """A kind of device. Work goes to its current device and stream, which `driver.scope` sets."""

    xp: ModuleType
    """The array module: `cupy` or `numpy`."""
    driver: Driver
    memory: DeviceMemory
    interop: Interop
    multiply_transposed: MultiplyTransposed
