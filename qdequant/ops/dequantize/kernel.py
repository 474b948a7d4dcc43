"""The skeleton that turns any format into a module of dequantize kernels.

The output is rows of columns; a tensor whose values lie flat is a single row. A warp writes one tile of one row, with
no loop and no shared memory. In a block, x is the lane, y counts tiles and z counts rows.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from qdequant.device import PASCAL
from qdequant.dtypes import FLOAT_BYTES, FLOAT_NAMES
from qdequant.formats import FORMATS, QUAD, BlockFormat, Format, PlainFormat
from qdequant.ops import code_book
from qdequant.ops.floats import QUIET_NAN, exact_values, rounded_words
from qdequant.ptx import (
    LANES,
    VECTOR_BYTES,
    Code,
    Float,
    Index,
    Int,
    Long,
    Memory,
    Predicate,
    Routine,
    Target,
    Variable,
    module_text,
    wide_parameters,
)
from qdequant.structs import Struct

WARPS = 8

VECTOR_TILE = 512
_LANE_VALUES = VECTOR_TILE // LANES

GENERAL_KERNEL = "dequantize_general"

_DIRECTIVES = (f".maxntid {LANES * WARPS}",)


@functools.cache
def parameters(kernel: str, divides: bool) -> Struct:
    """A kernel's parameters. A vector kernel needs fewer: it has one output type, and its rows are whole slices."""
    numbers = ["index_bytes", "slices", "rows", "columns", "row_bytes"]
    if kernel == GENERAL_KERNEL:
        numbers += ["rows_per_slice", "out_type"]
    return wide_parameters(["source", "out", "indices"] + ["divisor"] * divides, numbers)


def vector_kernel(dtype: str) -> str:
    """The kernel for aligned addresses and rows of whole runs."""
    return f"dequantize_to_{dtype}"


def vector_run(dtype: str) -> int:
    """The neighbouring values that a lane writes in one store. A second store beside it would leave gaps in each."""
    return VECTOR_BYTES // FLOAT_BYTES[dtype]


def general_run(format: Format) -> int:
    return min(format.block_values, QUAD)


def source_alignment(format: Format, run: int) -> int:
    """The alignment that a vector kernel needs of the address of each row."""
    return math.gcd(_unit(format, run)[1], VECTOR_BYTES)


def _unit(format: Format, run: int) -> tuple[int, int]:
    """The values and bytes of a block, or of a run if that is longer."""
    values = max(format.block_values, run)
    return values, format.bytes_of(values)


def _stride(format: Format, dtype: str) -> int:
    """The values from one of a lane's runs to its next.

    Narrow loads are the scarce thing, so the runs should share their bytes and scales: values 64 apart do in large
    blocks, and the halves of a block of 32 do. For float32 the latter saves less than its scattered stores cost.
    """
    if format.block_values > 64:
        return 64
    return 16 if format.block_values == 32 and dtype != "float32" else LANES * vector_run(dtype)


def _write_vector_kernel(format: Format, dtype: str, divides: bool) -> str:
    code, run, stride = Code(), vector_run(dtype), _stride(format, dtype)
    runs_per_span = max(1, format.block_values // stride)
    span_bytes = format.bytes_of(runs_per_span * stride)
    source_row, tile, target, *in_row = _vector_prologue(dtype, stride)(code)
    source = _row_address(code, source_row) + tile.times(format.bytes_of(VECTOR_TILE))
    decode = _span_decoder(format, run, stride, min(runs_per_span, len(in_row)))
    values = []
    for i, exists in enumerate(in_row[::runs_per_span]):
        # Past the row's end the first span is decoded again: ptxas would turn guarded loads into branches.
        values += decode(code, exists.select(source + i * span_bytes, source))
    _vector_epilogue(dtype, stride)(code, target, *in_row, *(_divide(values) if divides else values))
    name = vector_kernel(dtype)
    return code.as_kernel(name, parameters(name, divides), _DIRECTIVES)


def _first_value(code: Code, run: int, stride: int) -> Index:
    """Where in the tile a lane's first run is. Neighbouring lanes fill a stride, and the next skip their later runs."""
    packed = Index(code.special("tid.x"), LANES - 1) * run
    return packed % stride + packed // stride * (stride * _LANE_VALUES // run)


@functools.cache
def _vector_prologue(dtype: str, stride: int) -> Routine:
    def write(code: Code) -> list[Any]:
        run = vector_run(dtype)
        first = code.value(Int, str(_first_value(code, run, stride).value))
        row, tile, left = _place_lane(code, VECTOR_TILE, first)
        target = code.pointer("out") + _value_number(code, row, tile, VECTOR_TILE, first) * FLOAT_BYTES[dtype]
        in_row = [left >= i * stride + 1 for i in range(_LANE_VALUES // run)]
        source_row, exists = _pick_slice(code, row)
        with code.when(~exists):
            _store_runs(target, stride * FLOAT_BYTES[dtype], in_row, [code.value(Int, hex(QUIET_NAN))] * _LANE_VALUES)
            code.exit()
        return [source_row, tile, target, *in_row]

    return Routine(write)


@functools.cache
def _span_decoder(format: Format, run: int, stride: int, runs: int) -> Routine:
    """Decodes a span: those of a lane's runs that lie in one block."""

    def write(code: Code, source: Long) -> list[Float]:
        memory, at = Memory("global.nc", source, source_alignment(format, run)), _first_value(code, run, stride)
        return [value for i in range(runs) for value in _decode(format, memory, at + i * stride, run)]

    return Routine(write, Long)


@functools.cache
def _vector_epilogue(dtype: str, stride: int) -> Routine:
    runs = _LANE_VALUES // vector_run(dtype)

    def write(code: Code, target: Long, *guards_and_values: Any) -> list[Any]:
        words = rounded_words(guards_and_values[runs:], dtype)
        _store_runs(target, stride * FLOAT_BYTES[dtype], guards_and_values[:runs], words)
        return []

    return Routine(write, Long, *[Predicate] * runs, *[Float] * _LANE_VALUES)


def _store_runs(target: Long, stride_bytes: int, in_row: Sequence[Predicate], words: list[Int]) -> None:
    for i, exists in enumerate(in_row):
        target.code.store("global", target + i * stride_bytes, words[4 * i : 4 * i + 4], VECTOR_BYTES, exists)


def _write_general_kernel(format: Format, divides: bool) -> str:
    """Reads byte by byte and stores value by value: any address, any row length, any output type."""
    code, run = Code(), general_run(format)
    source_row, column, *place = _general_prologue(run)(code)
    unit_values, unit_bytes = _unit(format, run)
    source = _row_address(code, source_row) + column // unit_values * unit_bytes
    at = Index(column.low() % unit_values, mask=unit_values - run) if unit_values > run else Index()
    values = _decode(format, Memory("global.nc", source, 1), at, run)
    _general_epilogue(run)(code, *place, *(_divide(values) if divides else values))
    return code.as_kernel(GENERAL_KERNEL, parameters(GENERAL_KERNEL, divides), _DIRECTIVES)


@functools.cache
def _general_prologue(run: int) -> Routine:
    def write(code: Code) -> list[Any]:
        first = code.special("tid.x") * run
        row, tile, left = _place_lane(code, LANES * run, first)
        rows_per_slice = code.parameter("rows_per_slice")
        out_slice = row // rows_per_slice
        source_slice, exists = _pick_slice(code, out_slice)
        source_row = exists.select(row + (source_slice - out_slice) * rows_per_slice, 0)
        column = tile.times(LANES * run) + first.widen()
        return [source_row, column, exists, _value_number(code, row, tile, LANES * run, first), left]

    return Routine(write)


@functools.cache
def _general_epilogue(run: int) -> Routine:
    def write(code: Code, exists: Predicate, number: Long, left: Int, *values: Float) -> list[Any]:
        results = [exists.select(value, QUIET_NAN) for value in values]
        for out_type, dtype in enumerate(FLOAT_NAMES):
            with code.when(code.parameter("out_type").equals(out_type)):
                for i, result in enumerate(results):
                    target = code.pointer("out") + number * FLOAT_BYTES[dtype] + i * FLOAT_BYTES[dtype]
                    code.store("global", target, rounded_words([result], dtype), FLOAT_BYTES[dtype], left >= i + 1)
        return []

    return Routine(write, Predicate, Long, Int, *[Float] * run)


def _place_lane(code: Code, tile_values: int, first: Int) -> tuple[Long, Int, Int]:
    """The row, the tile, and how many of the tile's values from `first` on are in the row. Idle lanes end here."""
    block_row = code.special("ctaid.z") * code.special("nctaid.y") + code.special("ctaid.y")  # y alone ends at 65,535
    row = block_row.times(code.special("ntid.z")) + code.special("tid.z").widen()
    tile = code.special("ctaid.x") * code.special("ntid.y") + code.special("tid.y")
    column, columns = tile.times(tile_values) + first.widen(), code.parameter("columns")
    code.exit((column >= columns) | (row >= code.parameter("rows")))
    return row, tile, (columns - column).min(tile_values).low()


def _value_number(code: Code, row: Long, tile: Int, tile_values: int, first: Int) -> Long:
    return row * code.parameter("columns") + (tile.times(tile_values) + first.widen())


def _row_address(code: Code, source_row: Long) -> Long:
    return code.pointer("source") + source_row * code.parameter("row_bytes")


def _pick_slice(code: Code, out_slice: Long) -> tuple[Long, Predicate]:
    """Which slice of the source to decode, by `indices` if there are any, and whether the source has it."""
    index_bytes, slices = code.number("index_bytes"), code.parameter("slices")
    picked = Variable(out_slice)
    with code.when(index_bytes >= 1):
        index = code.load_index(code.pointer("indices"), out_slice, index_bytes)
        picked.set(index.is_negative().select(index + slices, index))
    index = picked.get()
    return index, index < slices


def _decode(format: Format, memory: Memory, at: Index, run: int) -> list[Float]:
    if isinstance(format, PlainFormat):
        return [format.value(memory, at + i) for i in range(run)]
    assert isinstance(format, BlockFormat)
    book = code_book.in_global_memory(memory.code, format)
    return [value for i in range(0, run, QUAD) for value in exact_values(format.codes(memory, book, at + i))]


def _divide(values: list[Float]) -> list[Float]:
    """Divides the values by the power of two at `divisor`."""
    code = values[0].code
    (divisor,) = code.load("global.nc", code.pointer("divisor"), 0, 4)
    reciprocal = divisor.as_float().reciprocal_of_power_of_two()
    return [value * reciprocal for value in values]


def _write_module(format: Format, dtypes: tuple[str, ...], divides: bool) -> str:
    kernels = [
        *(_write_vector_kernel(format, dtype, divides) for dtype in dtypes),
        _write_general_kernel(format, divides),
    ]
    return module_text(
        f"qdequant: dequantize {format.name}", Target(PASCAL), [*code_book.declarations(format), *kernels]
    )


@functools.cache
def write_dividing_module(format: Format) -> str:
    """Kernels with one more parameter, for `linear` to bring weights into float16's range."""
    return _write_module(format, ("float16",), divides=True)


PTX: dict[str, str] = {format.name: _write_module(format, FLOAT_NAMES, divides=False) for format in FORMATS}
