"""A strip's way through shared memory. It gets there as aligned vectors in GGUF's order, and is read in place."""

from typing import NamedTuple

from qdequant.ops.linear.strip import Strip, lane, lane_row
from qdequant.ptx import LANES, VECTOR_BYTES, Code, Int, Long, Memory, UnalignedSharedMemory
from qdequant.ptx.pipeline import copy_vector
from qdequant.sizes import ceil_div

_MAX_NEAR_ROW_BYTES = 2**28
"""Below this, the offsets within a strip fit 32 bits."""


class Place(NamedTuple):
    """One step of a strip."""

    first_output: Int
    first_byte: Long
    """Of that row, in the weight's array."""
    step: Int

    def rows_on(self, rows: Int) -> "Place":
        return Place(self.first_output + rows, self.first_byte + rows.times(rows.code.number("row_bytes")), self.step)


class _Half(NamedTuple):
    """The upper or the lower rows of a strip."""

    array: Long
    start: Long
    """Of its first row, if the strip began at the array's start."""
    first_row: int
    target: int
    """Within a stage."""


def own_rows(strip: Strip, stage: Int, place: Place) -> list[Memory]:
    """This lane's upper and lower row."""
    code = stage.code

    def skew(half: _Half) -> Int | int:
        start = place.step * strip.step_bytes
        if strip.row_alignment < VECTOR_BYTES:
            own_row = lane_row(code) * strip.lane_outputs * code.number("row_bytes")
            start += half.start.low() + own_row + place.first_byte.low()
        return start % VECTOR_BYTES if strip.is_skewed else 0

    own = stage + lane_row(code) * strip.pitch
    return [UnalignedSharedMemory(own + skew(half), strip.alignment, half.target) for half in _halves(code, strip)]


class StripCopier:
    """For a whole warp. It computes once what all copies have in common, as ptxas moves nothing out of a branch."""

    def __init__(self, code: Code, strip: Strip) -> None:
        self._code, self._strip, self._halves = code, strip, _halves(code, strip)
        self._items, row_bytes = strip.half_bytes // VECTOR_BYTES, code.number("row_bytes")
        self._own_target = lane(code) * VECTOR_BYTES
        places = (self._row_and_offset(lane(code) + first) for first in range(0, self._items, LANES))
        self._own_sources = [row * row_bytes + offset for row, offset in places]

        # A place lies inside if its copies, as they are, stay within the array and its rows fill the step.
        self._nbytes = row_offset(code.number("experts"), code.value(Int, 0))
        self._margin = VECTOR_BYTES * strip.is_skewed
        extent = row_bytes.times(strip.outputs - 1) + (strip.row_vectors * VECTOR_BYTES + self._margin - 1)
        self._inner_bytes = self._nbytes.max(extent) - extent
        self._full_steps = (row_bytes < _MAX_NEAR_ROW_BYTES).select(row_bytes // strip.step_bytes, 0)

    def copy(self, stage: Int, place: Place) -> None:
        """Only starts the copies."""
        code, offset = self._code, place.first_byte + place.step.times(self._strip.step_bytes)
        is_inside = (place.step < self._full_steps) & (offset - self._margin < self._inner_bytes)
        with code.when(is_inside):
            self._copy_inside(stage + self._own_target, offset)
        with code.when(~is_inside):
            self._copy_at_edge(stage, place, offset)

    def _row_and_offset(self, item: Int) -> tuple[Int, Int]:
        """Neighbouring lanes copy neighbouring vectors, and the next row follows. The pitch's spare one is a repeat."""
        vectors = self._strip.pitch // VECTOR_BYTES
        row = item * ceil_div(1 << 16, vectors) >> 16  # ptxas would really divide
        vector = (item - row * vectors).min(self._strip.row_vectors - 1)
        return row * self._strip.lane_outputs, vector * VECTOR_BYTES

    def _copy_inside(self, own_target: Int, place_offset: Long) -> None:
        has_one_skew = self._strip.row_alignment == VECTOR_BYTES
        sources = [half.start + place_offset for half in self._halves]
        if self._strip.is_skewed and has_one_skew:
            sources = [_aligned(source) for source in sources]
        for first, offset in zip(range(0, self._items, LANES), self._own_sources, strict=True):
            wanted = lane(self._code) < self._items - first if first + LANES > self._items else None
            for half, source in zip(self._halves, sources, strict=True):
                address = source + offset.widen() if has_one_skew else _aligned(source + offset.widen())
                copy_vector(own_target + (half.target + first * VECTOR_BYTES), address, wanted)

    def _copy_at_edge(self, stage: Int, place: Place, place_offset: Long) -> None:
        """What does not exist arrives as zeros, which decode to finite values in every format."""
        code, strip, row_bytes = self._code, self._strip, self._code.number("row_bytes")
        bytes_left = (row_bytes - place.step * strip.step_bytes).min(strip.step_bytes)
        with code.count(lane(code), code.value(Int, self._items), LANES) as item:
            row, offset = self._row_and_offset(item)
            for half in self._halves:
                start = half.start + (place_offset + row.times(row_bytes))
                skew = start.low() % VECTOR_BYTES if strip.is_skewed else 0
                size = (bytes_left - offset + skew).clamp_signed(0, VECTOR_BYTES)
                size = (place.first_output + row + half.first_row < code.number("n")).select(size, 0)
                target, source = stage + item * VECTOR_BYTES + half.target, start + offset.widen()
                if strip.is_skewed:
                    self._copy_part(target, _aligned(source), size, half.array)
                else:
                    copy_vector(target, source, size=size)
        code.warp_barrier()

    def _copy_part(self, target: Int, source: Long, size: Int, array: Long) -> None:
        """A vector that sticks out of the array must not be read, even in part, so it goes byte by byte."""
        code = self._code
        is_cut = ((source < array) | (array + self._nbytes < source + VECTOR_BYTES)) & (size >= 1)
        copy_vector(target, source, ~is_cut, size)
        with code.when(is_cut), code.repeat(VECTOR_BYTES) as at:
            address = source + at.widen()
            byte = code.load_or_zero("global", address, 0, 1, (address >= array) & (at < size))
            code.store("shared", target + at, byte, 1)
            code.emit("fence.acq_rel.cta")  # whoever waits for the copies waits for no store


def _halves(code: Code, strip: Strip) -> list[_Half]:
    arrays = weight_arrays(code, strip)
    upper = _Half(arrays[0], arrays[0], 0, 0)
    if strip.has_gate:
        return [upper, _Half(arrays[1], arrays[1], 0, strip.half_bytes)]
    return [upper, _Half(arrays[0], arrays[0] + code.parameter("row_bytes"), 1, strip.half_bytes)]


def _aligned(address: Long) -> Long:
    return address & -VECTOR_BYTES % 2**64


def row_offset(expert: Int, row: Int) -> Long:
    code = row.code
    return (expert.times(code.number("n")) + row.widen()) * code.parameter("row_bytes")


def weight_arrays(code: Code, strip: Strip) -> list[Long]:
    return [code.pointer(name) for name in (("weights", "gate") if strip.has_gate else ("weights",))]
