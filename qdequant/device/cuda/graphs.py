"""Work that outlasts a call: graphs, and the order between calls on different streams."""

import contextlib
import math
from collections.abc import Callable, Iterator

import cupy
import numpy as np
import numpy.typing as npt

from qdequant.device.cuda import bindings
from qdequant.device.memory import Array, scratch_from


class CudaRecorder:
    def __init__(self) -> None:
        self._stream, self._blocks = cupy.cuda.Stream(non_blocking=True), _KeptBlocks()
        self._pool = cupy.cuda.MemoryPool(self._blocks.allocate)

    def record(self, work: Callable[[], object]) -> Callable[[], None]:
        self._blocks.stream = cupy.cuda.get_current_stream()
        self._stream.begin_capture()
        try:
            with _using(self._stream), scratch_from(self._scratch):
                work()
        finally:
            graph = self._stream.end_capture()
        return graph.launch  # type: ignore[no-any-return]

    def _scratch(self, shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
        return cupy.ndarray(shape, dtype, self._pool.malloc(math.prod(shape) * np.dtype(dtype).itemsize))


class _KeptBlocks:
    """A pool that runs out frees its idle blocks, which graphs still write to. So it gets them only on loan."""

    def __init__(self) -> None:
        self.stream = cupy.cuda.get_current_stream()
        """CuPy's pool keeps each stream's blocks apart, and no later work would use those of the recorder's."""
        self._kept: list[cupy.cuda.MemoryPointer] = []

    def allocate(self, nbytes: int) -> cupy.cuda.MemoryPointer:
        with bindings.relaxed_capture(), _using(self.stream):
            self._kept.append(block := cupy.get_default_memory_pool().malloc(nbytes))
        owner = None  # or the block would outlive this, in the cycles among the pool's chunks
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(block.ptr, nbytes, owner, block.device_id), 0)


@contextlib.contextmanager
def _using(stream: cupy.cuda.Stream) -> Iterator[None]:
    """CuPy's own `with` would forget a stream that the caller chose by `use`."""
    previous = cupy.cuda.get_current_stream()
    try:
        stream.use()
        yield
    finally:
        previous.use()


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
