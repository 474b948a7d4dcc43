"""Finds accesses to shared memory that conflict with another warp's, and are not ordered after it."""

import numpy as np

from .access import Access
from .errors import Fault
from .ordering import Clocks, WarpOrder
from .thread_set import Indices, ThreadSet

LINE_BYTES = 16  # the widest access
_MAX_UNFILED = 256


class _History:
    """The accesses of one kind. An item's index counts items of its size through all blocks' shared memory."""

    def __init__(self, block_count: int, bytes_per_block: int, warps_per_block: int) -> None:
        self._bytes = block_count * bytes_per_block
        self._warps_per_block = warps_per_block
        # A cheap filter: the range of the warps that have touched each line since its whole block last met.
        self._lowest_warp = np.full(self._bytes // LINE_BYTES, warps_per_block, np.int8)
        self._highest_warp = np.full(self._bytes // LINE_BYTES, -1, np.int8)
        self._block_count = block_count
        # The exact record: by size, when each warp last touched each item. It is seldom needed, so it is filled late.
        self._times: dict[int, Clocks] = {}
        self._unfiled: list[tuple[int, Indices, ThreadSet, int, str]] = []
        self.instructions: dict[int, str] = {}  # by time, of the accesses that are filed

    def add(self, size: int, index: Indices, lines: Indices, threads: ThreadSet, time: int, instruction: str) -> None:
        np.minimum.at(self._lowest_warp, lines, threads.warp_in_block)
        np.maximum.at(self._highest_warp, lines, threads.warp_in_block)
        self._unfiled.append((size, index, threads, time, instruction))
        if len(self._unfiled) > _MAX_UNFILED:
            self._file()

    def forget(self, blocks: Indices) -> None:
        self._lowest_warp.reshape(self._block_count, -1)[blocks] = self._warps_per_block
        self._highest_warp.reshape(self._block_count, -1)[blocks] = -1
        if len(blocks) == self._block_count:
            self._unfiled.clear()

    def suspects(self, lines: Indices, threads: ThreadSet) -> Indices:
        """The positions of the threads whose line another warp has touched."""
        warp = threads.warp_in_block
        return ((self._lowest_warp.take(lines) < warp) | (self._highest_warp.take(lines) > warp)).nonzero()[0]

    def times(self) -> dict[int, Clocks]:
        self._file()
        return self._times

    def _file(self) -> None:
        for size, index, threads, time, instruction in self._unfiled:
            self.instructions[time] = instruction
            if size not in self._times:
                self._times[size] = np.zeros((self._bytes // size, self._warps_per_block), np.int32)
            self._times[size].ravel()[index * self._warps_per_block + threads.warp_in_block] = time
        self._unfiled.clear()


class RaceDetector:
    def __init__(self, order: WarpOrder, block_count: int, bytes_per_block: int, warps_per_block: int) -> None:
        self._order = order
        self._block_count = block_count
        self._bytes_per_block = bytes_per_block
        self._warps_per_block = warps_per_block
        self._histories: dict[Access, _History] = {}

    def check(self, access: Access, size: int, index: Indices, threads: ThreadSet) -> None:
        """Faults if the access races. It is recorded first, so that warps that collide in it find each other."""
        if self._warps_per_block == 1:
            return
        lines = self._record(access, size, index, threads, threads.batch.instruction)
        for earlier, history in self._histories.items():
            if access.conflicts_with(earlier) and (suspects := history.suspects(lines, threads)).size:
                self._examine(access, size, index[suspects] * size, threads.select(suspects), earlier)

    def prolong_write(self, size: int, index: Indices, threads: ThreadSet, instruction: str) -> None:
        """Records that a write which has been checked is still going on."""
        if self._warps_per_block > 1:
            self._record(Access.WRITE, size, index, threads, instruction)

    def pass_barrier(self, threads: ThreadSet) -> None:
        """Forgets the accesses of each block that meets as a whole, since they can race no more."""
        present = np.zeros((self._block_count, self._warps_per_block), bool)
        present.ravel()[threads.warp] = True
        whole_blocks = np.flatnonzero(present.all(axis=1))
        for history in self._histories.values():
            history.forget(whole_blocks)

    def _record(self, access: Access, size: int, index: Indices, threads: ThreadSet, instruction: str) -> Indices:
        """Adds the access to its history, and returns each thread's line."""
        if access not in self._histories:
            self._histories[access] = _History(self._block_count, self._bytes_per_block, self._warps_per_block)
        lines = index // (LINE_BYTES // size) if size < LINE_BYTES else index
        self._histories[access].add(size, index, lines, threads, self._order.tick(), instruction)
        return lines

    def _examine(self, access: Access, size: int, starts: Indices, threads: ThreadSet, earlier: Access) -> None:
        history = self._histories[earlier]
        for earlier_size, all_times in history.times().items():
            for offset in range(0, size, earlier_size):
                times = all_times[(starts + offset) // earlier_size]
                ordered = self._order.precedes(times, threads.warp)
                if not ordered.all():
                    position, other_warp = np.argwhere(~ordered)[0]
                    address = (starts[position] + offset) % self._bytes_per_block
                    raise Fault(
                        f"race at shared address {address:#x}: no barrier orders this {access.description} by warp "
                        f"{threads.warp_in_block[position]} and a {earlier.description} by warp {other_warp}, "
                        f"`{history.instructions[times[position, other_warp]]}`",
                        int(threads.ids[position]),
                    )
