"""Tensor bytes in another order than their file's, gathered piece by piece as they are read.

The experts of a large model may not fit in host memory, so no whole copy is made. The arrays that this module gives
show zeros: read them with `device.host_bytes`, as uploads do.
"""

from collections.abc import Callable, Sequence

import numpy as np

from qdequant.device.host_bytes import Backing, Bytes, check_all_intact, copy_unchecked
from qdequant.sizes import ceil_div

Reader = Callable[[int, Bytes], None]
"""Fills an array with the bytes from an offset on."""


class _Rearranged(Backing):
    def __init__(self, nbytes: int, sources: Sequence[Bytes], read: Reader) -> None:
        self._sources, self._read = sources, read
        self._addresses = np.zeros(nbytes, np.uint8)  # never written, so it takes no memory
        self._addresses.flags.writeable = False
        self.__array_interface__ = self._addresses.__array_interface__

    def read_view(self, view: Bytes, into: Bytes) -> None:
        self._read(view.ctypes.data - self._addresses.ctypes.data, into)

    def check_intact(self) -> None:
        check_all_intact(self._sources)


def concatenated(parts: Sequence[Bytes]) -> Bytes:
    """The parts, which are of one size, one after the other."""

    def read(offset: int, into: Bytes) -> None:
        while into.size:
            number, start = divmod(offset, parts[0].size)
            piece = parts[number][start : start + into.size]
            copy_unchecked(piece, into[: piece.size])
            offset, into = offset + piece.size, into[piece.size :]

    return np.asarray(_Rearranged(len(parts) * parts[0].size, parts, read))


def every_other_row(source: Bytes, row_bytes: int, first: int) -> Bytes:
    """The even rows of `source` if `first` is 0, and the odd ones if it is 1."""

    def read(offset: int, into: Bytes) -> None:
        start, skipped = divmod(offset, row_bytes)
        pairs = np.empty((ceil_div(skipped + into.size, row_bytes), 2, row_bytes), np.uint8)
        copy_unchecked(source[2 * start * row_bytes :][: pairs.size], pairs.reshape(-1))
        into[...] = pairs[:, first].reshape(-1)[skipped : skipped + into.size]

    return np.asarray(_Rearranged(source.size // 2, [source], read))
