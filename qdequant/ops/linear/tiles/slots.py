"""Hands a warp's sums on, each with its row of the result."""

from collections.abc import Callable, Sequence

from qdequant.ops.linear.epilogue import Sums
from qdequant.ops.linear.strip import lane, lane_quarter
from qdequant.ops.linear.tiles import workspace
from qdequant.ops.linear.tiles.tiling import SWIZZLE_ROWS
from qdequant.ptx import LANES, WORD_BYTES, Float, Int


class Slots:
    """Where a group's rows go and how they were scaled. Each lane loads every 32nd, and gets its own by a shuffle."""

    def __init__(self, height: int, group: Int, rows: Int, with_experts: bool, is_scaled: bool) -> None:
        self._code, self._height, self._first, self._count = group.code, height, group * height, rows
        self._rows = self._load("rows") if with_experts else None
        self._scales = self._load("scales") if is_scaled else None

    def hand_over(self, sums: Sequence[Float], write: Callable[[Sequence[Sums]], None]) -> None:
        for start in range(0, self._height, LANES):
            with self._code.when(self._count >= start + 1):
                patterns = range(start, min(start + LANES, self._height), SWIZZLE_ROWS)
                write([self._sums(first, i, sums) for first in patterns for i in range(2)])

    def _sums(self, first: int, second_of_pair: int, sums: Sequence[Float]) -> Sums:
        holder = lane_quarter(self._code) * 2 + (first % LANES + second_of_pair)
        slot = holder + first // LANES * LANES
        row = self._first + slot if self._rows is None else self._rows[first // LANES].shuffle("idx", holder)
        upper, lower = (sums[first // 2 + second_of_pair + i] for i in (0, 2))
        if self._scales is not None:
            scale = self._scales[first // LANES].shuffle("idx", holder).as_float()
            upper, lower = upper * scale, lower * scale
        return Sums(row, slot < self._count, [upper, lower])

    def _load(self, part: str) -> list[Int]:
        code = self._code
        address = workspace.word_address(part, self._first + lane(code))
        return [
            code.load_or_zero("global", address, start * WORD_BYTES, WORD_BYTES, lane(code) + start < self._count)[0]
            for start in range(0, self._height, LANES)
        ]
