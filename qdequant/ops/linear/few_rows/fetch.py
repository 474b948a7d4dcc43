"""How one warp fills a stage: with 16 long pieces of rows. What lies past a row's end or the last row is left stale."""

from typing import NamedTuple

from qdequant.ops.linear.strip import HALF_ROWS, Strip, lane
from qdequant.ops.linear.weights import StripPosition, aligned, array_bytes, fold_offset, halves_of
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


class _Copy(NamedTuple):
    target: Int
    source: Long
    nbytes: Int


def count_arrivals(target: Target) -> int:
    """The arrivals at a stage's barrier that mean that it is full."""
    return _ROWS if target.has_bulk_copies else LANES


def prefetch(strip: Strip, position: StripPosition) -> None:
    piece = _piece(strip, position, position.step.code.value(Int, strip.stage_steps), lane(position.step.code))
    with position.step.code.when(piece.exists):
        prefetch_to_l2(piece.start, piece.nbytes)


def fill(strip: Strip, target: Target, stage: Int, position: StripPosition, end_step: Int, full: Barrier) -> None:
    """Starts a stage's copies, once the previous kernel has ended."""
    code, steps = stage.code, (end_step - position.step).min(strip.stage_steps)
    wait_for_previous_kernel(code, target)
    if not target.has_bulk_copies:
        _copy_by_vectors(strip, _own_copy(strip, stage, position, steps), full)
        return
    nbytes, is_inner = _common_size(strip, position, steps)
    with code.when(is_inner):
        _copy_from_one_lane(strip, stage, position, steps, nbytes, full)
    with code.when(~is_inner):  # at the array's ends, each row needs its own size
        copy = _own_copy(strip, stage, position, steps)
        full.arrive_expecting(copy.nbytes, lane(code) < _ROWS)
        full.copy_in_bulk(*copy, copy.nbytes >= 1, is_read_once=True)
    code.warp_barrier()  # a lane that fell a lap behind would wait for the wrong phase


def _common_size(strip: Strip, position: StripPosition, steps: Int) -> tuple[Int, Predicate]:
    """A size of copy that covers any row's piece, and whether all rows exist and have such a copy within the array."""
    code, is_aligned = steps.code, strip.row_alignment == VECTOR_BYTES
    first = position.first_byte + (position.step * strip.step_bytes).widen()
    skew = first.low() % VECTOR_BYTES if is_aligned else strip.max_skew
    longest = _piece(strip, position, steps, code.value(Int, 0)).nbytes + skew
    nbytes = (longest + (VECTOR_BYTES - 1)) // VECTOR_BYTES * VECTOR_BYTES
    is_inner = position.first_output + (strip.outputs - 1) < code.number("n")
    if not is_aligned:
        end = first + code.number("row_bytes").times(strip.outputs - 1) + (fold_offset(code, strip) + nbytes).widen()
        is_inner &= (first >= VECTOR_BYTES) & (end < array_bytes(code))
    return nbytes, is_inner


def _copy_from_one_lane(
    strip: Strip, stage: Int, position: StripPosition, steps: Int, nbytes: Int, full: Barrier
) -> None:
    """Lanes that each start a copy take turns, for 0.7 µs on an H100: as long as a stage takes to multiply."""
    code = stage.code
    full.arrive_expecting(nbytes, lane(code) < _ROWS)
    code.warp_barrier()
    with code.when(code.elect_one_lane()):
        for row in range(_ROWS):
            start = _piece(strip, position, steps, code.value(Int, row)).start
            full.copy_in_bulk(stage + row * strip.pitch, aligned(start), nbytes, None, is_read_once=True)


def _own_copy(strip: Strip, stage: Int, position: StripPosition, steps: Int) -> _Copy:
    """The copy of the row that has this lane's number."""
    row = lane(stage.code)
    return _whole_vectors(strip, _piece(strip, position, steps, row), stage + row * strip.pitch)


def _copy_by_vectors(strip: Strip, own: _Copy, full: Barrier) -> None:
    to, source, nbytes = own
    with to.code.repeat(_ROWS, stride=_ROWS_AT_ONCE) as first:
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
    is_upper, row_bytes = row < HALF_ROWS, code.number("row_bytes")
    skipped = position.step * strip.step_bytes + row // HALF_ROWS * fold_offset(code, strip)
    number = row % HALF_ROWS * strip.lane_outputs + row // HALF_ROWS * lower.first_row
    array = is_upper.select(upper.array, lower.array)
    start = array + number.times(row_bytes) + position.first_byte + skipped.widen()
    exists = (row < _ROWS) & (position.first_output + number < code.number("n"))
    return _Piece(array, start, (row_bytes - skipped).min(steps * strip.step_bytes), exists)


def _whole_vectors(strip: Strip, piece: _Piece, target: Int) -> _Copy:
    """A copy that covers the piece.

    A vector that sticks out of the array must not be read, even in part. Its bytes are copied here, one by one.
    """
    code, end = target.code, piece.start + piece.nbytes.widen()
    first, last = aligned(piece.start), aligned(end + (VECTOR_BYTES - 1))
    if strip.row_alignment == VECTOR_BYTES:
        return _Copy(target, first, piece.exists.select((last - first).low(), 0))
    inner_first = first.max(aligned(piece.array + (VECTOR_BYTES - 1)))
    inner_last = last.min(aligned(piece.array + array_bytes(code))).max(inner_first)
    for start, stop in (piece.start, inner_first.min(end)), (inner_last.max(piece.start), end):
        with code.when(piece.exists & (start < stop)), code.repeat((stop - start).low()) as at:
            (byte,) = code.load("global", start + at.widen(), 0, 1)
            code.store("shared", target + (start - first).low() + at, [byte], 1)
            code.emit("fence.acq_rel.cta")  # whoever waits for the copies waits for no store
    nbytes = piece.exists.select((inner_last - inner_first).low(), 0)
    return _Copy(target + (inner_first - first).low(), inner_first, nbytes)
