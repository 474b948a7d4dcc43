"""Read-only memory maps that hold no file descriptor: a model may have more shards than a process has descriptors."""

import ctypes
import mmap
import os
import sys
from typing import Self

import numpy as np

_MAP_FIXED = 0x10


class MemoryMap(mmap.mmap):
    """A file's map, laid over an anonymous one: before Python 3.13, `mmap` would keep a copy of the descriptor."""

    address: int

    def __new__(cls, descriptor: int, size: int) -> Self:
        if sys.platform == "win32":  # where a map keeps a handle, of which there are plenty
            self = super().__new__(cls, descriptor, size, access=mmap.ACCESS_READ)
            self.address = np.frombuffer(self, np.uint8).ctypes.data
            return self
        self = super().__new__(cls, -1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
        self.address = np.frombuffer(self, np.uint8).ctypes.data
        if _mmap(self.address, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) != self.address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return self


if sys.platform != "win32":
    _mmap = ctypes.CDLL(None, use_errno=True).mmap
    _mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    _mmap.restype = ctypes.c_void_p
