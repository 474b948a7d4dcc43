"""Where a strip's rows are, in their array and in shared memory. They get there as aligned vectors, in GGUF's order."""

from collections.abc import Sequence
from typing import NamedTuple

from qdequant.ops.linear.strip import Strip, lane_row
from qdequant.ptx import VECTOR_BYTES, Code, Int, Long, Memory, UnalignedSharedMemory


class StripPosition(NamedTuple):
    """Where a stage of a strip begins."""

    first_output: Int
    first_byte: Long
    """The offset of the strip's first row in the weight's array."""
    step: Int

    def rows_on(self, rows: Int) -> "StripPosition":
        return StripPosition(
            self.first_output + rows, self.first_byte + rows.times(rows.code.number("row_bytes")), self.step
        )


class StripHalf(NamedTuple):
    """The upper or the lower rows of a strip."""

    array: Long
    start: Long
    """The address of the half's first row, if the strip began at the array's start."""
    first_row: int
    target: int
    """The half's byte offset within a stage."""


def halves_of(code: Code, strip: Strip) -> list[StripHalf]:
    arrays = weight_arrays(code, strip)
    upper = StripHalf(arrays[0], arrays[0], 0, 0)
    if strip.has_gate:
        return [upper, StripHalf(arrays[1], arrays[1], 0, strip.half_bytes)]
    if strip.is_folded:
        return [upper, StripHalf(arrays[0], arrays[0] + fold_offset(code, strip).widen(), 0, strip.half_bytes)]
    return [upper, StripHalf(arrays[0], arrays[0] + code.parameter("row_bytes"), 1, strip.half_bytes)]


def fold_offset(code: Code, strip: Strip) -> Int:
    """The byte of a weight row at which the strip's lower row begins."""
    return code.number("steps") * strip.step_bytes if strip.is_folded else code.value(Int, 0)


def own_rows(strip: Strip, starts: Sequence[Int], stage: Int | int = 0) -> list[Memory]:
    """This lane's upper and lower row, `stage` bytes on from where `own_starts` has them."""
    halves = zip(starts, halves_of(starts[0].code, strip), strict=True)
    return [UnalignedSharedMemory(start, strip.alignment, half.target, stage) for start, half in halves]


def own_starts(strip: Strip, stage: Int, position: StripPosition) -> list[Int]:
    """Where this lane's two rows would begin, if each were in the stage's first half."""
    code = stage.code

    def skew(half: StripHalf) -> Int | int:
        start = position.step * strip.step_bytes
        if strip.row_alignment < VECTOR_BYTES:
            own_row = lane_row(code) * strip.lane_outputs * code.number("row_bytes")
            start += half.start.low() + own_row + position.first_byte.low()
        return start % VECTOR_BYTES if strip.is_skewed else 0

    own = stage + lane_row(code) * strip.pitch
    return [own + skew(half) for half in halves_of(code, strip)]


def row_offset(matrix: Int, row: Int) -> Long:
    """`matrix` is an expert's `Expert.stored_at`."""
    code = row.code
    return matrix.widen() * code.parameter("matrix_bytes") + row.widen() * code.parameter("row_bytes")


def array_bytes(code: Code) -> Long:
    return code.parameter("array_bytes")


def aligned(address: Long) -> Long:
    """The address of the aligned vector that holds `address`."""
    return address & -VECTOR_BYTES % 2**64


def weight_arrays(code: Code, strip: Strip) -> list[Long]:
    return [code.pointer(name) for name in (("weights", "gate") if strip.has_gate else ("weights",))]
