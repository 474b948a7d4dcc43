"""Sets of threads, as the memories and the race detectors see them: without the batch's other parts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .datatypes import Value
from .errors import Fault

WARP_SIZE = 32

Indices: TypeAlias = NDArray[np.intp]


class BatchState:
    """How the threads of a batch are numbered, and how far they have run."""

    def __init__(self, block_count: int, ids_per_block: int) -> None:
        self.block_count = block_count
        self.ids_per_block = ids_per_block
        self.id_count = block_count * ids_per_block
        self.warp_count = self.id_count // WARP_SIZE
        self.warps_per_block = ids_per_block // WARP_SIZE
        self.instruction = ""  # the one that is being executed
        self.is_ahead_of_wait = np.ones(self.id_count, bool)  # of `griddepcontrol.wait`


@dataclass
class ThreadSet:
    """Some threads of a batch, by ascending id. A register that is not uniform has an element for each."""

    batch: BatchState
    ids: Indices

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def block(self) -> Indices:
        return self.ids // self.batch.ids_per_block

    @cached_property
    def warp(self) -> Indices:
        return self.ids // WARP_SIZE

    @cached_property
    def warp_in_block(self) -> NDArray[np.int8]:
        return (self.warp - self.block * self.batch.warps_per_block).astype(np.int8)

    @cached_property
    def lane(self) -> NDArray[np.uint32]:
        return (self.ids % WARP_SIZE).astype(np.uint32)

    @cached_property
    def leaders(self) -> Self:
        """The set's first thread in each warp."""
        return self.select(np.flatnonzero(np.concatenate([[True], self.warp[1:] != self.warp[:-1]])))

    @property
    def warps(self) -> Indices:
        """The warps of the set's threads, each once."""
        return self.leaders.warp

    @cached_property
    def in_whole_warps(self) -> bool:
        return len(self) == WARP_SIZE * len(self.leaders)

    def select(self, positions: Indices | slice) -> Self:
        return type(self)(self.batch, self.ids[positions])

    def spread(self, value: Value) -> Value:
        """The value with an element per thread, even if it is uniform."""
        return value if value.ndim else np.full(len(self.ids), value)

    def lanes_by_warp(self, condition: Value) -> NDArray[np.uint32]:
        """For each warp of the batch, a bit mask of its threads in this set for which the condition holds."""
        bits = np.left_shift(condition, self.lane, dtype=np.uint32)
        return np.bincount(self.warp, bits, self.batch.warp_count).astype(np.uint32)

    def fault(self, culprits: Value, message: str) -> Fault:
        """Blames the first thread for which `culprits` is true."""
        return Fault(message, int(self.ids[np.argmax(culprits)]))
