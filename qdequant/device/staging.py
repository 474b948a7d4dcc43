"""Large uploads: each of several threads fills one pinned buffer while the bus drains its other one.

One core copies far slower than the bus. The threads queue their own copies, since handing every piece back to the
caller costs a quarter of the speed.
"""

import collections
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from qdequant.device.host_bytes import Bytes, check_all_intact, copy_unchecked

BUFFER_BYTES = 4 * 2**20
SMALLEST_PIECE = 2**20
"""The fewest bytes that a thread is given. A smaller copy is over before a thread has woken up."""
_MOST_THREADS = 12


class Transfer(NamedTuple):
    source: Bytes
    address: int
    """The target's address on the device."""


class Event(Protocol):
    def synchronize(self) -> None: ...


class Bus(Protocol):
    """The way to one device."""

    def attach(self) -> None:
        """Each thread calls this before anything else."""

    def pin(self, nbytes: int) -> Bytes: ...

    def send(self, pinned: Bytes, address: int) -> Event:
        """Queues a copy, and returns an event that follows it."""


@dataclass
class _Slot:
    buffer: Bytes | None = None
    sent: Event | None = None

    def carry(self, piece: Transfer, bus: Bus) -> None:
        if self.buffer is None:  # pinning is slow, and a small upload needs few buffers
            self.buffer = bus.pin(BUFFER_BYTES)
        if self.sent is not None:
            self.sent.synchronize()
        pinned = self.buffer[: piece.source.size]
        copy_unchecked(piece.source, pinned)
        self.sent = bus.send(pinned, piece.address)


class Staging:
    def __init__(self) -> None:
        threads = min(_MOST_THREADS, usable_cores())
        self._pool = futures.ThreadPoolExecutor(threads, thread_name_prefix="qdequant-upload")
        self._slot_pairs = [(_Slot(), _Slot()) for _ in range(threads)]
        self._lock = threading.Lock()

    def upload(self, transfers: Sequence[Transfer], bus: Bus, advance: Callable[[int], object]) -> None:
        """Sends the transfers, and returns when every source has been read. The last may still be on their way."""
        pieces = collections.deque(self._pieces(transfers))
        reporting = threading.Lock()

        def work(slots: Sequence[_Slot]) -> None:
            bus.attach()
            for slot in itertools.cycle(slots):
                try:
                    piece = pieces.popleft()
                except IndexError:
                    return
                slot.carry(piece, bus)
                with reporting:
                    advance(piece.source.size)

        jobs = []
        with self._lock:
            try:
                for slots in self._slot_pairs[: len(pieces)]:
                    jobs.append(self._pool.submit(work, slots))
                futures.wait(jobs, return_when=futures.FIRST_EXCEPTION)
            finally:  # after an error or Ctrl-C, no thread may go on writing to memory that is about to be freed
                pieces.clear()
                futures.wait(jobs)
        for job in jobs:
            job.result()
        check_all_intact(transfer.source for transfer in transfers)

    def _pieces(self, transfers: Sequence[Transfer]) -> Iterator[Transfer]:
        total = sum(transfer.source.size for transfer in transfers)
        size = min(max(total // (2 * len(self._slot_pairs)), SMALLEST_PIECE), BUFFER_BYTES)
        for source, address in transfers:
            for start in range(0, source.size, size):
                yield Transfer(source[start : start + size], address + start)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
