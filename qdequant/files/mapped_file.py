"""Memory-mapped files whose bytes can also be copied without touching the map.

Going through the map leaves every page in the process's resident set, and ends the process if the file has shrunk.
Reading the same bytes from the file is as fast, and does neither.
"""

import mmap
import os
import weakref
from typing import Self

import numpy as np

from qdequant.device.host_bytes import Backing, Bytes
from qdequant.errors import FormatError


class MappedFile(mmap.mmap, Backing):
    """A read-only map of a whole file. It is never closed, and goes with the last array that views it."""

    def __new__(cls, path: str, descriptor: int) -> Self:
        return super().__new__(cls, descriptor, 0, access=mmap.ACCESS_READ)

    def __init__(self, path: str, descriptor: int) -> None:
        self._path = path
        self._address = np.frombuffer(self, np.uint8).ctypes.data
        self._descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def read_view(self, view: Bytes, into: Bytes) -> None:
        if not hasattr(os, "preadv"):
            into[...] = view
            return
        position = view.ctypes.data - self._address
        while into.size:
            count = os.preadv(self._descriptor, [into.data], position)
            if not count:
                self.check_intact()
            into, position = into[count:], position + count

    def check_intact(self) -> None:
        if (missing := len(self) - self.size()) > 0:
            raise FormatError(f"{self._path}: truncated since it was opened: {missing} bytes are missing")
