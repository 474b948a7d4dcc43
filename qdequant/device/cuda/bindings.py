"""The driver's calls that CuPy lacks, by `ctypes`. Importing `cuda.bindings` would take as long as a first call."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from ctypes import POINTER, byref, c_int, c_uint, c_uint64, c_void_p

from cupy_backends.cuda.api.driver import CUDADriverError

from qdequant.device.driver import Geometry

# These and the two structs are those of cuda.h.
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
_CAPTURE_MODE_RELAXED = 2


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_uint), ("padding", c_uint), ("value", c_uint * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


def prepared_launch(function: int, geometry: Geometry, stream: int, parameter_table: int) -> Callable[[], int]:
    """Launches with whatever the table points to by then, and gives the status for `check`."""
    attributes = [
        *([_LaunchAttribute(_CLUSTER_DIMENSION, 0, geometry.cluster)] if geometry.cluster else []),
        *([_LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,))] if geometry.dependent else []),
    ]
    array = (_LaunchAttribute * len(attributes))(*attributes)
    config = _LaunchConfig(geometry.grid, geometry.block, geometry.shared_bytes, stream, array, len(array))
    return functools.partial(
        _driver().cuLaunchKernelEx, byref(config), c_void_p(function), c_void_p(parameter_table), None
    )


def capture_id(stream: int) -> int:
    """Tells the capture that the stream is in from every other of this process."""
    status, number = c_int(), c_uint64()
    check(_driver().cuStreamGetCaptureInfo_v2(c_void_p(stream), byref(status), byref(number), None, None, None))
    return number.value


@contextlib.contextmanager
def relaxed_capture() -> Iterator[None]:
    """Lets this thread allocate during a capture in the strict mode that torch uses."""
    mode = c_int(_CAPTURE_MODE_RELAXED)
    check(_driver().cuThreadExchangeStreamCaptureMode(byref(mode)))
    try:
        yield
    finally:
        check(_driver().cuThreadExchangeStreamCaptureMode(byref(mode)))


def device_of_stream(stream: int) -> int:
    """By way of its context, since `cuStreamGetDevice` needs a driver for CUDA 12.8."""
    driver, context, device = _driver(), c_void_p(), c_int()
    check(driver.cuStreamGetCtx(c_void_p(stream), byref(context)))
    check(driver.cuCtxPushCurrent_v2(context))
    try:
        check(driver.cuCtxGetDevice(byref(device)))
        return device.value
    finally:
        check(driver.cuCtxPopCurrent_v2(byref(context)))


def check(status: int) -> None:
    if status:
        raise CUDADriverError(status)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
