"""What a warp does with an item's sums: merges them with the other splits', and writes them."""

from collections.abc import Sequence

from qdequant.formats import QUAD
from qdequant.ops.linear.epilogue import Epilogue, Sums
from qdequant.ops.linear.strip import lane, lane_quarter, warp
from qdequant.ops.linear.tiles import workspace
from qdequant.ops.linear.tiles.tiling import SWIZZLE_ROWS, Tiling
from qdequant.ptx import LANES, VECTOR_BYTES, WORD_BYTES, Float, Int, Long, Predicate, Variable

_WARP_VECTOR_BYTES = LANES * VECTOR_BYTES
_SUMS_LOADED_AT_ONCE = 32
_MAX_SPLITS_AT_ONCE = 4


def merge_splits(tiling: Tiling, item: Int, sums: Sequence[Variable[Float]]) -> Predicate:
    """The last split to end adds up all, in a fixed order and with no waiting. Gives whether this one has the totals."""
    code, splits = item.code, item.code.number("splits")
    done = Variable(code.value(Int, 0))
    with code.when(splits >= 2):
        for at in range(0, len(sums), QUAD):
            address = _partials(tiling, item) + at // QUAD * _WARP_VECTOR_BYTES
            code.store("global", address, [total.get() for total in sums[at : at + QUAD]], VECTOR_BYTES)
        code.warp_barrier()
        counter = workspace.word_address("counters", item // splits * tiling.warps + warp(code))
        done.set(code.fetch_and_add("acq_rel.gpu.global", counter, 1, lane(code).equals(0)).shuffle("idx", 0))
        code.warp_barrier()
        with code.when((done.get() + 1).equals(splits)):
            _add_up(tiling, item // splits * splits, sums)
    return (done.get() + 1).equals(splits)


def _add_up(tiling: Tiling, first_item: Int, sums: Sequence[Variable[Float]]) -> None:
    code, splits = first_item.code, first_item.code.number("splits")
    at_once = min(max(1, _SUMS_LOADED_AT_ONCE // len(sums)), _MAX_SPLITS_AT_ONCE)
    for total in sums:
        total.set(code.value(Float, 0))
    with code.repeat(splits, stride=at_once) as first:
        for split in (first + i for i in range(at_once)):
            address = _partials(tiling, first_item + split)
            for at in range(0, len(sums), QUAD):
                offset = at // QUAD * _WARP_VECTOR_BYTES
                words = code.load_or_zero("global.cg", address, offset, VECTOR_BYTES, split < splits)
                for total, word in zip(sums[at : at + QUAD], words, strict=True):
                    total.set(total.get() + word.as_float())


def _partials(tiling: Tiling, item: Int) -> Long:
    code = item.code
    start = (item * tiling.warps + warp(code)).times(tiling.lane_sums * LANES * WORD_BYTES)
    return workspace.start_of(code, "partials") + start + lane(code).times(VECTOR_BYTES)


class Slots:
    """Where a group's rows go and how they were scaled. Each lane loads every 32nd, and gets its own by a shuffle."""

    def __init__(self, height: int, group: Int, rows: Int, with_experts: bool, is_scaled: bool) -> None:
        self._code, self._height, self._first, self._count = group.code, height, group * height, rows
        self._rows = self._load("rows") if with_experts else None
        self._scales = self._load("scales") if is_scaled else None

    def write(self, epilogues: Sequence[Epilogue], sums: Sequence[Sequence[Float]]) -> None:
        """Each strip's sums through its epilogue."""
        for start in range(0, self._height, LANES):
            with self._code.when(self._count >= start + 1):
                patterns = range(start, min(start + LANES, self._height), SWIZZLE_ROWS)
                for epilogue, strip_sums in zip(epilogues, sums, strict=True):
                    epilogue.write([self._sums(first, i, strip_sums) for first in patterns for i in range(2)])

    def _sums(self, first: int, second_of_pair: int, sums: Sequence[Float]) -> Sums:
        holder = lane_quarter(self._code) * 2 + (first % LANES + second_of_pair)
        slot = holder + first // LANES * LANES
        row = self._first + slot if self._rows is None else self._rows[first // LANES].shuffle("idx", holder)
        upper, lower = (sums[first // 2 + second_of_pair + i] for i in (0, 2))
        if self._scales is not None:
            scale = self._scales[first // LANES].shuffle("idx", holder).as_float()
            upper, lower = upper * scale, lower * scale
        return Sums(row, slot < self._count, upper, lower)

    def _load(self, part: str) -> list[Int]:
        code = self._code
        address = workspace.word_address(part, self._first + lane(code))
        return [
            code.load_or_zero("global", address, start * WORD_BYTES, WORD_BYTES, lane(code) + start < self._count)[0]
            for start in range(0, self._height, LANES)
        ]
