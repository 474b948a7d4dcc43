"""Sets of threads, and the register file that they run on."""

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .datatypes import Value
from .errors import Fault

if TYPE_CHECKING:
    from .batch import Batch

WARP_SIZE = 32

Indices: TypeAlias = NDArray[np.intp]
# Indexed by slot. Values are never changed in place, so registers may share them.
Registers: TypeAlias = list[Value]
# A decoded instruction. It sees only the threads that execute it, and so needs no mask.
Step: TypeAlias = Callable[[Registers, "Threads"], None]


@dataclass
class Threads:
    """Some threads of a batch, by ascending id. A register that is not uniform has an element for each."""

    batch: "Batch"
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
    def leaders(self) -> "Threads":
        """The first of each warp."""
        return self.select(np.flatnonzero(np.concatenate([[True], self.warp[1:] != self.warp[:-1]])))

    @property
    def warps(self) -> Indices:
        """Each of them once."""
        return self.leaders.warp

    @cached_property
    def in_whole_warps(self) -> bool:
        return len(self) == WARP_SIZE * len(self.leaders)

    def select(self, positions: Indices) -> "Threads":
        return Threads(self.batch, self.ids[positions])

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


class Narrowing:
    """Cuts registers down to some of their threads, as they are needed, and merges the results back at the end."""

    def __init__(self, registers: Registers, positions: Indices, width: int) -> None:
        self._registers = registers
        self._positions = positions
        self._width = width
        self._originals: dict[int, Value] = {}
        self._written: set[int] = set()

    def admit(self, reads: Iterable[int], writes: Set[int]) -> None:
        registers, originals = self._registers, self._originals
        for slot in reads:
            if slot not in originals:
                value = originals[slot] = registers[slot]
                if value.ndim:
                    registers[slot] = value[self._positions]
        for slot in writes:
            originals.setdefault(slot, registers[slot])
        self._written |= writes

    def restore(self, live: Set[int]) -> None:
        registers = self._registers
        changed = self._written & live
        for slot, value in self._originals.items():
            if slot in changed:
                value = value.copy() if value.ndim else np.full(self._width, value)
                value[self._positions] = registers[slot]
            registers[slot] = value
