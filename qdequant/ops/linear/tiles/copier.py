"""How a warp copies one step of a strip to shared memory."""

from qdequant.ops.linear.strip import Strip, lane
from qdequant.ops.linear.weights import StripPosition, aligned, array_bytes, halves_of
from qdequant.ptx import LANES, VECTOR_BYTES, Code, Int, Long
from qdequant.ptx.pipeline import copy_vector
from qdequant.sizes import ceil_div

_MAX_NEAR_ROW_BYTES = 2**28
"""With rows shorter than this, the offsets within a strip fit 32 bits."""


class StripCopier:
    """A warp's copier. It computes once what all copies have in common, as ptxas moves nothing out of a branch."""

    def __init__(self, code: Code, strip: Strip) -> None:
        self._code, self._strip, self._halves = code, strip, halves_of(code, strip)
        self._items, row_bytes = strip.half_bytes // VECTOR_BYTES, code.number("row_bytes")
        self._own_target = lane(code) * VECTOR_BYTES
        places = (self._row_and_offset(lane(code) + first) for first in range(0, self._items, LANES))
        self._own_sources = [row * row_bytes + offset for row, offset in places]

        # A position lies inside if its copies, as they are, stay within the array and its rows fill the step.
        self._nbytes = array_bytes(code)
        self._margin = VECTOR_BYTES * strip.is_skewed
        extent = row_bytes.times(strip.outputs - 1) + (strip.row_vectors * VECTOR_BYTES + self._margin - 1)
        self._inner_bytes = self._nbytes.max(extent) - extent
        self._full_steps = (row_bytes < _MAX_NEAR_ROW_BYTES).select(row_bytes // strip.step_bytes, 0)

    def copy(self, stage: Int, position: StripPosition) -> None:
        """Starts to copy the step at `position` to `stage`, and does not wait for it."""
        code, offset = self._code, position.first_byte + position.step.times(self._strip.step_bytes)
        is_inside = (position.step < self._full_steps) & (offset - self._margin < self._inner_bytes)
        with code.when(is_inside):
            self._copy_inside(stage + self._own_target, offset)
        with code.when(~is_inside):
            self._copy_at_edge(stage, position, offset)

    def _row_and_offset(self, item: Int) -> tuple[Int, Int]:
        """The row and byte offset of a stage's vector `item`. A pitch's spare vector repeats the one before it."""
        vectors = self._strip.pitch // VECTOR_BYTES
        row = item * ceil_div(1 << 16, vectors) >> 16  # ptxas would really divide
        vector = (item - row * vectors).min(self._strip.row_vectors - 1)
        return row * self._strip.lane_outputs, vector * VECTOR_BYTES

    def _copy_inside(self, own_target: Int, position_offset: Long) -> None:
        is_aligned = self._strip.row_alignment == VECTOR_BYTES
        sources = [half.start + position_offset for half in self._halves]
        if self._strip.is_skewed and is_aligned:
            sources = [aligned(source) for source in sources]
        for first, offset in zip(range(0, self._items, LANES), self._own_sources, strict=True):
            wanted = lane(self._code) < self._items - first if first + LANES > self._items else None
            for half, source in zip(self._halves, sources, strict=True):
                address = source + offset.widen() if is_aligned else aligned(source + offset.widen())
                copy_vector(own_target + (half.target + first * VECTOR_BYTES), address, wanted)

    def _copy_at_edge(self, stage: Int, position: StripPosition, position_offset: Long) -> None:
        """Copies a step at the array's edge. What does not exist arrives as zeros, which decode to finite values."""
        code, strip, row_bytes = self._code, self._strip, self._code.number("row_bytes")
        bytes_left = (row_bytes - position.step * strip.step_bytes).min(strip.step_bytes)
        with code.count(lane(code), code.value(Int, self._items), LANES) as item:
            row, offset = self._row_and_offset(item)
            for half in self._halves:
                start = half.start + (position_offset + row.times(row_bytes))
                skew = start.low() % VECTOR_BYTES if strip.is_skewed else 0
                size = (bytes_left - offset + skew).clamp_signed(0, VECTOR_BYTES)
                size = (position.first_output + row + half.first_row < code.number("n")).select(size, 0)
                target, source = stage + item * VECTOR_BYTES + half.target, start + offset.widen()
                if strip.is_skewed:
                    self._copy_part(target, aligned(source), size, half.array)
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
