"""What the kernels that round `x` and the weights share. A block has some whole rows, and a thread one step of a row.

Shared memory holds the largest magnitude of each row, and then the staging, through which values come in and go out.
"""

from collections.abc import Sequence
from typing import NamedTuple

from qdequant.ops.floats import packed_words
from qdequant.ops.linear import halves
from qdequant.ops.linear.int8 import panels, rotation, smoothing
from qdequant.ops.linear.int8.panels import PANEL_SLOTS, STEP_VALUES
from qdequant.ops.linear.module import SHARED
from qdequant.ops.linear.strip import lane, warp
from qdequant.ptx import LANES, VECTOR_BYTES, WORD_BYTES, Code, Float, Int, Long, Predicate

MAX_THREADS = 512
"""With more, a thread would lack the registers for a step."""
OUTGOING_PITCH = STEP_VALUES + VECTOR_BYTES
"""The staging that each thread needs for its integers. The gap puts neighbours in different banks."""

_LARGEST_INTEGER, _LARGEST_FLOAT16 = 127, 65504.0
_BASE, _BASE_STEP = 1.5, 2.0**-10
"""Adding this float16 rounds a number to such steps, and leaves their count in the low byte."""
_NOWHERE = 0xFFFFFFFF


class Step(NamedTuple):
    """A thread's values, as pairs of float16 of a magnitude under 2."""

    pairs: Sequence[Int]
    pairing: Sequence[int]
    unit: Float
    """A value is its float16 times this and `STEP_VALUES`. That factor is left out lest rotated ones overflow."""


def staging_offset(threads: int) -> int:
    return threads * WORD_BYTES


class RowRounder:
    def __init__(self, code: Code, threads: int, chunk_columns: int) -> None:
        """A block barrier must come before `write`."""
        self._code, self._chunk_columns, thread = code, chunk_columns, code.special("tid.x")
        self.row = thread // code.number("steps")
        """The thread's row within the block. The last threads may be past the block's rows."""
        self.step = thread - self.row * code.number("steps")
        self.staging = code.value(Int, SHARED) + staging_offset(threads)
        code.store("shared", code.value(Int, SHARED) + thread * WORD_BYTES, [code.value(Int, 0)], WORD_BYTES)

    def write(self, step: Step, array: Long, slot: Int, exists: Predicate, is_x: bool = False) -> Float:
        """Stores the row's integers in that slot of the array. Gives their unit, over `STEP_VALUES`."""
        code, pairs = self._code, smoothing.smoothed(step.pairs, step.pairing, self.step, divides=is_x)
        words = rotation.rotated(pairs, step.pairing)
        largest = self._largest_in_row(rotation.largest_magnitude(words) * step.unit)
        ratio = code.compute(Float, "div.full.f32", f"{step.unit}, {largest}") * (_LARGEST_INTEGER * _BASE_STEP)
        (factor,) = packed_words([ratio.min(_LARGEST_FLOAT16)], "float16")  # a row of zeros has no ratio
        counts = [halves.fma_pairs(word, factor, halves.constant_pair(code, _BASE)) for word in words]
        low_bytes = sum(2 * step.pairing.index(byte) << 4 * byte for byte in range(WORD_BYTES))
        integers = [first.permute(second, low_bytes) for first, second in zip(counts[::2], counts[1::2], strict=True)]
        start = panels.panel_offset(slot // PANEL_SLOTS) + self.step * (PANEL_SLOTS * STEP_VALUES)
        offset = start + panels.offset_in_chunk(slot, self._chunk_columns)
        self._store(integers, array, exists.select(offset, _NOWHERE))
        return largest * (1 / _LARGEST_INTEGER) + (largest - largest)  # which makes NaN of an infinity

    def _largest_in_row(self, own: Float) -> Float:
        """A magnitude's bits order as an integer's, with NaN on top. After the barrier, the staging is free."""
        code, address = self._code, self._code.value(Int, SHARED) + self.row * WORD_BYTES
        code.emit(f"red.shared.max.u32 [{address}], {own}")
        code.barrier()
        return code.load("shared", address, 0, WORD_BYTES)[0].as_float()

    def _store(self, integers: Sequence[Int], array: Long, offset: Int) -> None:
        """Eight lanes at a time store the step of one, so that each store fills whole sectors."""
        code, vectors, words = self._code, STEP_VALUES // VECTOR_BYTES, VECTOR_BYTES // WORD_BYTES
        of_warp = self.staging + warp(code) * (LANES * OUTGOING_PITCH)
        for i in range(vectors):
            own = integers[i * words : (i + 1) * words]
            code.store("shared", of_warp + lane(code) * OUTGOING_PITCH + i * VECTOR_BYTES, own, VECTOR_BYTES)
        code.warp_barrier()
        owner, column = lane(code) // vectors, lane(code) % vectors * VECTOR_BYTES
        chunk = array + (column // self._chunk_columns).times(PANEL_SLOTS * self._chunk_columns)
        source, firsts = of_warp + owner * OUTGOING_PITCH + column, range(0, LANES, LANES // vectors)
        loaded = [code.load("shared", source, first * OUTGOING_PITCH, VECTOR_BYTES) for first in firsts]
        for first, values in zip(firsts, loaded, strict=True):
            its_offset = offset.shuffle("idx", owner + first)
            address = chunk + (its_offset ^ column % self._chunk_columns).widen()
            code.store("global", address, values, VECTOR_BYTES, its_offset < _NOWHERE)
