"""Tensor bytes in another order than their file's, gathered piece by piece as they are read.

The experts of a large model may not fit in host memory, so no whole copy is made. The arrays that this module gives
show zeros: read them with `device.host_bytes`, as uploads do.
"""

import bisect
import itertools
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
    starts = [0, *itertools.accumulate(part.size for part in parts)]

    def read(offset: int, into: Bytes) -> None:
        while into.size:
            number = bisect.bisect_right(starts, offset) - 1
            piece = parts[number][offset - starts[number] :][: into.size]
            copy_unchecked(piece, into[: piece.size])
            offset, into = offset + piece.size, into[piece.size :]

    return np.asarray(_Rearranged(starts[-1], parts, read))


def computed(nbytes: int, compute: Callable[[], Bytes]) -> Bytes:
    """A few bytes, which are computed anew for each read."""

    def read(offset: int, into: Bytes) -> None:
        into[...] = compute()[offset : offset + into.size]

    return np.asarray(_Rearranged(nbytes, [], read))


def dealt_out(source: Bytes, sizes: Sequence[int]) -> list[Bytes]:
    """The parts that take turns in `source`, each with so many bytes at a time."""
    period = sum(sizes)

    def part(first: int, size: int) -> Bytes:
        def read(offset: int, into: Bytes) -> None:
            start, skipped = divmod(offset, size)
            periods = np.empty((ceil_div(skipped + into.size, size), period), np.uint8)
            copy_unchecked(source[start * period :][: periods.size], periods.reshape(-1))
            into[...] = periods[:, first : first + size].reshape(-1)[skipped : skipped + into.size]

        return np.asarray(_Rearranged(source.size // period * size, [source], read))

    return list(map(part, itertools.accumulate(sizes, initial=0), sizes))
