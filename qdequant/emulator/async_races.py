"""Finds races in shared memory that involve a `wgmma`, or a copy that an `mbarrier` delivers.

These go on after their warp has moved on, so they race with that warp too. They touch whole lines of 16 bytes, which
are counted through all blocks' shared memory.
"""

import numpy as np

from .access import Access
from .datatypes import Value
from .errors import Fault
from .ordering import WarpOrder
from .races import LINE_BYTES
from .thread_set import Indices, ThreadSet


class AsyncRaceDetector:
    """Records and checks the asynchronous accesses of a batch. `lines` always has a row for each of the threads."""

    def __init__(self, order: WarpOrder, block_count: int, bytes_per_block: int, warps_per_block: int) -> None:
        self._order = order
        self._bytes_per_block = bytes_per_block
        line_count = block_count * bytes_per_block // LINE_BYTES
        by_warp = line_count, warps_per_block
        self._ordinary_times = {access: np.zeros(by_warp, np.int32) for access in (Access.READ, Access.WRITE)}
        self._ever_touched = {access: np.zeros(line_count, bool) for access in self._ordinary_times}
        self._reading_groups = np.zeros(by_warp, np.int32)  # each warp's last group of `wgmma` to read the line
        self._copy_times = np.zeros(line_count, np.int32)
        self._copy_columns = np.zeros(line_count, np.intp)  # of the mbarrier that delivers it
        self._instructions: dict[int, str] = {}  # by time

    def check_ordinary(self, access: Access, size: int, index: Indices, threads: ThreadSet) -> None:
        lines = index[:, None] // (LINE_BYTES // size)
        self._follow_copies(access.description, lines, threads)
        if access.writes:
            self._follow_products(access.description, lines, threads)
        self.record_ordinary(access, size, index, threads, threads.batch.instruction)

    def record_ordinary(self, access: Access, size: int, index: Indices, threads: ThreadSet, instruction: str) -> None:
        kind, lines = Access.WRITE if access.writes else Access.READ, index // (LINE_BYTES // size)
        self._ordinary_times[kind][lines, threads.warp_in_block] = self._tick(instruction)
        self._ever_touched[kind][lines] = True

    def check_bulk_copy(self, lines: Indices, threads: ThreadSet) -> None:
        self._follow_copies("bulk copy", lines, threads)
        self._follow_products("bulk copy", lines, threads)
        for earlier in self._ordinary_times:
            self._follow_ordinary("bulk copy", lines, threads, earlier)

    def record_copy(self, lines: Indices, column: int, instruction: str) -> None:
        self._copy_times[lines] = self._tick(instruction)
        self._copy_columns[lines] = column

    def check_product(self, lines: Indices, threads: ThreadSet, groups: Value) -> None:
        self._follow_copies("wgmma", lines, threads)
        self._follow_ordinary("wgmma", lines, threads, Access.WRITE)
        self._reading_groups[lines, threads.warp_in_block[:, None]] = groups[:, None]

    def _tick(self, instruction: str) -> int:
        time = self._order.tick()
        self._instructions[time] = instruction
        return time

    def _follow_copies(self, what: str, lines: Indices, threads: ThreadSet) -> None:
        times, known = self._copy_times.take(lines), self._order.known
        early = times > known.take(self._copy_columns.take(lines) + threads.warp[:, None] * known.shape[1])
        if early.any():
            position, item = np.argwhere(early)[0]
            earlier = f"a copy, `{self._instructions[times[position, item]]}`"
            raise self._race("wait at its mbarrier", what, earlier, threads, position, lines[position, item])

    def _follow_products(self, what: str, lines: Indices, threads: ThreadSet) -> None:
        early = self._reading_groups.take(lines, axis=0) > self._order.finished_groups[threads.warp, None]
        if early.any():
            position, item, warp = np.argwhere(early)[0]
            missing, earlier = "wgmma.wait_group with a barrier after it", f"a wgmma by warp {warp}"
            raise self._race(missing, what, earlier, threads, position, lines[position, item])

    def _follow_ordinary(self, what: str, lines: Indices, threads: ThreadSet, access: Access) -> None:
        if not self._ever_touched[access].take(lines).any():
            return
        times = self._ordinary_times[access].take(lines, axis=0)
        early = times > self._order.proxy_fenced[threads.warp, None]
        if early.any():
            position, item, warp = np.argwhere(early)[0]
            is_ordered = self._order.precedes(times[position, item, None], threads.warp[position, None])[0, warp]
            missing = "fence.proxy.async" if is_ordered else "barrier"
            earlier = f"a {access.description} by warp {warp}, `{self._instructions[times[position, item, warp]]}`"
            raise self._race(missing, what, earlier, threads, position, lines[position, item])

    def _race(self, missing: str, what: str, earlier: str, threads: ThreadSet, position: int, line: int) -> Fault:
        return Fault(
            f"race at shared address {line * LINE_BYTES % self._bytes_per_block:#x}: no {missing} orders this {what} "
            f"by warp {threads.warp_in_block[position]} and {earlier}",
            int(threads.ids[position]),
        )
