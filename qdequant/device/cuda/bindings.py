"""The driver's calls that CuPy lacks. `cuda.bindings` is imported on first use: that takes as long as a first call."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from cupy_backends.cuda.api.driver import CUDADriverError

from qdequant.device.driver import Geometry
from qdequant.errors import NoDeviceError

Reply = tuple[Any, ...]
"""What a driver call returns: a status, which is 0 for success, and then any results."""


@functools.lru_cache(maxsize=4096)
def prepared_launch(function: int, geometry: Geometry, stream: int, parameter_table: int) -> Callable[[], Reply]:
    """A function that launches the kernel with whatever the table points to by then."""
    api = driver()
    config = _launch_config(geometry, stream)
    return functools.partial(api.cuLaunchKernelEx, config, api.CUfunction(function), parameter_table, 0)


def capture_id(stream: int) -> int:
    """The id of the capture that the stream is in, which is unique in this process."""
    status, _, number, *_ = driver().cuStreamGetCaptureInfo(stream)
    return int(checked((status, number)))


def relax_capture() -> Any:
    """Lets this thread allocate and wait during a capture in the strict mode that torch uses. Gives its old mode."""
    api = driver()
    return checked(api.cuThreadExchangeStreamCaptureMode(api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))


@contextlib.contextmanager
def relaxed_capture() -> Iterator[None]:
    previous = relax_capture()
    try:
        yield
    finally:
        checked(driver().cuThreadExchangeStreamCaptureMode(previous))


def device_of_stream(stream: int) -> int:
    """The stream's GPU, found by way of its context, since `cuStreamGetDevice` needs a driver for CUDA 12.8."""
    api = driver()
    checked(api.cuCtxPushCurrent(checked(api.cuStreamGetCtx(stream))))
    try:
        return int(checked(api.cuCtxGetDevice()))
    finally:
        checked(api.cuCtxPopCurrent())


def checked(reply: Reply) -> Any:
    if reply[0]:
        raise CUDADriverError(int(reply[0]))
    return reply[-1]


@functools.cache
def driver() -> Any:
    try:
        from cuda.bindings import driver as api
    except ImportError as error:
        raise NoDeviceError(f"this call needs cuda-bindings ({error}): pip install cuda-bindings") from error
    return api


def _launch_config(geometry: Geometry, stream: int) -> Any:
    api, attributes = driver(), []
    if geometry.cluster:
        attributes.append(cluster := api.CUlaunchAttribute())
        cluster.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = geometry.cluster
    if geometry.dependent:
        attributes.append(dependent := api.CUlaunchAttribute())
        dependent.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        dependent.value.programmaticStreamSerializationAllowed = 1
    config = api.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = geometry.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = geometry.block
    config.sharedMemBytes, config.hStream = geometry.shared_bytes, stream or api.CU_STREAM_LEGACY
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config
