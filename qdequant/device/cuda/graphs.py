"""Graphs that are built node by node.

Stream capture would be shorter, but while it lasts any other thread that waits for the device gets an error, and a
`Model` records its graphs in the background.
"""

import contextvars
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
import numpy.typing as npt

from qdequant.device.cuda import bindings
from qdequant.device.cuda.bindings import checked
from qdequant.device.driver import Geometry
from qdequant.device.memory import Array, scratch_from

recording: contextvars.ContextVar["GraphBuilder | None"] = contextvars.ContextVar("recording", default=None)
"""The graph that this thread's launches go to, if any."""


class CudaRecorder:
    def __init__(self) -> None:
        self._blocks: list[cupy.cuda.MemoryPointer] = []
        self._pool = cupy.cuda.MemoryPool(functools.partial(_lend_block, self._blocks))

    def record(self, work: Callable[[], object]) -> Callable[[], None]:
        token = recording.set(builder := GraphBuilder())
        try:
            with scratch_from(self._scratch):
                work()
        finally:
            recording.reset(token)
        return builder.instantiate().launch

    def _scratch(self, shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
        return cupy.ndarray(shape, dtype, self._pool.malloc(math.prod(shape) * np.dtype(dtype).itemsize))


def _lend_block(kept: list[cupy.cuda.MemoryPointer], nbytes: int) -> cupy.cuda.MemoryPointer:
    """Lends a block to the recorder's pool. If it owned them, it might free idle blocks that graphs still write to."""
    kept.append(block := cupy.get_default_memory_pool().malloc(nbytes))
    owner = None  # or the block would outlive the recorder, in the cycles among the pool's chunks
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(block.ptr, nbytes, owner, block.device_id), 0)


class GraphBuilder:
    """A chain of kernels, each of which follows the one before, with branches beside it."""

    def __init__(self) -> None:
        self._driver = driver = bindings.driver()
        self._graph = checked(driver.cuGraphCreate(0))
        weakref.finalize(self, driver.cuGraphDestroy, self._graph).atexit = False
        self._node = driver.CUDA_KERNEL_NODE_PARAMS()
        self._last: Any = None
        self._joining: list[Any] = []
        """The nodes that must have ended before the next starts."""
        self._is_in_branch = False
        self._dependent_launches: list[tuple[Any, Any]] = []

    def add(self, function: int, geometry: Geometry, parameter_table: int) -> None:
        """Appends a kernel node, with a copy of the parameters as they now are."""
        assert geometry.cluster is None
        node, earlier = self._node, self._last
        node.func, node.kernelParams, node.sharedMemBytes = function, parameter_table, geometry.shared_bytes
        node.gridDimX, node.gridDimY, node.gridDimZ = geometry.grid
        node.blockDimX, node.blockDimY, node.blockDimZ = geometry.block
        waits_for, self._joining = self._joining, []
        if earlier is not None and not geometry.dependent:
            waits_for.append(earlier)
        self._last = checked(self._driver.cuGraphAddKernelNode(self._graph, waits_for, len(waits_for), node))
        if earlier is not None and geometry.dependent:
            self._dependent_launches.append((earlier, self._last))
        if self._is_in_branch:
            self._prefer_shared_memory(self._last)

    def branch(self, work: Callable[[], object]) -> Callable[[], None]:
        """As `Driver.aside`."""
        last, joining, self._is_in_branch = self._last, self._joining.copy(), True
        work()
        end, self._last, self._joining, self._is_in_branch = self._last, last, joining, False
        return lambda: self._joining.append(end)

    def _prefer_shared_memory(self, node: Any) -> None:
        """A multiprocessor cannot turn its L1 cache into shared memory, for other kernels, while a block runs there."""
        value = self._driver.CUkernelNodeAttrValue()
        value.sharedMemCarveout = 100  # percent
        attribute = self._driver.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        self._driver.cuGraphKernelNodeSetAttribute(node, attribute, value)  # a hint, which drivers before 12.5 decline

    def instantiate(self) -> "_Graph":
        driver = self._driver
        if count := len(self._dependent_launches):
            edge = driver.CUgraphEdgeData()
            edge.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            edge.type = int(driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
            add_edges = getattr(driver, "cuGraphAddDependencies_v2", driver.cuGraphAddDependencies)  # CUDA 12's name
            checked(add_edges(self._graph, *zip(*self._dependent_launches, strict=True), [edge] * count, count))
        return _Graph(checked(driver.cuGraphInstantiate(self._graph, 0)))


class _Graph:
    def __init__(self, executable: Any) -> None:
        self._driver, self._executable = bindings.driver(), executable
        weakref.finalize(self, self._driver.cuGraphExecDestroy, executable).atexit = False

    def launch(self) -> None:
        checked(self._driver.cuGraphLaunch(self._executable, cupy.cuda.get_current_stream().ptr))
