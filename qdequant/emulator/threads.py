"""What an instruction runs on: some threads of a batch, and their register file."""

import math
from collections.abc import Callable, Iterable, Set
from typing import Self, TypeAlias

import numpy as np

from .batch import Batch
from .datatypes import Value
from .thread_set import Indices, ThreadSet


class Threads(ThreadSet):
    """A set of threads that also reaches its batch's memories and barriers."""

    batch: Batch

    @classmethod
    def all_of(cls, batch: Batch) -> Self:
        first_ids = np.arange(batch.block_count) * batch.ids_per_block
        return cls(batch, (first_ids[:, None] + np.arange(math.prod(batch.launch.block))).ravel())


# Indexed by slot. Values are never changed in place, so registers may share them.
Registers: TypeAlias = list[Value]
# A decoded instruction. It sees only the threads that execute it, and so needs no mask.
Step: TypeAlias = Callable[[Registers, Threads], None]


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
