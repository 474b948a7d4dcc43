"""Large uploads: threads fill a ring of pinned buffers while the bus drains it.

One core copies far slower than the bus. The threads only copy host memory, so every CUDA call stays with the
caller, on its device and its stream.
"""

import collections
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from qdequant.device.mapped_file import Bytes, copy_bytes

BUFFER_BYTES = 4 * 2**20
SMALLEST_PIECE = 2**20
"""A smaller copy is over before a thread has woken up."""
_MOST_THREADS = 12


class Event(Protocol):
    def synchronize(self) -> None: ...


class Transfer(NamedTuple):
    source: Bytes
    address: int
    """On the device."""


@dataclass
class _Slot:
    buffer: Bytes | None = None
    sent: Event | None = None


class Staging:
    """`pin(nbytes)` allocates pinned memory. `send` queues a copy from it and returns an event that follows it."""

    def __init__(self, pin: Callable[[int], Bytes], send: Callable[[Transfer], Event]) -> None:
        self._pin = pin
        self._send = send
        self._threads = min(_MOST_THREADS, _usable_cores())
        self._pool = futures.ThreadPoolExecutor(self._threads, thread_name_prefix="qdequant-upload")
        self._slots = [_Slot() for _ in range(2 * self._threads)]
        self._lock = threading.Lock()

    def upload(self, transfers: Sequence[Transfer], advance: Callable[[int], object]) -> None:
        """Returns when every source has been read. The last few copies may still be on their way."""
        filling: collections.deque[tuple[futures.Future[None], _Slot, Transfer]] = collections.deque()

        def send_oldest() -> None:
            fill, slot, staged = filling[0]
            fill.result()
            slot.sent = self._send(staged)
            filling.popleft()
            advance(staged.source.size)

        with self._lock:
            try:
                for piece, slot in zip(self._pieces(transfers), itertools.cycle(self._slots)):
                    # More fills than threads keep them all busy; the remaining slots are on the bus.
                    if len(filling) == self._threads * 3 // 2:
                        send_oldest()
                    buffer = self._claim(slot)[: piece.source.size]
                    fill = self._pool.submit(copy_bytes, piece.source, buffer)
                    filling.append((fill, slot, Transfer(buffer, piece.address)))
                while filling:
                    send_oldest()
            finally:  # after an error, no thread may go on writing into a buffer of the next upload
                futures.wait([fill for fill, _, _ in filling])

    def _pieces(self, transfers: Sequence[Transfer]) -> Iterator[Transfer]:
        total = sum(transfer.source.size for transfer in transfers)
        size = min(max(total // len(self._slots), SMALLEST_PIECE), BUFFER_BYTES)
        for source, address in transfers:
            for start in range(0, source.size, size):
                yield Transfer(source[start : start + size], address + start)

    def _claim(self, slot: _Slot) -> Bytes:
        if slot.buffer is None:  # pinning is slow, and this way it overlaps with the first copies
            slot.buffer = self._pin(BUFFER_BYTES)
        if slot.sent is not None:
            slot.sent.synchronize()
        return slot.buffer


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
