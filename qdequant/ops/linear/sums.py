"""The fused product's partial sums: each lane's own in shared memory, added up in a fixed order at the end."""

import functools
from collections.abc import Callable

from qdequant.ops.linear.tiling import Tiling
from qdequant.ptx import LANES, WORD_BYTES, Float, Int


class Sums:
    def __init__(self, tiling: Tiling, shared: Int) -> None:
        self._code, self._warps, self._lane_sums = shared.code, tiling.warps, tiling.lane_sums
        self._start = shared + tiling.sums_offset
        self._thread = self._code.special("tid.x")

    def add(self, share: list[Float], tile: Int, pass_number: Int) -> None:
        size, is_later = self._lane_sums * WORD_BYTES, pass_number >= 1
        address = tile * (self._warps * LANES * size) + (self._start + self._thread * size)
        earlier = self._code.load_or_zero("shared", address, 0, size, is_later)
        self._code.store("shared", address, [a + b.as_float() for a, b in zip(share, earlier, strict=True)], size)

    def finish(self, tiles: Int, write: Callable[[Float, Int, Int, Int], None]) -> None:
        """Calls `write(total, tile, lane, number)` for each number of each lane's share, summed over the warps."""
        code, threads, warp_sums = self._code, self._warps * LANES, LANES * self._lane_sums
        code.barrier()
        with code.repeat((tiles * warp_sums + (threads - 1)) // threads) as turn:
            item = turn * threads + self._thread
            tile, slot = item // warp_sums, item % warp_sums
            with code.when(tile < tiles):
                address = self._start + (tile * (self._warps * warp_sums) + slot) * WORD_BYTES
                parts = [
                    code.load("shared", address, warp * warp_sums * WORD_BYTES, WORD_BYTES)
                    for warp in range(self._warps)
                ]
                total = functools.reduce(Float.__add__, (part.as_float() for (part,) in parts))
                write(total, tile, slot // self._lane_sums, slot % self._lane_sums)
