"""The two ways in which a warp multiplies a tile's weights with its activations on tensor cores.

In an `mma`, four neighbouring lanes share two weight rows and hold different columns of them. Which columns is free,
as long as weights and activations agree, so each lane takes those that are cheapest to decode together.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Protocol

from qdequant.formats import QUAD, BlockFormat, Codes, Format, PlainFormat
from qdequant.formats.description import SCALE_GROUP
from qdequant.ops.floats import fast_values, rounded_words, to_tf32, unpack
from qdequant.ops.linear.tiling import LANES_PER_ROW
from qdequant.ptx import EXPONENT_BITS, EXPONENT_UNIT, LANES, Code, Float, Index, Int, Memory, Predicate, vector

_GROUP_QUADS = SCALE_GROUP // QUAD
_TF32_MMA = "m16n8k8.row.col.f32.tf32.tf32.f32"
_FLOAT16_MMA = "m16n8k16.row.col.f32.f16.f16.f32"
_TF32_CHAINS = 2
"""Independent chains of `mma`, so that one's latency hides behind the other."""
_SMALLEST_FLOAT16_PAIR = 0x00010001
_SUBNORMALS_IN_ONE = 2.0**24
_FLOAT16_TOP_EXPONENT = 14


class Product(Protocol):
    def __init__(self, format: Format, dtype: str, words: Sequence[Int]) -> None:
        """Prepares the lane's activations, as they were loaded, for a whole pass."""

    @staticmethod
    def holds_activations(code: Code) -> Predicate | None:
        """Lanes for which this is false must pass zeros."""

    def multiply(self, rows: Sequence[Memory], book: Memory, positions: list[Index]) -> list[Float]:
        """The warp's share of a step, of which each lane has a few numbers."""

    @staticmethod
    def conclude(partial: Float, lane: Int, number: Int) -> tuple[Float, Int, Int]:
        """From one such number: a result, its activation row, and 1 if it is of the lane's lower weight row."""


class EightRows:
    """Decodes each weight to a float32 and multiplies it as tf32, which has float16's precision and float32's range."""

    def __init__(self, format: Format, dtype: str, words: Sequence[Int]) -> None:
        self._format = format
        values = [value for word in words for value in unpack(word, dtype)]
        self._x = [to_tf32(value) for value in values] if dtype == "float32" else values

    @staticmethod
    def holds_activations(code: Code) -> None:
        return None

    def multiply(self, rows: Sequence[Memory], book: Memory, positions: list[Index]) -> list[Float]:
        x = iter(self._x)
        chains = [_zeros(book.code)] * _TF32_CHAINS
        for at in positions:
            upper, lower = (self._decode(row, book, at) for row in rows)
            for i in range(0, QUAD, 2):
                weights = upper[i], lower[i], upper[i + 1], lower[i + 1]
                chains = [*chains[1:], _mma(_TF32_MMA, weights, (next(x), next(x)), chains[0])]
        return [functools.reduce(Float.__add__, parts) for parts in zip(*chains, strict=True)]

    @staticmethod
    def conclude(partial: Float, lane: Int, number: Int) -> tuple[Float, Int, Int]:
        return partial, lane % LANES_PER_ROW * 2 + number % 2, number // 2

    def _decode(self, row: Memory, book: Memory, at: Index) -> list[Float]:
        format = self._format
        if isinstance(format, BlockFormat):
            return fast_values(format.codes(row, book, at))
        assert isinstance(format, PlainFormat)
        values = [format.value(row, at + i) for i in range(QUAD)]
        return values if format.block_bytes <= 2 else [to_tf32(value) for value in values]


class OneRow:
    """Multiplies the bare codes, and scales only their sums: half the instructions of `EightRows`.

    A code with a zero byte above it is already a float16, a subnormal one. Lanes have different scales, so their sums
    must stay apart: lane t's activations go to column 2t of the `mma`'s second operand, whose rest is zero. That
    returns each lane's own sums to that lane.
    """

    def __init__(self, format: Format, dtype: str, words: Sequence[Int]) -> None:
        assert isinstance(format, BlockFormat)
        self._format, self._code = format, words[0].code
        self._divisor: Float | None = None
        if dtype != "float16":
            words = self._fit_float16([value for word in words for value in unpack(word, dtype)])
        self._x = [words[i : i + 2] for i in range(0, len(words), 2)]
        # For formats with an offset; ptxas drops these sums from the others.
        ones = [[self._code.value(Int, hex(_SMALLEST_FLOAT16_PAIR))] * 4] * _GROUP_QUADS
        self._x_sums = [_dot(ones, self._x[i : i + _GROUP_QUADS])[0] for i in range(0, len(self._x), _GROUP_QUADS)]

    @staticmethod
    def holds_activations(code: Code) -> Predicate:
        return (code.special("tid.x") % LANES).equals(_holder(code))

    def _fit_float16(self, values: list[Float]) -> list[Int]:
        """Divides by a power of two of the lane's own."""
        code = self._code
        largest = functools.reduce(lambda a, b: code.compute(Float, "max.f32", f"{a}, {b}"), map(abs, values))
        smallest_allowed = (_FLOAT16_TOP_EXPONENT + 1) * EXPONENT_UNIT
        divisor = (largest.as_int() & EXPONENT_BITS).max(smallest_allowed) - _FLOAT16_TOP_EXPONENT * EXPONENT_UNIT
        self._divisor = _shuffle("idx", divisor.as_float(), _holder(code))
        reciprocal = divisor.as_float().reciprocal_of_power_of_two()
        return rounded_words([value * reciprocal for value in values], "float16")

    def multiply(self, rows: Sequence[Memory], book: Memory, positions: list[Index]) -> list[Float]:
        totals = _zeros(self._code)[:2]
        for start, stop in self._runs_of_one_scale(positions):
            pairs = [[self._format.codes(row, book, at) for row in rows] for at in positions[start:stop]]
            halves = [[_as_float16(codes)[i] for i in range(2) for codes in pair] for pair in pairs]
            dots = _dot(halves, self._x[start:stop])[::2]
            for i, codes in enumerate(pairs[0]):
                totals[i] = dots[i].fma(codes.scale, totals[i])
                if codes.offset is not None:
                    x_sums = self._x_sums[start // _GROUP_QUADS : stop // _GROUP_QUADS]
                    totals[i] = functools.reduce(Float.__add__, x_sums).fma(codes.offset, totals[i])
        totals = [total * _SUBNORMALS_IN_ONE for total in totals]
        return totals if self._divisor is None else [total * self._divisor for total in totals]

    @staticmethod
    def conclude(partial: Float, lane: Int, number: Int) -> tuple[Float, Int, Int]:
        # A row's four lanes have two numbers each. All get its total, and all but the first a row that does not exist.
        for distance in 2, 4:
            partial += _shuffle("bfly", partial, distance)
        return partial, lane % LANES_PER_ROW, number

    def _runs_of_one_scale(self, positions: list[Index]) -> Iterator[tuple[int, int]]:
        """Decodes on the side: where neighbours share a scale, the builder gives them the same register."""
        code = Code()
        memory = Memory("shared", code.register(Int), 1)
        first = Index(code.register(Int), positions[0].mask)
        scales = [self._format.codes(memory, memory, first + at.constant).scale.name for at in positions]
        start = 0
        for _, run in itertools.groupby(scales):
            stop = start + len(list(run))
            yield start, stop
            start = stop


def _as_float16(codes: Codes) -> Sequence[Int]:
    """Two pairs of `code - zero`. Taking the zero from the sums instead would cancel beside a large activation."""
    if codes.signs is not None:  # the byte above a code is then its sign
        return [codes.word.permute(codes.signs & 0x80808080, pick) for pick in (0x5140, 0x7362)]
    code, pairs = codes.word.code, codes.word.byte_pairs()
    if not codes.zero:
        return pairs
    zeros = code.value(Int, hex(codes.zero * _SMALLEST_FLOAT16_PAIR))
    return [code.compute(Int, "sub.rn.f16x2", f"{pair}, {zeros}") for pair in pairs]


def _holder(code: Code) -> Int:
    """The lane that holds column 2t of the second operand, for lane t of any four."""
    return code.special("tid.x") % LANES_PER_ROW * (2 * LANES_PER_ROW + 1)


def _zeros(code: Code) -> list[Float]:
    return [code.value(Float, 0)] * 4


def _dot(weights: Sequence[Sequence[Int]], x: Sequence[Sequence[Int]]) -> list[Float]:
    sums = _zeros(x[0][0].code)
    for a, b in zip(weights, x, strict=True):
        sums = _mma(_FLOAT16_MMA, a, b, sums)
    return sums


def _mma(kind: str, a: Sequence[Float | Int], b: Sequence[Float | Int], addend: list[Float]) -> list[Float]:
    code = addend[0].code
    result = [code.register(Float) for _ in addend]
    code.emit(f"mma.sync.aligned.{kind} {', '.join(map(vector, (result, a, b, addend)))}")
    return result


def _shuffle(mode: str, value: Float, lane: Int | int) -> Float:
    return value.code.compute(Float, f"shfl.sync.{mode}.b32", f"{value}, {lane}, {LANES - 1}, 0xffffffff")
