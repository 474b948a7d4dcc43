"""The driver's calls that CuPy lacks. `cuda.bindings` is imported on first use: that takes as long as a first call."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from cupy_backends.cuda.api.driver import CUDADriverError

from qdequant.device.driver import Geometry
from qdequant.errors import NoDeviceError

Reply = tuple[Any, ...]
"""A status, which is 0 for success, and then any results."""


@functools.lru_cache(maxsize=4096)
def prepared_launch(function: int, geometry: Geometry, stream: int, parameter_table: int) -> Callable[[], Reply]:
    """Launches with whatever the table points to by then."""
    driver = _driver()
    config = _launch_config(geometry, stream)
    return functools.partial(driver.cuLaunchKernelEx, config, driver.CUfunction(function), parameter_table, 0)


def capture_id(stream: int) -> int:
    """Tells the capture that the stream is in from every other of this process."""
    status, _, number, *_ = _driver().cuStreamGetCaptureInfo(stream)
    return int(checked((status, number)))


@contextlib.contextmanager
def relaxed_capture() -> Iterator[None]:
    """Lets this thread allocate during a capture in the strict mode that torch uses."""
    driver = _driver()
    exchange = driver.cuThreadExchangeStreamCaptureMode
    previous = checked(exchange(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        checked(exchange(previous))


def device_of_stream(stream: int) -> int:
    """By way of its context, since `cuStreamGetDevice` needs a driver for CUDA 12.8."""
    driver = _driver()
    checked(driver.cuCtxPushCurrent(checked(driver.cuStreamGetCtx(stream))))
    try:
        return int(checked(driver.cuCtxGetDevice()))
    finally:
        checked(driver.cuCtxPopCurrent())


def checked(reply: Reply) -> Any:
    if reply[0]:
        raise CUDADriverError(int(reply[0]))
    return reply[-1]


@functools.cache
def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise NoDeviceError(f"this call needs cuda-bindings ({error}): pip install cuda-bindings") from error
    return driver


def _launch_config(geometry: Geometry, stream: int) -> Any:
    driver, attributes = _driver(), []
    if geometry.cluster:
        attributes.append(cluster := driver.CUlaunchAttribute())
        cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = geometry.cluster
    if geometry.dependent:
        attributes.append(dependent := driver.CUlaunchAttribute())
        dependent.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        dependent.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = geometry.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = geometry.block
    config.sharedMemBytes, config.hStream = geometry.shared_bytes, stream or driver.CU_STREAM_LEGACY
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config
