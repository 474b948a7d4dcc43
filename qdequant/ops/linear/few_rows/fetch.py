"""How one warp fills a stage: with 16 long pieces of rows. What lies past a row's end or the last row is left stale."""

from typing import NamedTuple

from qdequant.ops.linear.strip import HALF_ROWS, Strip, lane
from qdequant.ops.linear.weights import StripPosition, aligned, array_bytes, halves_of
from qdequant.ptx import LANES, VECTOR_BYTES, Int, Long, Predicate, Target
from qdequant.ptx.pipeline import Barrier, copy_vector, prefetch_to_l2, wait_for_previous_kernel

_ROWS = 2 * HALF_ROWS
_ROWS_AT_ONCE = 4


class _Piece(NamedTuple):
    """What a stage has of one row."""

    array: Long
    start: Long
    nbytes: Int
    exists: Predicate


def count_arrivals(target: Target) -> int:
    """The arrivals at a stage's barrier that mean that it is full."""
    return _ROWS if target.has_bulk_copies else LANES


def prefetch(strip: Strip, position: StripPosition) -> None:
    piece = _piece(strip, position, position.step.code.value(Int, strip.stage_steps), lane(position.step.code))
    with position.step.code.when(piece.exists):
        prefetch_to_l2(piece.start, piece.nbytes)


def fill(strip: Strip, target: Target, stage: Int, position: StripPosition, end_step: Int, full: Barrier) -> None:
    """Starts a stage's copies. Each lane works out one row's, and only then waits for the previous kernel."""
    code, row = stage.code, lane(stage.code)
    piece = _piece(strip, position, (end_step - position.step).min(strip.stage_steps), row)
    wait_for_previous_kernel(code, target)
    to, source, nbytes = _whole_vectors(strip, piece, stage + row * strip.pitch)
    if target.has_bulk_copies:
        full.arrive_expecting(nbytes, row < _ROWS)
        full.copy_in_bulk(to, source, nbytes, nbytes >= 1, is_read_once=True)
        code.warp_barrier()  # a lane that fell a lap behind would wait for the wrong phase
        return
    with code.repeat(_ROWS, stride=_ROWS_AT_ONCE) as first:
        for owner in (first + i for i in range(_ROWS_AT_ONCE)):
            _copy_together(strip, to.shuffle("idx", owner), source.from_lane(owner), nbytes.shuffle("idx", owner))
    full.arrive_after_copies()


def _copy_together(strip: Strip, to: Int, source: Long, nbytes: Int) -> None:
    own = lane(to.code) * VECTOR_BYTES
    for at in range(0, strip.row_vectors * VECTOR_BYTES, LANES * VECTOR_BYTES):
        copy_vector(to + own + at, source + own.widen() + at, own + at < nbytes)


def _piece(strip: Strip, position: StripPosition, steps: Int, row: Int) -> _Piece:
    """The piece of one of the strip's rows, which are counted with the upper ones first."""
    code, (upper, lower) = row.code, halves_of(row.code, strip)
    is_upper, row_bytes, skipped = row < HALF_ROWS, code.number("row_bytes"), position.step * strip.step_bytes
    number = row % HALF_ROWS * strip.lane_outputs + row // HALF_ROWS * lower.first_row
    array = is_upper.select(upper.array, lower.array)
    start = array + number.times(row_bytes) + position.first_byte + skipped.widen()
    exists = (row < _ROWS) & (position.first_output + number < code.number("n"))
    return _Piece(array, start, (row_bytes - skipped).min(steps * strip.step_bytes), exists)


def _whole_vectors(strip: Strip, piece: _Piece, target: Int) -> tuple[Int, Long, Int]:
    """The target, source and size of a copy that covers the piece.

    A vector that sticks out of the array must not be read, even in part. Its bytes are copied here, one by one.
    """
    code, end = target.code, piece.start + piece.nbytes.widen()
    first, last = aligned(piece.start), aligned(end + (VECTOR_BYTES - 1))
    if strip.row_alignment == VECTOR_BYTES:
        return target, first, piece.exists.select((last - first).low(), 0)
    inner_first = first.max(aligned(piece.array + (VECTOR_BYTES - 1)))
    inner_last = last.min(aligned(piece.array + array_bytes(code))).max(inner_first)
    for start, stop in (piece.start, inner_first.min(end)), (inner_last.max(piece.start), end):
        with code.when(piece.exists & (start < stop)), code.repeat((stop - start).low()) as at:
            (byte,) = code.load("global", start + at.widen(), 0, 1)
            code.store("shared", target + (start - first).low() + at, [byte], 1)
            code.emit("fence.acq_rel.cta")  # whoever waits for the copies waits for no store
    return target + (inner_first - first).low(), inner_first, piece.exists.select((inner_last - inner_first).low(), 0)
