"""The skeleton that turns any format into a product with a few rows, which never writes the weights out.

Weights are decoded to float32 and multiplied as tf32, which has float16's precision and float32's range. In an `mma`,
the four lanes of a quad share two weight rows and one activation row. Which columns each of them takes is free, as
long as weights and activations agree, so each takes the 64 that are cheapest to decode together.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qdequant.dtypes import FLOAT_BYTES
from qdequant.formats import QUAD, BlockFormat, PlainFormat
from qdequant.ops import code_book
from qdequant.ops.floats import QUIET_NAN, fast_values, rounded_words, to_tf32, unpack_to_tf32
from qdequant.ops.linear.staging import Stager, next_stage
from qdequant.ops.linear.tiling import (
    GROUP_ROWS,
    LANES,
    LANES_PER_ROW,
    TILE_ROWS,
    TILE_SUM_BYTES,
    VECTOR_BYTES,
    Tiling,
)
from qdequant.ptx import (
    Code,
    Float,
    Index,
    Int,
    Long,
    Memory,
    Predicate,
    UnalignedSharedMemory,
    Variable,
    module_text,
)
from qdequant.ptx.builder import vector

KERNEL = "linear"
MIN_COMPUTE_CAPABILITY = 80

_PARAMETERS = ("weights", "x", "out", "n", "k", "row_bytes", "rows", "groups", "tiles_per_block")
_EXPERT_PARAMETERS = ("ids", "id_bytes", "experts", "x_repeat", "x_count", "id_repeat", "id_count")
_SHARED = "shared"
_ACCUMULATORS = 2
"""Independent chains of `mma`, so that one's latency hides behind the other."""
_QUARTERINGS = ((64, 128), (16, 128))
"""Pairs of position bits that cut 256 values in four: into ranges, or so that a quarter has all planes of its bytes."""
ACROSS = None


class _Group(NamedTuple):
    """The activation rows that a block serves, and their weights."""

    weights: Long
    first_x_row: Int
    first_out_row: Int
    rows: Int
    exists: Predicate | None = None


@functools.cache
def write_module(tiling: Tiling, dtype: str, with_experts: bool) -> str:
    code = Code()
    _write_kernel(code, tiling, dtype, with_experts)
    parameters = _PARAMETERS + _EXPERT_PARAMETERS if with_experts else _PARAMETERS
    directives = f".maxntid {tiling.warps * LANES}", f".minnctapersm {tiling.blocks_by_registers}"
    shared = f".extern .shared .align {VECTOR_BYTES} .b8 {_SHARED}[];"
    parts = [*code_book.declarations(tiling.format), shared, code.as_kernel(KERNEL, parameters, directives)]
    return module_text(f"qdequant: {dtype} times {tiling.format.name}", f"sm_{MIN_COMPUTE_CAPABILITY}", parts)


def _write_kernel(code: Code, tiling: Tiling, dtype: str, with_experts: bool) -> None:
    block, groups = code.special("ctaid.x"), _number(code, "groups")
    # Neighbouring blocks are the groups of the same tiles, which then share their way through the L2.
    group = (_expert_group if with_experts else _dense_group)(code, block % groups)
    first_row = block // groups * _number(code, "tiles_per_block") * TILE_ROWS
    tiles = ((_number(code, "n") - first_row + (TILE_ROWS - 1)) // TILE_ROWS).min(_number(code, "tiles_per_block"))
    passes = (_number(code, "k") + (tiling.pass_values - 1)) // tiling.pass_values

    shared = code.value(Int, _SHARED)
    stager = Stager(tiling, shared, group.weights, first_row, tiles)
    if tiling.code_book_bytes:
        stager.copy_table(code_book.address(code), shared + tiling.code_book_offset, tiling.code_book_bytes)
    for _ in range(tiling.stages - 1):
        stager.start_next_step()

    positions = _lane_positions(code, tiling, _cheapest_quartering(tiling))
    sums = _Sums(tiling, dtype, shared, group, first_row, passes)
    stage = Variable(code.value(Int, 0))
    with code.repeat(passes) as pass_number:
        x = _load_activations(group, dtype, pass_number * tiling.pass_values, positions)
        rows = _staged_rows(tiling, shared, group.weights, first_row, pass_number)
        with code.repeat(tiles) as tile:
            stager.wait_for_step()
            stager.start_next_step()
            sums.add_up_last_step()
            offset = stage.get()
            weights = [_decode(tiling, shared, row + offset, positions) for row in rows]
            sums.hand_in(_multiply(weights, x), tile, pass_number)
            stage.set(next_stage(tiling, offset))
    code.barrier()
    sums.add_up_last_step()


def _number(code: Code, name: str) -> Int:
    return code.parameter(name).low()


def _quad(code: Code) -> Int:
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


def _lane_positions(code: Code, tiling: Tiling, quartering: tuple[int, int]) -> list[Index]:
    """The first column, within a pass, of each run of four that this lane decodes."""
    thread = code.special("tid.x")
    lane, warp = Index(thread % LANES_PER_ROW, LANES_PER_ROW - 1), Index(thread // LANES, tiling.warps - 1)
    warp_values = tiling.lane_values * LANES_PER_ROW
    quarter, span = lane, warp
    across = ACROSS if ACROSS is not None else tiling.format.block_values == 256 and tiling.format.block_bytes % 16
    if across:
        quarter, span = warp % 4, warp // 4 * 4 + lane
    low, high = quartering
    first = quarter % 2 * low + quarter // 2 * high + span * warp_values
    return [first + at for at in range(0, warp_values, QUAD) if not at & (low | high)]


@functools.cache
def _cheapest_quartering(tiling: Tiling) -> tuple[int, int]:
    if isinstance(tiling.format, PlainFormat):
        run = max(VECTOR_BYTES // tiling.format.block_bytes, 8)
        return run, 2 * run

    def instructions(quartering: tuple[int, int]) -> int:
        code = Code()
        row = code.register(Int)
        list(_decode(tiling, row, row, _lane_positions(code, tiling, quartering)))
        return len(code)

    return min(_QUARTERINGS, key=instructions)


def _load_activations(group: _Group, dtype: str, first_column: Int, positions: list[Index]) -> list[Float]:
    """Zeros past the last column. A quad without a row of its own repeats the last one."""
    code, size = first_column.code, FLOAT_BYTES[dtype]
    k = _number(code, "k")
    row = group.first_x_row + _quad(code).min(group.rows - 1)
    lane_column = first_column + positions[0].value
    address = code.pointer("x") + (row.times(k) + lane_column.widen()) * size
    values = []
    for at in positions[:: VECTOR_BYTES // size // QUAD]:
        exists = lane_column + at.constant < k
        for word in code.load("global.nc", address, at.constant * size, VECTOR_BYTES, exists):
            values += unpack_to_tf32(exists.select(word, 0), dtype)
    return values


def _staged_rows(tiling: Tiling, shared: Int, weights: Long, first_row: Int, pass_number: Int) -> list[Int]:
    """Where this lane's two rows begin in the first stage. Tiles are whole vectors apart, so all have one skew."""
    code, starts = shared.code, []
    for row in _quad(code), _quad(code) + TILE_ROWS // 2:
        start = shared + row * tiling.row_pitch
        if tiling.alignment < VECTOR_BYTES:
            source = weights.low() + (first_row + row) * _number(code, "row_bytes") + pass_number * tiling.pass_bytes
            start += source % VECTOR_BYTES
        starts.append(start)
    return starts


def _decode(tiling: Tiling, shared: Int, row: Int, positions: list[Index]) -> Iterator[list[Float]]:
    """Lazily, so that each run is decoded just before it is multiplied."""
    format, memory = tiling.format, UnalignedSharedMemory(row, tiling.alignment)
    for at in positions:
        if isinstance(format, PlainFormat):
            values = [format.value(memory, at + i) for i in range(QUAD)]
            yield values if format.block_bytes <= 2 else [to_tf32(value) for value in values]
        else:
            assert isinstance(format, BlockFormat)
            book = Memory("shared", shared + tiling.code_book_offset, VECTOR_BYTES)
            yield fast_values(format.codes(memory, book, at))


def _multiply(weights: Sequence[Iterator[list[Float]]], x: list[Float]) -> list[Float]:
    """The warp's share of a step, as an `mma` result."""
    code, activations = x[0].code, iter(x)
    chains = [[code.value(Float, 0)] * 4] * _ACCUMULATORS
    for upper, lower in zip(*weights, strict=True):
        for i in range(0, QUAD, 2):
            a, b = (upper[i], lower[i], upper[i + 1], lower[i + 1]), (next(activations), next(activations))
            result = [code.register(Float) for _ in range(4)]
            operands = ", ".join(map(vector, (result, a, b, chains[0])))
            code.emit(f"mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {operands}")
            chains = [*chains[1:], result]
    return [functools.reduce(Float.__add__, parts) for parts in zip(*chains, strict=True)]


class _Sums:
    """Adds the warps' shares in a fixed order. That happens a step late, so that it needs no barrier of its own."""

    _NO_STEP = 0xFFFFFFFF

    def __init__(self, tiling: Tiling, dtype: str, shared: Int, group: _Group, first_row: Int, passes: Int) -> None:
        self._tiling, self._dtype, self._shared, self._code = tiling, dtype, shared, shared.code
        self._group, self._first_row, self._passes = group, first_row, passes
        self._thread = self._code.special("tid.x")
        self._tile, self._buffer = (Variable(self._code.value(Int, 0)) for _ in range(2))
        self._pass = Variable(self._code.value(Int, self._NO_STEP))

    def hand_in(self, share: list[Float], tile: Int, pass_number: Int) -> None:
        buffer = self._buffer.get() ^ self._tiling.warps * TILE_SUM_BYTES
        address = buffer + (self._shared + self._thread * VECTOR_BYTES + self._tiling.warp_sums_offset)
        self._code.store("shared", address, share, VECTOR_BYTES)
        self._buffer.set(buffer)
        self._tile.set(tile)
        self._pass.set(pass_number)

    def add_up_last_step(self) -> None:
        """Each of the first threads owns one number of the `mma` result."""
        code, tiling = self._code, self._tiling
        tile, pass_number, own = self._tile.get(), self._pass.get(), self._shared + self._thread * 4
        with code.when((self._thread < TILE_SUM_BYTES // 4) & ~pass_number.equals(self._NO_STEP)):
            shares = own + self._buffer.get()
            offsets = (tiling.warp_sums_offset + warp * TILE_SUM_BYTES for warp in range(tiling.warps))
            parts = [code.load("shared", shares, offset, 4)[0].as_float() for offset in offsets]
            running = own + tile * TILE_SUM_BYTES + tiling.tile_sums_offset
            (earlier,) = code.load("shared", running, 0, 4, pass_number >= 1)
            total = functools.reduce(Float.__add__, parts, (pass_number >= 1).select(earlier, 0).as_float())
            code.store("shared", running, [total], 4)
            with code.when(pass_number + 1 >= self._passes):
                self._write(total, tile)

    def _write(self, total: Float, tile: Int) -> None:
        code, group, size = self._code, self._group, FLOAT_BYTES[self._dtype]
        lane, number = self._thread // 4, self._thread % 4
        column = self._first_row + tile * TILE_ROWS + lane // LANES_PER_ROW + number // 2 * (TILE_ROWS // 2)
        row, n = lane % LANES_PER_ROW * 2 + number % 2, _number(code, "n")
        if group.exists is not None:
            total = group.exists.select(total, QUIET_NAN)
        address = code.pointer("out") + ((group.first_out_row + row).times(n) + column.widen()) * size
        code.store("global", address, rounded_words([total], self._dtype), size, (column < n) & (row < group.rows))
