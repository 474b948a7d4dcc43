"""The back end that runs kernels on NVIDIA GPUs, through CuPy."""

import cupy
from cupy.cuda import runtime

from qdequant.device.backend import Backend
from qdequant.device.cuda.driver import CudaDriver
from qdequant.device.cuda.interop import CudaInterop
from qdequant.device.cuda.memory import CudaMemory
from qdequant.device.memory import Array


def open_backend() -> Backend:
    if runtime.getDeviceCount() == 0:
        raise RuntimeError("no device is visible")
    memory = CudaMemory()
    return Backend(cupy, CudaDriver(), memory, CudaInterop(memory, cupy.negative), _multiply_transposed)


def _multiply_transposed(x: Array, w: Array, out: Array, scales: Array | None = None) -> None:
    from qdequant.device.cuda import blas  # loads cuBLAS, which nothing else needs

    blas.multiply_transposed(x, w, out, scales)
