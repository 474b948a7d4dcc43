"""A warp's weights on their way to shared memory, as aligned vectors in GGUF's order, some steps ahead of their use."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from qdequant.ops.linear.strip import Strip, lane, lane_row
from qdequant.ptx import LANES, VECTOR_BYTES, Code, Int, Long, Memory, Predicate, UnalignedSharedMemory, Variable
from qdequant.ptx.pipeline import commit_copies, copy_vector, wait_for_copies

_MAX_NEAR_ROW_BYTES = 2**28
"""Below this, the offsets within a strip fit 32 bits."""
_OVERFETCH_BYTES = 2 * VECTOR_BYTES
"""The copies of a skewed step end less than this past it."""
_NEVER = 0xFFFFFFFF


class Place(NamedTuple):
    """One step of a warp's strips."""

    expert: Int
    first_output: Int
    step: Int


Upcoming = Callable[[], tuple[Place, Predicate]]
"""Gives the next place each time that it is called, and whether there is one."""


class _Half(NamedTuple):
    """The upper or the lower rows of a strip."""

    array: Long
    first_row: Int
    target: int
    """Within a stage."""


class WeightStream:
    """A ring of stages that belongs to one warp, which therefore waits for no other."""

    def __init__(self, strip: Strip, strips: int, stages: int, ring: Int) -> None:
        self._code, self._strip, self._strips, self._stages, self._ring = ring.code, strip, strips, stages, ring
        self._stage_bytes = strip.stage_bytes(strips)
        self._ready, self._free = Variable(ring), Variable(ring)

    def start(self, upcoming: Upcoming) -> None:
        """Fills all stages but one. Nothing may be on its way."""
        last = (self._stages - 1) * self._stage_bytes
        self._code.warp_barrier()
        with self._code.repeat(last, stride=self._stage_bytes) as offset:
            self._fetch(self._ring + offset, *upcoming())
        self._ready.set(self._ring)
        self._free.set(self._ring + last)

    def advance(self, place: Place, upcoming: Upcoming) -> list[Memory]:
        """Waits for `place`, which is the oldest on its way, and gives this lane's upper and lower row of each strip."""
        wait_for_copies(self._code, self._stages - 2)
        self._code.warp_barrier()  # after which no lane still reads the free stage
        ready = self._ready.get()
        self._fetch(self._free.get(), *upcoming())
        following = ready + self._stage_bytes
        self._free.set(ready)
        self._ready.set((following < self._ring + self._stages * self._stage_bytes).select(following, self._ring))
        return [self._own_row(ready, place, half) for half in self._halves(place)]

    def _own_row(self, stage: Int, place: Place, half: _Half) -> Memory:
        strip, row = self._strip, lane_row(self._code)
        start = stage + (row * strip.pitch + half.target)
        if strip.is_skewed:
            own_offset = row * strip.lane_outputs * self._code.number("row_bytes")
            start += (self._source(place, half).low() + own_offset) % VECTOR_BYTES
        return UnalignedSharedMemory(start, strip.alignment)

    def _halves(self, place: Place) -> Iterator[_Half]:
        code, strip = self._code, self._strip
        for number in range(self._strips):
            first, target = place.first_output + number * strip.outputs, 2 * number * strip.half_bytes
            yield _Half(code.pointer("weights"), first, target)
            if strip.has_gate:
                yield _Half(code.pointer("gate"), first, target + strip.half_bytes)
            else:
                yield _Half(code.pointer("weights"), first + 1, target + strip.half_bytes)

    def _source(self, place: Place, half: _Half) -> Long:
        start = row_address(half.array, place.expert, half.first_row)
        return start + place.step.times(self._strip.step_bytes)

    def _fetch(self, stage: Int, place: Place, exists: Predicate) -> None:
        code, is_inside = self._code, self._is_inside(place)
        with code.when(exists & is_inside):
            for half in self._halves(place):
                self._copy_inside(stage + lane(code) * VECTOR_BYTES + half.target, self._source(place, half))
        with code.when(exists & ~is_inside):
            for half in self._halves(place):
                self._copy_at_edge(stage + half.target, place, half)
        commit_copies(code)

    def _is_inside(self, place: Place) -> Predicate:
        """Whether all rows exist and fill the step, and all vectors lie within the matrix."""
        code, strip = self._code, self._strip
        n, row_bytes = code.number("n"), code.number("row_bytes")
        end = place.first_output + self._strips * strip.outputs
        last_rows_need = code.value(Int, strip.step_bytes + _OVERFETCH_BYTES * strip.is_skewed)
        needed = (end < n).select(code.value(Int, strip.step_bytes), end.equals(n).select(last_rows_need, _NEVER))
        is_inside = (row_bytes - place.step * strip.step_bytes >= needed) & (row_bytes < _MAX_NEAR_ROW_BYTES)
        return is_inside & ((place.first_output | place.step) >= 1) if strip.is_skewed else is_inside

    def _row_and_offset(self, item: Int) -> tuple[Int, Int]:
        """Neighbouring lanes copy neighbouring vectors, and the next row follows. The pitch's spare one is a repeat."""
        vectors = self._strip.pitch // VECTOR_BYTES
        row, vector = item // vectors, (item % vectors).min(self._strip.row_vectors - 1)
        return row * self._strip.lane_outputs, vector * VECTOR_BYTES

    def _copy_inside(self, own_target: Int, source: Long) -> None:
        code, items = self._code, self._strip.half_bytes // VECTOR_BYTES
        for first in range(0, items, LANES):
            row, offset = self._row_and_offset(lane(code) + first)
            address = source + (row * code.number("row_bytes") + offset).widen()
            aligned = address & -VECTOR_BYTES % 2**64 if self._strip.is_skewed else address
            wanted = lane(code) < items - first if first + LANES > items else None
            copy_vector(own_target + first * VECTOR_BYTES, aligned, wanted)

    def _copy_at_edge(self, target: Int, place: Place, half: _Half) -> None:
        """What does not exist arrives as zeros, which decode to finite values in every format."""
        code, strip = self._code, self._strip
        row_bytes = code.number("row_bytes")
        bytes_left = (row_bytes - place.step * strip.step_bytes).min(strip.step_bytes)
        with code.count(lane(code), code.value(Int, strip.half_bytes // VECTOR_BYTES), LANES) as item:
            row, offset = self._row_and_offset(item)
            start = self._source(place, half) + row.times(row_bytes)
            skew = start.low() % VECTOR_BYTES
            size = (bytes_left + skew - offset).clamp_signed(0, VECTOR_BYTES)
            size = (half.first_row + row < code.number("n")).select(size, 0)
            source = start - skew.widen() + offset.widen()
            self._copy_part(target + item * VECTOR_BYTES, source, size, half.array)
        code.warp_barrier()

    def _copy_part(self, target: Int, source: Long, size: Int, array: Long) -> None:
        """A vector that sticks out of the array must not be read, even in part, so it goes byte by byte."""
        code = self._code
        if not self._strip.is_skewed:
            copy_vector(target, source, size=size)
            return
        end = row_address(array, code.number("experts"), code.value(Int, 0))
        is_cut = ((source < array) | (end < source + VECTOR_BYTES)) & (size >= 1)
        copy_vector(target, source, ~is_cut, size)
        with code.when(is_cut), code.repeat(VECTOR_BYTES) as at:
            address = source + at.widen()
            byte = code.load_or_zero("global", address, 0, 1, (address >= array) & (at < size))
            code.store("shared", target + at, byte, 1)


def row_address(array: Long, expert: Int, row: Int) -> Long:
    code = array.code
    matrix_bytes = code.number("n").times(code.number("row_bytes"))
    return array + expert.widen() * matrix_bytes + row.times(code.number("row_bytes"))


def weight_arrays(code: Code, strip: Strip) -> list[Long]:
    return [code.pointer(name) for name in (("weights", "gate") if strip.has_gate else ("weights",))]
