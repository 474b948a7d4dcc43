"""The kernel that decodes, rotates and rounds a slab of any block type's weights.

The grid's axes are a matrix's rows, the weight and the gate, and the experts. Rows get their slots in an order that
gives each lane of the product neighbouring results. With four to a lane, and no gate:

    slot      0  1 | 2  3 | 4  5 |  6  7 || 8  9 | 10 11 | 12 13 | 14 15
    row       0  1 | 4  5 | 8  9 | 12 13 || 2  3 |  6  7 | 10 11 | 14 15
    lane      4g   | 4g+1 | 4g+2 |  4g+3 || 4g   |  4g+1 |  4g+2 |  4g+3

With a gate, each of its rows follows the weight's. The scales are in the order of the rows.
"""

import math
from typing import NamedTuple

from qdequant.formats import QUAD, BlockFormat, CodeBook, Codes
from qdequant.ops import code_book
from qdequant.ops.floats import packed_words
from qdequant.ops.linear import halves
from qdequant.ops.linear.int8 import rounding
from qdequant.ops.linear.int8.panels import STEP_VALUES
from qdequant.ops.linear.int8.rounding import RowRounder, Step
from qdequant.ops.linear.module import product_module
from qdequant.ops.linear.strip import LANES_PER_ROW
from qdequant.ops.linear.weights import aligned, row_offset
from qdequant.ptx import VECTOR_BYTES, WORD_BYTES, Code, Float, Index, Int, Long, Target, UnalignedSharedMemory
from qdequant.ptx.pipeline import copy_vector, let_next_kernel_start, wait_for_previous_kernel
from qdequant.sizes import round_up

_OFFSET_WEIGHT = 2.0**-9
"""What an offset counts for beside a scale, which a code multiplies."""


class RoundWeightsKernel(NamedTuple):
    target: Target
    format: BlockFormat
    row_alignment: int
    has_whole_steps: bool
    matrices: int
    """Two with a gate."""
    lane_outputs: int
    threads: int
    chunk_columns: int

    def module_text(self) -> str:
        code = Code()
        _write_kernel(code, self)
        title, resident = f"rows of {self.format.name} as int8", rounding.MAX_THREADS // self.threads
        return product_module(title, self.target, code, self.threads, resident, self.format)

    def shared_bytes(self, packed_bytes: int) -> int:
        """For a block whose rows have so many. They may start within a vector, and a last step reads past their end."""
        incoming = code_book.nbytes(self.format) + packed_bytes + self.stride_bytes + 2 * VECTOR_BYTES
        staging = max(round_up(incoming, VECTOR_BYTES), self.threads * rounding.OUTGOING_PITCH)
        return rounding.staging_offset(self.threads) + staging

    @property
    def stride_values(self) -> int:
        """The fewest values that are whole steps and whole blocks."""
        return max(STEP_VALUES, self.format.block_values)

    @property
    def stride_bytes(self) -> int:
        return self.format.bytes_of(self.stride_values)


def _write_kernel(code: Code, kernel: RoundWeightsKernel) -> None:
    let_next_kernel_start(code, kernel.target)
    rounder, block_rows = RowRounder(code, kernel.threads, kernel.chunk_columns), code.number("block_rows")
    matrix, expert, first = code.special("ctaid.y"), code.special("ctaid.z"), code.special("ctaid.x") * block_rows
    rows, row_bytes = (code.number("slab_outputs") - first).min(block_rows), code.number("row_bytes")
    array = matrix.equals(0).select(code.pointer("weights"), code.pointer("gate"))
    source = array + row_offset(expert, code.number("first_output") + first)
    packed = rounder.staging + code_book.nbytes(kernel.format) + source.low() % VECTOR_BYTES
    wait_for_previous_kernel(code, kernel.target)
    _start_copy(packed, source, rows * row_bytes, kernel.threads)
    book = code_book.in_shared_memory(kernel.format, rounder.staging, kernel.threads)
    code.emit("cp.async.wait_all")
    code.barrier()

    step = _decode(kernel, book, packed + rounder.row.min(rows - 1) * row_bytes, rounder.step)
    output, exists, first_slot = first + rounder.row, rounder.row < rows, expert * code.number("slab_slots")
    unit = rounder.write(step, code.pointer("slab"), first_slot + _slot_of(kernel, output, matrix), exists)
    address = scale_address(first_slot + output * kernel.matrices + matrix)
    code.store("global", address, [unit * STEP_VALUES], WORD_BYTES, exists & rounder.step.equals(0))


def scale_address(number: Int) -> Long:
    return number.code.pointer("slab") + number.code.parameter("slab_scales_at") + number.times(WORD_BYTES)


def _start_copy(target: Int, source: Long, nbytes: Int, threads: int) -> None:
    """Both addresses are equally far from a vector's start. What is not a whole vector goes byte by byte."""
    code, thread = target.code, target.code.special("tid.x")
    head = (aligned(source + (VECTOR_BYTES - 1)) - source).low().min(nbytes)
    tail = head + (nbytes - head) // VECTOR_BYTES * VECTOR_BYTES
    with code.count(head + thread * VECTOR_BYTES, tail, threads * VECTOR_BYTES) as at:
        copy_vector(target + at, source + at.widen())
    at = (thread < head).select(thread, thread - head + tail)
    with code.when(at < nbytes):
        code.store("shared", target + at, code.load("global", source + at.widen(), 0, 1), 1)


def _decode(kernel: RoundWeightsKernel, book: CodeBook, row: Int, step: Int) -> Step:
    code, format, steps_in_stride = row.code, kernel.format, kernel.stride_values // STEP_VALUES
    alignment, first = (
        math.gcd(kernel.row_alignment, kernel.stride_bytes),
        step // steps_in_stride * kernel.stride_bytes,
    )
    memory = UnalignedSharedMemory(row + first, alignment)
    start = Index(step % steps_in_stride, steps_in_stride - 1) * STEP_VALUES

    def codes_at(at: int) -> Codes:
        codes = format.codes(memory, book, start + at)
        if kernel.has_whole_steps:
            return codes
        exists = first + format.bytes_of(at) < code.number("row_bytes")
        offset = None if codes.offset is None else exists.select(codes.offset, 0)
        return codes._replace(scale=exists.select(codes.scale, 0), offset=offset)

    quads = [codes_at(at) for at in range(0, STEP_VALUES, QUAD)]
    leaders = quads[:: min(format.scale_values, STEP_VALUES) // QUAD]
    offsets = [codes.offset * _OFFSET_WEIGHT for codes in leaders if codes.offset is not None]
    factor = halves.fitting_factor(halves.largest([codes.scale for codes in leaders] + offsets))
    unit = factor.reciprocal_of_power_of_two() * (1 / (halves.SMALLEST * STEP_VALUES))
    return Step([pair for codes in quads for pair in _pairs(codes, book, factor)], quads[0].word.paired_bytes, unit)


def _pairs(codes: Codes, book: CodeBook, factor: Float) -> list[Int]:
    """The values times `factor`, in units of `halves.SMALLEST`. Subnormals have bits enough for what rounding keeps."""
    code = factor.code
    (scale,) = packed_words([codes.scale * factor], "float16")
    if codes.offset is not None:
        (addend,) = packed_words([codes.offset * factor * halves.SMALLEST], "float16")
    else:
        addend = halves.multiply_pairs(scale, halves.constant_pair(code, -codes.zero * halves.SMALLEST))
    return [halves.fma_pairs(pair, scale, addend) for pair in halves.code_pairs(codes, book)]


def _slot_of(kernel: RoundWeightsKernel, output: Int, matrix: Int) -> Int:
    span = LANES_PER_ROW * kernel.lane_outputs
    quarter, in_lane = output % span // kernel.lane_outputs, output % kernel.lane_outputs * kernel.matrices + matrix
    return output // span * (span * kernel.matrices) + (in_lane // 2 * LANES_PER_ROW + quarter) * 2 + in_lane % 2
