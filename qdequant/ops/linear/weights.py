"""A warp's weights on their way to shared memory, as aligned vectors in GGUF's order, some steps ahead of their use."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from qdequant.ops.linear.strip import Strip, lane, lane_row
from qdequant.ptx import LANES, VECTOR_BYTES, Code, Int, Long, Memory, Predicate, UnalignedSharedMemory, Variable
from qdequant.ptx.pipeline import commit_copies, copy_vector, wait_for_copies
from qdequant.sizes import ceil_div

_MAX_NEAR_ROW_BYTES = 2**28
"""Below this, the offsets within a strip fit 32 bits."""


class Place(NamedTuple):
    """One step of a warp's strips."""

    first_output: Int
    first_byte: Long
    """Of that row, in the weight's array."""
    step: Int


Upcoming = Callable[[], tuple[Place, Predicate]]
"""Gives the next place each time that it is called, and whether there is one."""


class _Half(NamedTuple):
    """The upper or the lower rows of a strip."""

    array: Long
    start: Long
    """Of its first row, if the place began at the array's start."""
    first_row: int
    target: int
    """Within a stage."""


class WeightStream:
    """A ring of stages that belongs to one warp, which therefore waits for no other.

    All that the steps have in common is computed here, since ptxas moves nothing out of a branch in a loop.
    """

    def __init__(self, strip: Strip, strips: int, stages: int, ring: Int) -> None:
        self._code, self._strip, self._stages, self._ring = ring.code, strip, stages, ring
        code, row_bytes = self._code, self._code.number("row_bytes")
        self._stage_bytes, self._items = strip.stage_bytes(strips), strip.half_bytes // VECTOR_BYTES
        self._ready, self._free = Variable(ring), Variable(ring)
        self._halves = list(_halves(code, strip, strips))
        self._own_target = lane(code) * VECTOR_BYTES
        places = (self._row_and_offset(lane(code) + first) for first in range(0, self._items, LANES))
        self._own_sources = [row * row_bytes + offset for row, offset in places]
        self._own_row = lane_row(code) * strip.pitch

        # A place lies inside if its copies, as they are, stay within the array and its rows fill the step.
        self._nbytes = row_offset(code.number("experts"), code.value(Int, 0))
        self._margin = VECTOR_BYTES * strip.is_skewed
        extent = row_bytes.times(strips * strip.outputs - 1) + (strip.row_vectors * VECTOR_BYTES + self._margin - 1)
        self._inner_bytes = self._nbytes.max(extent) - extent
        self._full_steps = (row_bytes < _MAX_NEAR_ROW_BYTES).select(row_bytes // strip.step_bytes, 0)

    def start(self, upcoming: Upcoming) -> None:
        """Fills all stages but one. Nothing may be on its way."""
        last = (self._stages - 1) * self._stage_bytes
        self._code.warp_barrier()
        with self._code.repeat(last, stride=self._stage_bytes) as offset:
            self._fetch(self._ring + offset, *upcoming())
        self._ready.set(self._ring)
        self._free.set(self._ring + last)

    def advance(self, place: Place, upcoming: Upcoming) -> list[Memory]:
        """Waits for `place`, the oldest on its way, and gives this lane's upper and lower row of each strip."""
        wait_for_copies(self._code, self._stages - 2)
        self._code.warp_barrier()  # after which no lane still reads the free stage
        ready = self._ready.get()
        self._fetch(self._free.get(), *upcoming())
        following = ready + self._stage_bytes
        self._free.set(ready)
        self._ready.set((following < self._ring + self._stages * self._stage_bytes).select(following, self._ring))
        starts = (ready + self._own_row + self._skew(place, half) for half in self._halves)
        return [
            UnalignedSharedMemory(start, self._strip.alignment, half.target)
            for start, half in zip(starts, self._halves, strict=True)
        ]

    def _skew(self, place: Place, half: _Half) -> Int | int:
        code, strip = self._code, self._strip
        if not strip.is_skewed:
            return 0
        start = place.step * strip.step_bytes
        if strip.row_alignment < VECTOR_BYTES:
            own_row = lane_row(code) * strip.lane_outputs * code.number("row_bytes")
            start += half.start.low() + own_row + place.first_byte.low()
        return start % VECTOR_BYTES

    def _fetch(self, stage: Int, place: Place, exists: Predicate) -> None:
        code, offset = self._code, place.first_byte + place.step.times(self._strip.step_bytes)
        is_inside = (place.step < self._full_steps) & (offset - self._margin < self._inner_bytes)
        with code.when(exists):
            with code.when(is_inside):
                for half in self._halves:
                    self._copy_inside(stage + self._own_target + half.target, half.start + offset)
            with code.when(~is_inside):
                self._copy_at_edge(stage, place, offset)
        commit_copies(code)

    def _row_and_offset(self, item: Int) -> tuple[Int, Int]:
        """Neighbouring lanes copy neighbouring vectors, and the next row follows. The pitch's spare one is a repeat."""
        vectors = self._strip.pitch // VECTOR_BYTES
        row = item * ceil_div(1 << 16, vectors) >> 16  # ptxas would really divide
        vector = (item - row * vectors).min(self._strip.row_vectors - 1)
        return row * self._strip.lane_outputs, vector * VECTOR_BYTES

    def _copy_inside(self, own_target: Int, source: Long) -> None:
        has_one_skew = self._strip.row_alignment == VECTOR_BYTES
        if self._strip.is_skewed and has_one_skew:
            source = _aligned(source)
        for first, offset in zip(range(0, self._items, LANES), self._own_sources, strict=True):
            address = source + offset.widen()
            wanted = lane(self._code) < self._items - first if first + LANES > self._items else None
            copy_vector(own_target + first * VECTOR_BYTES, address if has_one_skew else _aligned(address), wanted)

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


def _halves(code: Code, strip: Strip, strips: int) -> Iterator[_Half]:
    arrays = weight_arrays(code, strip)
    for number in range(2 * strips):
        array, is_lower = arrays[number % len(arrays)], number % 2
        first_row = number // 2 * strip.outputs + (0 if strip.has_gate else is_lower)
        yield _Half(array, array + code.number("row_bytes").times(first_row), first_row, number * strip.half_bytes)


def _aligned(address: Long) -> Long:
    return address & -VECTOR_BYTES % 2**64


def row_offset(expert: Int, row: Int) -> Long:
    code = row.code
    return (expert.times(code.number("n")) + row.widen()) * code.parameter("row_bytes")


def weight_arrays(code: Code, strip: Strip) -> list[Long]:
    return [code.pointer(name) for name in (("weights", "gate") if strip.has_gate else ("weights",))]
