"""Memory-mapped files that notice when they change, and whose bytes can be copied without touching the map.

Going through the map leaves every page in the process's resident set, and ends the process if the file has shrunk.
Reading the same bytes from the file is as fast, and does neither.
"""

import os
import stat
import sys
import time
import weakref
from pathlib import Path
from typing import NamedTuple, Self

from qdequant.device.host_bytes import Backing, Bytes
from qdequant.files import windows
from qdequant.files.cursor import bad_file
from qdequant.files.memory_map import MemoryMap

_CLOCK_REALTIME_COARSE = 5
_LONGEST_TICK_NS = 10**7


class Stamp(NamedTuple):
    """A file's size and time of modification, which a write changes, and renaming, linking or deleting does not."""

    size: int
    modified_ns: int


class MappedFile(MemoryMap, Backing):
    """A read-only map of a whole file. It is never closed, and goes with the last array that views it."""

    def __new__(cls, path: str, descriptor: int, status: os.stat_result) -> Self:
        return super().__new__(cls, descriptor, status.st_size)

    def __init__(self, path: str, descriptor: int, status: os.stat_result) -> None:
        self.stamp = Stamp(status.st_size, status.st_mtime_ns)
        self._path = path
        self._status = status
        self._descriptor: int | None = None
        kept = os.dup(descriptor)
        if _can_spare(kept):
            self._descriptor = kept
            weakref.finalize(self, os.close, kept).atexit = False
        else:
            os.close(kept)
            self._location = Path(path).absolute()

    def read_view(self, view: Bytes, into: Bytes) -> None:
        descriptor = self._open_by_name() if self._descriptor is None else self._descriptor
        try:
            if descriptor is not None and hasattr(os, "preadv"):
                self._read(descriptor, view.ctypes.data - self.address, into)
            else:
                self.check_intact()
                into[...] = view
        finally:
            if descriptor is not None and self._descriptor is None:
                os.close(descriptor)

    def check_intact(self) -> None:
        status = self._status_by_name() if self._descriptor is None else os.fstat(self._descriptor)
        if status is None or (status.st_size, status.st_mtime_ns) == self.stamp:
            return
        if (missing := self.stamp.size - status.st_size) > 0:
            raise bad_file(self._path, f"truncated since it was opened: {missing} bytes are missing")
        raise bad_file(self._path, "modified since it was opened: open it again")

    def _status_by_name(self) -> os.stat_result | None:
        """The file's status, or None once its name has gone or leads to another file."""
        try:
            status = self._location.stat()
        except OSError:
            return None
        return status if os.path.samestat(status, self._status) else None

    def _open_by_name(self) -> int | None:
        """A new descriptor of the file, or None if only the map still leads to it."""
        try:
            descriptor = _open_to_read(str(self._location), os.O_RDONLY)
        except OSError:
            return None
        if os.path.samestat(os.fstat(descriptor), self._status):
            return descriptor
        os.close(descriptor)
        return None

    def _read(self, descriptor: int, position: int, into: Bytes) -> None:
        while (count := os.preadv(descriptor, [into.data], position)) < into.size:
            if not count:
                self.check_intact()
                raise bad_file(self._path, f"truncated since it was opened: it ends before byte {position}")
            into, position = into[count:], position + count


def map_file(path: str) -> MappedFile:
    with open(path, "rb", buffering=0, opener=_open_to_read) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise bad_file(path, "not a regular file: a pipe or a device cannot be memory-mapped")
        if not status.st_size:
            raise bad_file(path, "the file is empty")
        try:
            return MappedFile(path, file.fileno(), status)
        except OSError as error:
            raise OSError(error.errno, f"cannot be memory-mapped: {error.strerror}", path) from None


def _open_to_read(path: str, flags: int) -> int:
    if sys.platform == "win32":
        return windows.open_renamable(path)
    return os.open(path, flags | os.O_NONBLOCK)  # opening a named pipe would wait for a writer


def _can_spare(descriptor: int) -> bool:
    """Whether a new descriptor may be kept. It has the lowest free number, and three quarters are the program's."""
    return sys.platform == "win32" or descriptor < os.sysconf("SC_OPEN_MAX") // 4


def outlast_tick(modified_ns: int) -> None:
    """Waits for the clock's next tick after a file's last write, or else another write would get the same date."""
    if sys.platform == "linux":
        while 0 <= modified_ns - time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) <= _LONGEST_TICK_NS:
            time.sleep(0.0005)
