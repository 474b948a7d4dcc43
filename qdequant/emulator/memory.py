"""State spaces. Every access is checked for bounds and alignment."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from qdequant.sizes import round_up

from .access import Access
from .addresses import ABOVE_HOST_ADDRESSES, WINDOW_SHIFT, WINDOWS
from .async_races import AsyncRaceDetector
from .datatypes import POISON, Value
from .races import LINE_BYTES, RaceDetector
from .thread_set import Indices, ThreadSet

# What an access of each size moves. NumPy copies complex numbers bit for bit, and much faster than 16 raw bytes.
ITEMS: dict[int, np.dtype[Any]] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)} | {16: np.dtype("c16")}
POISON_ITEMS = {size: np.full(2, POISON, np.uint64).view(item)[0] for size, item in ITEMS.items()}


class BufferAccess(NamedTuple):
    """The part of an access that falls into one buffer."""

    positions: Indices | None  # among the accessing threads; None for all of them
    items: NDArray[Any]
    index: Value


class Space(ABC):
    """A state space of PTX. Its addresses are uint64 values."""

    @abstractmethod
    def locate(self, address: Value, size: int, threads: ThreadSet, access: Access) -> list[BufferAccess]:
        """The buffers and items that the addresses, which are aligned, fall into."""

    def writable_buffers(self) -> list[NDArray[Any]]:
        return []

    def touch(self, address: Value, size: int, threads: ThreadSet, access: Access) -> list[BufferAccess]:
        """Checks an access, and leaves it to the caller to move the data."""
        _check_alignment(address, size, threads)
        return self.locate(address, size, threads, access)

    def load(self, address: Value, size: int, threads: ThreadSet, access: Access = Access.READ) -> Value:
        targets = self.touch(address, size, threads, access)
        if len(targets) == 1:
            return targets[0].items.take(targets[0].index)
        values = np.empty(len(threads), ITEMS[size])
        for positions, items, index in targets:
            values[positions] = items.take(index)
        return values

    def store(self, address: Value, values: Value, threads: ThreadSet, access: Access) -> None:
        address, values = threads.spread(address), threads.spread(values)
        for positions, items, index in self.touch(address, values.itemsize, threads, access):
            items[index] = values if positions is None else values[positions]


def _check_alignment(address: Value, size: int, threads: ThreadSet) -> None:
    if size > 1 and int(np.bitwise_or.reduce(address) if address.ndim else address) % size:
        culprits = address % size != 0
        raise threads.fault(culprits, f"misaligned {size}-byte access at {_first(address, culprits):#x}")


def _first(address: Value, culprits: Value) -> int:
    return int(np.ravel(address)[np.argmax(culprits)])


def _highest(values: Value) -> int:
    # Unlike max, argmax skips the machinery of ufunc reductions.
    return int(values[values.argmax()] if values.ndim else values)


class Region:
    """A run of bytes at an address: an array argument, a variable or a parameter."""

    def __init__(self, name: str, address: int, data: NDArray[np.uint8]) -> None:
        self.name = name
        self.address = address
        self.end = address + len(data)
        self.data = data
        self.writable = data.flags.writeable

    @classmethod
    def of_array(cls, name: str, array: NDArray[Any]) -> "Region":
        """All bytes from the array's lowest element to its highest, in place."""
        start, end = byte_bounds(array)
        interface = {"shape": (end - start,), "typestr": "|u1", "data": (start, not array.flags.writeable)}
        return cls(name, start, np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)))

    def index(self, address: Value, size: int) -> tuple[NDArray[Any], Value]:
        """The aligned items of that size, and each address's index. One below the region wraps to a huge index."""
        skipped = -self.address % size
        usable = max(0, len(self.data) - skipped) // size * size
        items = self.data[skipped : skipped + usable].view(ITEMS[size])
        return items, (address - (self.address + skipped)) >> (size.bit_length() - 1)


class MappedSpace(Space):
    """Memory that all threads see alike: global, constant or parameter."""

    def __init__(self, name: str, regions: list[Region]) -> None:
        self._name = name
        self._regions = regions
        self._writable_regions = [region for region in regions if region.writable and name == "global"]

    def locate(self, address: Value, size: int, threads: ThreadSet, access: Access) -> list[BufferAccess]:
        regions = self._writable_regions if access.writes else self._regions
        first = address.item(0)
        for region in regions:
            if region.address <= first < region.end:
                items, index = region.index(address, size)
                if _highest(index) < len(items):
                    return [BufferAccess(None, items, index.view(np.intp))]
        return self._locate_scattered(regions, threads.spread(address), size, threads)

    def writable_buffers(self) -> list[NDArray[Any]]:
        return [region.data for region in self._writable_regions]

    def _locate_scattered(
        self, regions: list[Region], address: Value, size: int, threads: ThreadSet
    ) -> list[BufferAccess]:
        targets = []
        homeless = np.ones(len(threads), bool)
        for region in regions:
            items, index = region.index(address, size)
            positions = np.flatnonzero(homeless & (index < len(items)))
            if positions.size:
                targets.append(BufferAccess(positions, items, index[positions].view(np.intp)))
                homeless[positions] = False
        if homeless.any():
            raise threads.fault(homeless, self._explain(_first(address, homeless), size))
        return targets

    def _explain(self, address: int, size: int) -> str:
        problem = f"{size}-byte {self._name} access at {address:#x} is out of bounds"
        if not self._regions:
            return problem
        nearest = min(self._regions, key=lambda region: max(region.address - address, address + size - region.end))
        if nearest.address <= address <= nearest.end - size:
            return f"store to {nearest.name}, which is read-only"
        return f"{problem}: offset {address - nearest.address} of {nearest.name}, which has {len(nearest.data)} bytes"


class DependentSpace(MappedSpace):
    """Global memory in a dependent launch, where the kernel ahead may still be using any array."""

    def locate(self, address: Value, size: int, threads: ThreadSet, access: Access) -> list[BufferAccess]:
        early = threads.batch.is_ahead_of_wait[threads.ids] & (address < ABOVE_HOST_ADDRESSES)
        if access is not Access.PREFETCH and early.any():
            raise threads.fault(early, f"{access.description} of an array before griddepcontrol.wait")
        return super().locate(address, size, threads, access)


def stride_of(size: int) -> int:
    """The bytes from one owner's copy of a private space to the next."""
    return round_up(size, max(ITEMS))


class PrivateSpace(Space):
    """Memory of which each owner has a copy: shared, owned by a block, or local, owned by a thread."""

    def __init__(self, name: str, size: int, owner_count: int, owner: Callable[[ThreadSet], Indices]) -> None:
        self._name = name
        self._size = size
        self._stride = stride_of(size)
        self._owner_count = owner_count
        self._owner = owner

    @cached_property
    def _data(self) -> NDArray[np.uint64]:
        return np.full(self._owner_count * self._stride // 8, POISON, np.uint64)

    def writable_buffers(self) -> list[NDArray[Any]]:
        return [self._data]

    def locate(self, address: Value, size: int, threads: ThreadSet, access: Access) -> list[BufferAccess]:
        if _highest(address) + size > self._size:
            culprits = address >= max(0, self._size - size + 1)
            raise threads.fault(
                culprits,
                f"{size}-byte {self._name} access at {_first(address, culprits):#x} is out of bounds: "
                f"there are {self._size} bytes",
            )
        index = (address.view(np.intp) + self._owner(threads) * self._stride) >> (size.bit_length() - 1)
        return [BufferAccess(None, self._data.view(ITEMS[size]), index)]


class SharedSpace(PrivateSpace):
    """Shared memory, whose accesses are also checked for races."""

    def __init__(self, size: int, block_count: int, races: RaceDetector, async_races: AsyncRaceDetector | None) -> None:
        super().__init__("shared", size, block_count, lambda threads: threads.block)
        self._races = races
        self._async_races = async_races

    def locate(self, address: Value, size: int, threads: ThreadSet, access: Access) -> list[BufferAccess]:
        targets = super().locate(address, size, threads, access)
        self._races.check(access, size, targets[0].index, threads)
        if self._async_races:
            self._async_races.check_ordinary(access, size, targets[0].index, threads)
        return targets

    def locate_lines(self, address: Value, threads: ThreadSet) -> BufferAccess:
        """Locates the lines of a bulk copy or a `wgmma`, which checks for races itself."""
        _check_alignment(address, LINE_BYTES, threads)
        return super().locate(address, LINE_BYTES, threads, Access.READ)[0]


class GenericSpace(Space):
    """Hands each address to the space whose window it lies in."""

    def __init__(self, spaces: dict[str, Space]) -> None:
        self._spaces = spaces

    def locate(self, address: Value, size: int, threads: ThreadSet, access: Access) -> list[BufferAccess]:
        if _highest(address) >> WINDOW_SHIFT == 0:
            return self._spaces["global"].locate(address, size, threads, access)
        address = threads.spread(address)
        window = address >> WINDOW_SHIFT << WINDOW_SHIFT
        if (wild := window > max(WINDOWS.values())).any():
            raise threads.fault(wild, f"{size}-byte generic access at {_first(address, wild):#x} is out of bounds")
        targets = []
        for name, start in WINDOWS.items():
            members = np.flatnonzero(window == start)
            if members.size:
                parts = self._spaces[name].locate(address[members] - start, size, threads.select(members), access)
                targets += [
                    BufferAccess(members if positions is None else members[positions], items, index)
                    for positions, items, index in parts
                ]
        return targets
