"""The thread blocks of a launch that run together, and the state that they own."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np

from qdequant.sizes import round_up

from .async_races import AsyncRaceDetector
from .datatypes import Value
from .mbarriers import Mbarriers
from .memory import GenericSpace, MappedSpace, PrivateSpace, SharedSpace, Space, stride_of
from .ordering import WarpOrder
from .pending_copies import PendingCopies
from .pending_products import PendingProducts
from .races import RaceDetector
from .thread_set import WARP_SIZE, BatchState, ThreadSet

Extents: TypeAlias = tuple[int, ...]

# Enough threads to hide NumPy's cost per call, and few enough for the live registers to stay in the CPU's caches.
_THREADS_PER_BATCH = 16384
_PRIVATE_BYTES_PER_BATCH = 32 << 20


@dataclass
class Launch:
    grid: Extents
    block: Extents
    dynamic_shared_bytes: int
    shared_bytes: int
    local_bytes: int
    spaces: dict[str, MappedSpace]
    slot_count: int
    is_asynchronous: bool  # whether the kernel has `mbarrier` or `wgmma`

    @property
    def ids_per_block(self) -> int:
        """A block's thread ids, which are padded to whole warps, so that no warp spans two blocks."""
        return round_up(math.prod(self.block), WARP_SIZE)

    def batches(self) -> Iterator["Batch"]:
        private_bytes = max(1, self.shared_bytes + self.local_bytes * self.ids_per_block)
        step = max(1, min(_THREADS_PER_BATCH // self.ids_per_block, _PRIVATE_BYTES_PER_BATCH // private_bytes))
        total = math.prod(self.grid)
        for first in range(0, total, step):
            yield Batch(self, first, min(step, total - first))


class Batch(BatchState):
    def __init__(self, launch: Launch, first_block: int, block_count: int) -> None:
        super().__init__(block_count, launch.ids_per_block)
        self.launch = launch
        self.first_block = first_block
        self._shared_stride = stride_of(launch.shared_bytes)
        self.order = WarpOrder(block_count, self.warps_per_block, launch.is_asynchronous)
        self.mbarriers = Mbarriers(self.order)
        self.races = RaceDetector(self.order, block_count, self._shared_stride, self.warps_per_block)
        async_races = self.async_races if launch.is_asynchronous else None
        self.pending_copies = PendingCopies(self.id_count, self.races, async_races)
        self.order.on_publish = self.pending_copies.prolong_writes
        self.shared = SharedSpace(launch.shared_bytes, block_count, self.races, async_races)
        local = PrivateSpace("local", launch.local_bytes, self.id_count, lambda threads: threads.ids)
        windows: dict[str, Space] = {**launch.spaces, "shared": self.shared, "local": local}
        self.spaces = windows | {"generic": GenericSpace(windows)}

    @cached_property
    def pending_products(self) -> PendingProducts:
        return PendingProducts(self.order, self.launch.slot_count, self.warp_count)

    @cached_property
    def async_races(self) -> AsyncRaceDetector:
        return AsyncRaceDetector(self.order, self.block_count, self._shared_stride, self.warps_per_block)

    def pass_barrier(self, threads: ThreadSet) -> None:
        """Records that these threads have met at a barrier, each with those of its own block."""
        self.races.pass_barrier(threads)
        self.order.meet(threads)

    def describe(self, thread: int) -> str:
        block, index = divmod(thread, self.ids_per_block)
        tid = tuple(_coordinate(index, self.launch.block, axis) for axis in range(3))
        ctaid = tuple(_coordinate(self.first_block + block, self.launch.grid, axis) for axis in range(3))
        return f"thread {tid} of block {ctaid}"


def _coordinate(index: Value, extents: Extents, axis: int) -> Value:
    return index // math.prod(extents[:axis]) % extents[axis] if extents[axis] > 1 else 0


def _thread_index(axis: int, batch: Batch) -> Value:
    block = batch.launch.block
    return _in_every_block(batch, _coordinate(np.arange(math.prod(block)), block, axis))


def _block_index(axis: int, batch: Batch) -> Value:
    indices = _coordinate(batch.first_block + np.arange(batch.block_count), batch.launch.grid, axis)
    if np.ptp(indices) == 0:
        return np.max(indices)
    return np.repeat(indices.astype(np.uint32), math.prod(batch.launch.block))


def _block_extent(axis: int, batch: Batch) -> int:
    return batch.launch.block[axis]


def _grid_extent(axis: int, batch: Batch) -> int:
    return batch.launch.grid[axis]


def _in_every_block(batch: Batch, pattern: Value) -> Value:
    return np.tile(pattern.astype(np.uint32), batch.block_count) if np.ndim(pattern) else pattern


def _flat_thread_index(batch: Batch) -> Value:
    return _in_every_block(batch, np.arange(math.prod(batch.launch.block)))


def _lane(batch: Batch) -> Value:
    return _flat_thread_index(batch) % WARP_SIZE


_VECTOR_REGISTERS = {"tid": _thread_index, "ctaid": _block_index, "ntid": _block_extent, "nctaid": _grid_extent}

# Each gives the register's value for all threads of a batch.
SPECIAL_REGISTERS: dict[str, Callable[[Batch], Value]] = {
    **{
        f"%{name}.{letter}": partial(read, axis)
        for name, read in _VECTOR_REGISTERS.items()
        for axis, letter in enumerate("xyz")
    },
    "%laneid": _lane,
    "%warpid": lambda batch: _flat_thread_index(batch) // WARP_SIZE,
    "%lanemask_eq": lambda batch: 1 << _lane(batch),
    "%lanemask_lt": lambda batch: (1 << _lane(batch)) - 1,
    "%lanemask_le": lambda batch: (2 << _lane(batch)) - 1,
    "%lanemask_gt": lambda batch: ~((2 << _lane(batch)) - 1),
    "%lanemask_ge": lambda batch: ~((1 << _lane(batch)) - 1),
    "%dynamic_smem_size": lambda batch: batch.launch.dynamic_shared_bytes,
    "WARP_SZ": lambda batch: WARP_SIZE,
}
