"""Work that outlasts a call: graphs, and the order between calls on different streams."""

import contextlib
import math
from collections.abc import Callable, Iterator

import cupy
import numpy as np
import numpy.typing as npt

from qdequant.device.memory import Array, scratch_from


class CudaRecorder:
    def __init__(self) -> None:
        self._stream, self._pool = cupy.cuda.Stream(non_blocking=True), cupy.cuda.MemoryPool()

    def record(self, work: Callable[[], object]) -> Callable[[], None]:
        previous = cupy.cuda.get_current_stream()
        self._stream.begin_capture()
        try:
            self._stream.use()
            with scratch_from(self._scratch):
                work()
        finally:
            previous.use()
            graph = self._stream.end_capture()
        return graph.launch  # type: ignore[no-any-return]

    def _scratch(self, shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
        return cupy.ndarray(shape, dtype, self._pool.malloc(math.prod(shape) * np.dtype(dtype).itemsize))


class CudaRelay:
    def __init__(self) -> None:
        self._event = cupy.cuda.get_current_stream().record(cupy.cuda.Event(disable_timing=True))

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        stream = cupy.cuda.get_current_stream()
        stream.wait_event(self._event)
        try:
            yield
        finally:
            stream.record(self._event)
