"""The second half of a LoRA, `B @ shrunk`, which a product adds to its sums. `shrunk` is `A @ x`, in float32.

A row of `shrunk` has `Finish.rank` values for the weight, and as many more for a gate. B is float16, and lies by quads
of ranks, so that lanes with neighbouring columns read neighbouring bytes:

    quad 0 | column 0: ranks 0 to 3 | column 1: ranks 0 to 3 | ...
    quad 1 | column 0: ranks 4 to 7 | column 1: ranks 4 to 7 | ...
"""

import contextlib
import enum
import functools
import itertools
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from qdequant.formats import QUAD
from qdequant.ops.floats import unpack
from qdequant.ops.linear.problem import Finish
from qdequant.ops.linear.strip import LANES_PER_ROW, lane_quarter, lane_row
from qdequant.ptx import VECTOR_BYTES, Float, Int, Variable, vector
from qdequant.sizes import round_up

_WARP_RANKS = QUAD * LANES_PER_ROW
_RANKS_AT_ONCE = 48
"""With a gate's. So many need no loop, and their loads overlap with the epilogue's others. More would spill."""
_HALF_QUAD_BYTES = 8

Quad = Sequence[Float]
Grid = list[list[Float]]


class Sharing(enum.Enum):
    """What the four lanes 4g to 4g + 3 have in common. The other side is then the same for every g, as in an `mma`."""

    NOTHING = enum.auto()
    ROWS = enum.auto()
    COLUMNS = enum.auto()


def padded_rank(rank: int) -> int:
    return round_up(rank, _WARP_RANKS if rank <= _RANKS_AT_ONCE else 2 * _WARP_RANKS)


def by_quads(b: npt.NDArray[np.float16]) -> npt.NDArray[np.float16]:
    """B as the kernels read it, from (experts, columns, ranks). A gate's ranks follow the weight's."""
    experts, columns, _ = b.shape
    quads = b.reshape(experts, columns, -1, QUAD).swapaxes(1, 2)
    return np.ascontiguousarray(np.pad(quads, [(0, 0), (0, 0), (0, columns % 2), (0, 0)]))


class Expansion:
    """For a lane's `columns` from `column` on. That is even, unless it is alone."""

    def __init__(self, finish: Finish, expert: Int, column: Int, columns: int, sharing: Sharing) -> None:
        self._code, self._column, self._columns, self._sharing = column.code, column, columns, sharing
        self._quads, self._matrices = finish.rank // QUAD, 2 if finish.activation else 1
        self._first_quad = expert * (self._matrices * self._quads)

    def terms(self, rows: Sequence[Int]) -> list[Grid]:
        """For each row, the weight's terms by column, and then the gate's. With `Sharing`, whole warps must call it."""
        code, at_once = self._code, self._quads_at_once()
        zero, columns, matrices = code.value(Float, 0), range(self._columns), range(self._matrices)
        totals = [[[Variable(zero) for _ in columns] for _ in rows] for _ in matrices]
        has_loop = at_once < self._quads
        with code.repeat(self._quads, 0, at_once) if has_loop else contextlib.nullcontext(code.value(Int, 0)) as first:
            for matrix, own in enumerate(totals):
                grid = [[total.get() for total in row] for row in own]
                for quad in range(0, at_once, 1 if self._sharing is Sharing.NOTHING else LANES_PER_ROW):
                    grid = self._add(grid, rows, first, matrix * self._quads + quad)
                for total, value in zip(itertools.chain(*own), itertools.chain(*grid), strict=True):
                    total.set(value)
        return [[[total.get() for total in row] for row in own] for own in zip(*totals, strict=True)]

    def _quads_at_once(self) -> int:
        counts = range(LANES_PER_ROW, _RANKS_AT_ONCE // self._matrices // QUAD + 1, LANES_PER_ROW)
        return max(count for count in counts if self._quads % count == 0)

    def _add(self, grid: Grid, rows: Sequence[Int], first: Int, quad: int) -> Grid:
        """Adds a quad of ranks to the sums by row and column. On the tensor cores, each of four lanes brings one."""
        if self._sharing is Sharing.NOTHING:
            b = self._load_b(self._column, self._columns, first, quad)
            return _add_in_lane(grid, [self._load_shrunk(row, first, quad) for row in rows], b)
        first += lane_quarter(self._code)
        if self._sharing is Sharing.ROWS:
            columns = _dealt([self._column + i for i in range(self._columns)])
            b = [own for column in columns for own in self._load_b(column, 1, first, quad)]
            return _add_in_warp(grid, [_as_tf32(self._load_shrunk(row, first, quad)) for row in rows], b)
        b = self._load_b(self._column, self._columns, first, quad)
        shrunk = [_as_tf32(self._load_shrunk(row, first, quad)) for row in _dealt(rows)]
        return _transposed(_add_in_warp(_transposed(grid), b, shrunk))

    def _load_shrunk(self, row: Int, first: Int, quad: int) -> Quad:
        code, row_bytes = self._code, self._matrices * self._quads * VECTOR_BYTES
        address = code.pointer("shrunk") + (row + code.number("first_row")).times(row_bytes) + first.times(VECTOR_BYTES)
        return unpack(code.load("global", address, quad * VECTOR_BYTES, VECTOR_BYTES), "float32")

    def _load_b(self, column: Int, count: int, first: Int, quad: int) -> list[Quad]:
        """One column's quad or two's. Columns past the end, which nobody stores, take the last one's."""
        code, width = self._code, (self._code.number("n") + 1) // 2 * 2
        quad_bytes, own = width * _HALF_QUAD_BYTES, column.min(width - count).times(_HALF_QUAD_BYTES)
        address = code.pointer("lora_b") + (self._first_quad + first).times(quad_bytes) + own + quad_bytes.times(quad)
        words = code.load("global", address, 0, count * _HALF_QUAD_BYTES)
        return [unpack(words[2 * i : 2 * i + 2], "float16") for i in range(count)]


def _add_in_lane(grid: Grid, rows: Sequence[Quad], columns: Sequence[Quad]) -> Grid:
    def add(total: Float, row: Quad, column: Quad) -> Float:
        return functools.reduce(lambda total, i: row[i].fma(column[i], total), range(QUAD), total)

    return [
        [add(total, row, column) for total, column in zip(totals, columns, strict=True)]
        for totals, row in zip(grid, rows, strict=True)
    ]


def _add_in_warp(grid: Grid, shared: Sequence[Quad], dealt: Sequence[Quad]) -> Grid:
    """`grid` has a row for each of `shared`, and two columns for each of `dealt`. TF32 has the range of float32."""
    code, result = grid[0][0].code, [list(row) for row in grid]
    for upper, (pair, right) in itertools.product(range(0, len(shared), 2), enumerate(dealt)):
        lower, own = min(upper + 1, len(shared) - 1), slice(2 * pair, 2 * pair + 2)
        sums = [*grid[upper][own], *grid[lower][own]]
        for at in 0, 2:
            left = [shared[row][at + i] for i in range(2) for row in (upper, lower)]
            addend, sums = sums, [code.register(Float) for _ in sums]
            operands = ", ".join(map(vector, (sums, left, right[at : at + 2], addend)))
            code.emit(f"mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {operands}")
        result[upper][own], result[lower][own] = sums[:2], sums[2:]
    return result


def _dealt(items: Sequence[Int]) -> list[Int]:
    """An `mma` gives lane t its columns 2t and 2t + 1, and reads column g from lanes 4g to 4g + 3.

    So of each pair of items, those lanes need number g % 2 of lane g // 2.
    """
    g = lane_row(items[0].code)
    is_first, source = (g % 2).equals(0), g * LANES_PER_ROW + g // 2
    return [is_first.select(*pair).shuffle("idx", source) for pair in zip(items[::2], items[1::2], strict=True)]


def _as_tf32(values: Quad) -> Quad:
    return [value.code.compute(Float, "cvt.rna.tf32.f32", value.name) for value in values]


def _transposed(grid: Grid) -> Grid:
    return [list(column) for column in zip(*grid, strict=True)]
