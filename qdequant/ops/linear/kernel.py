"""The skeleton that turns any format into a product with a few rows, which never writes the weights out."""

import functools
from typing import NamedTuple

from qdequant.device import AMPERE
from qdequant.dtypes import FLOAT_BYTES
from qdequant.formats import QUAD
from qdequant.ops import code_book
from qdequant.ops.floats import QUIET_NAN, rounded_words
from qdequant.ops.linear.lanes import lane_positions
from qdequant.ops.linear.prefetch import Prefetcher
from qdequant.ops.linear.products import EightRows, OneRow, Product
from qdequant.ops.linear.sums import Sums
from qdequant.ops.linear.tiling import GROUP_ROWS, LANES_PER_ROW, TILE_ROWS, Tiling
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
    Target,
    UnalignedSharedMemory,
    Variable,
    module_text,
    wide_parameters,
)
from qdequant.structs import Struct

KERNEL = "linear"

_NUMBERS = ("n", "k", "row_bytes", "rows", "groups", "fewest_tiles", "blocks_with_one_more")
_EXPERT_NUMBERS = ("id_bytes", "experts", "x_repeat", "x_count", "id_repeat", "id_count")
_SHARED = "shared"


class _Group(NamedTuple):
    """The activation rows that a block serves, and their weights."""

    weights: Long
    first_x_row: Int
    first_out_row: Int
    rows: Int
    exists: Predicate | None = None


@functools.cache
def parameters(with_experts: bool) -> Struct:
    if with_experts:
        return wide_parameters(("weights", "x", "out", "ids"), _NUMBERS + _EXPERT_NUMBERS)
    return wide_parameters(("weights", "x", "out"), _NUMBERS)


@functools.cache
def write_module(tiling: Tiling, dtype: str, with_experts: bool) -> str:
    code = Code()
    _write_kernel(code, tiling, dtype, with_experts)
    directives = f".maxntid {tiling.threads}", f".minnctapersm {tiling.blocks_by_registers}"
    shared = f".extern .shared .align {VECTOR_BYTES} .b8 {_SHARED}[];"
    parts = [
        *code_book.declarations(tiling.format),
        shared,
        code.as_kernel(KERNEL, parameters(with_experts), directives),
    ]
    return module_text(f"qdequant: {dtype} times {tiling.format.name}", Target(AMPERE), parts)


def _write_kernel(code: Code, tiling: Tiling, dtype: str, with_experts: bool) -> None:
    block, groups = code.special("ctaid.x"), _number(code, "groups")
    # Neighbouring blocks are the groups of the same tiles, which then share their way through the L2.
    group = (_expert_group if with_experts else _dense_group)(code, block % groups)
    number, fewest, longer = block // groups, _number(code, "fewest_tiles"), _number(code, "blocks_with_one_more")
    first_row = (number * fewest + number.min(longer)) * TILE_ROWS
    tiles = (number < longer).select(fewest + 1, fewest)
    passes = (_number(code, "k") + (tiling.pass_values - 1)) // tiling.pass_values

    product_type: type[Product] = OneRow if tiling.one_row else EightRows
    positions = lane_positions(code, tiling)

    def load_activations(pass_number: Int) -> list[Int]:
        first_column = pass_number * tiling.pass_values
        return _load_activations(group, dtype, first_column, positions, product_type.holds_activations(code))

    # Loads return in order, so the first activations go ahead of the weights.
    x = [Variable(word) for word in load_activations(code.value(Int, 0))]
    shared = code.value(Int, _SHARED)
    prefetcher = Prefetcher(tiling, shared, group.weights, first_row, tiles)
    if tiling.code_book_bytes:
        prefetcher.copy_table(code_book.address(code), shared + tiling.code_book_offset, tiling.code_book_bytes)

    book = Memory("shared", shared + tiling.code_book_offset, VECTOR_BYTES)
    sums = Sums(tiling, shared)
    with code.repeat(passes) as pass_number:
        product = product_type(tiling.format, dtype, [word.get() for word in x])
        starts = _staged_rows(tiling, shared, group.weights, first_row, pass_number)
        with code.repeat(tiles) as tile:
            stage = prefetcher.next_step()
            rows = [UnalignedSharedMemory(start + stage, tiling.alignment) for start in starts]
            sums.add(product.multiply(rows, book, positions), tile, pass_number)
        for variable, word in zip(x, load_activations(pass_number + 1), strict=True):
            variable.set(word)

    def write(partial: Float, tile: Int, lane: Int, number: Int) -> None:
        total, x_row, is_lower = product_type.conclude(partial, lane, number)
        column = first_row + tile * TILE_ROWS + lane // LANES_PER_ROW + is_lower * (TILE_ROWS // 2)
        _write_result(group, dtype, total, x_row, column)

    sums.finish(tiles, write)


def _number(code: Code, name: str) -> Int:
    return code.parameter(name).low()


def _lane_row(code: Code) -> Int:
    """Which of an `mma` operand's eight rows this lane has a share in."""
    return code.special("tid.x") % LANES // LANES_PER_ROW


def _dense_group(code: Code, number: Int) -> _Group:
    first = number * GROUP_ROWS
    return _Group(code.pointer("weights"), first, first, (_number(code, "rows") - first).min(GROUP_ROWS))


def _expert_group(code: Code, number: Int) -> _Group:
    """One row of the result. Broadcasting repeats each row of `x` and each id, and then starts over."""
    x_row, id_number = (number // _number(code, f"{a}_repeat") % _number(code, f"{a}_count") for a in ("x", "id"))
    expert = code.load_index(code.pointer("ids"), id_number.widen(), _number(code, "id_bytes"))
    exists = expert < code.parameter("experts")
    weights = code.pointer("weights") + exists.select(expert, 0) * code.parameter("n") * code.parameter("row_bytes")
    return _Group(weights, x_row, number, code.value(Int, 1), exists)


def _load_activations(
    group: _Group, dtype: str, first_column: Int, positions: list[Index], is_holder: Predicate | None
) -> list[Int]:
    """Zeros past the last column. Lanes without a row of their own repeat the last one."""
    code, size = first_column.code, FLOAT_BYTES[dtype]
    k = _number(code, "k")
    row = group.first_x_row + _lane_row(code).min(group.rows - 1)
    lane_column = first_column + positions[0].value
    address = code.pointer("x") + (row.times(k) + lane_column.widen()) * size
    end = k if is_holder is None else is_holder.select(k, 0)
    left = end.max(lane_column) - lane_column
    return [
        word
        for at in positions[:: VECTOR_BYTES // size // QUAD]
        for word in code.load_or_zero("global.nc", address, at.constant * size, VECTOR_BYTES, left >= at.constant + 1)
    ]


def _staged_rows(tiling: Tiling, shared: Int, weights: Long, first_row: Int, pass_number: Int) -> list[Int]:
    """Where this lane's two rows begin in the first stage. Tiles are whole vectors apart, so all have one skew."""
    code, starts = shared.code, []
    for row in _lane_row(code), _lane_row(code) + TILE_ROWS // 2:
        start = shared + row * tiling.row_pitch
        if tiling.alignment < VECTOR_BYTES:
            source = weights.low() + (first_row + row) * _number(code, "row_bytes") + pass_number * tiling.pass_bytes
            start += source % VECTOR_BYTES
        starts.append(start)
    return starts


def _write_result(group: _Group, dtype: str, total: Float, row: Int, column: Int) -> None:
    code, size = total.code, FLOAT_BYTES[dtype]
    n = _number(code, "n")
    if group.exists is not None:
        total = group.exists.select(total, QUIET_NAN)
    address = code.pointer("out") + ((group.first_out_row + row).times(n) + column.widen()) * size
    code.store("global", address, rounded_words([total], dtype), size, (column < n) & (row < group.rows))
