"""How a warp multiplies a step of a strip with 4, 8 or 16 rows of `x`: it makes float16 of the weights.

Up to eight rows at a time pass through shared memory. There each has the quarters of its four lanes, and the gaps put
the lanes that read together in different banks:

    row g    | 8 vectors for lane 4g | gap | 8 vectors for lane 4g + 1 | gap | ... lane 4g + 3 | gap |

Four rows fill an `mma` twice, and the repeated sums are dropped. They need less shared memory and fewer registers.
"""

import collections
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from qdequant.formats import CodeBook
from qdequant.ops.linear import halves
from qdequant.ops.linear.decode import RowDecoder
from qdequant.ops.linear.epilogue import PAIR_BYTES
from qdequant.ops.linear.few_rows.step import LANE_VALUES, LookAhead, Rows, as_float16, is_in_row
from qdequant.ops.linear.halves import MMA_ROWS
from qdequant.ops.linear.strip import LANES_PER_ROW, Strip, lane, lane_quarter, lane_row
from qdequant.ptx import VECTOR_BYTES, Float, Int, Memory, Predicate

_LANE_VECTORS = 8
_QUARTER_BYTES = (_LANE_VECTORS + 1) * VECTOR_BYTES
STAGED_ROW_BYTES = LANES_PER_ROW * _QUARTER_BYTES
_ROWS_IN_FLIGHT = {"float16": 16, "bfloat16": 12, "float32": 8}
"""The rows of `x` that are loaded at once: as many as there are registers for."""
_CHAINS = 2
"""Independent chains of `mma`, so that one's latency hides behind the other."""


class Group(NamedTuple):
    """A lane's share of a step of up to eight rows."""

    words: list[Int]
    """Two for each `mma`, as its second operand."""
    divisors: list[Float]
    """What rows 2t and 2t + 1 were divided by, unless `x` is float16."""


class Staging(NamedTuple):
    """A warp's shared memory for `x`, which has room for so many rows."""

    address: Int
    rows: int


class SeveralRows(ABC):
    def __init__(
        self, strip: Strip, height: int, x: Rows, ahead: Sequence[LookAhead], staging: Staging, book: CodeBook
    ) -> None:
        """`ahead` is for every row or none. Without it, a short ring can run full while a warp waits for `x`."""
        self._code, self._strip, self._height, self._rows, self._book = book.code, strip, height, x, book
        own_row = staging.address + lane_row(self._code) % staging.rows * STAGED_ROW_BYTES
        self._own_source = own_row + lane_quarter(self._code) * _QUARTER_BYTES
        self._own_target = staging.address + _staged_offset(lane(self._code) * LANE_VALUES, strip.quartering)
        self._ahead, self._staged_rows = ahead, staging.rows

    def take_up(self, step: Int) -> None:
        loaded = (row.words() for row in self._ahead) if self._ahead else self._load_rows(step)
        self._groups = [self._group(loaded) for _ in range(0, self._height, MMA_ROWS)]
        self._step = step
        for row in self._ahead:
            row.load_after(step)

    @abstractmethod
    def multiply(self, rows: Sequence[Memory]) -> list[Float]:
        """For each group, the sums of the upper and the lower row with row 2t of `x`, and then with row 2t + 1."""

    def _load_rows(self, step: Int) -> Iterator[list[Int]]:
        loads = (self._rows.load(self._strip, step, row) for row in range(self._height))
        pending = collections.deque(itertools.islice(loads, _ROWS_IN_FLIGHT[self._rows.dtype]))
        while pending:
            yield pending.popleft()
            pending.extend(itertools.islice(loads, 1))

    def _group(self, loaded: Iterator[Sequence[Int]]) -> Group:
        """Takes its rows from `loaded`, in as many rounds as the staging needs."""
        x, divisors = self._deal_out(loaded)
        for first in range(self._staged_rows, min(self._height, MMA_ROWS), self._staged_rows):
            (later, more), was_dealt = self._deal_out(loaded), lane_row(self._code) < first
            x, divisors = [was_dealt.select(*both) for both in zip(x, later, strict=True)], divisors + more
        return Group(x, [_of_own_quarter(divisors[i::2]) for i in range(2) if divisors])

    def _deal_out(self, loaded: Iterator[Sequence[Int]]) -> tuple[list[Int], list[Float]]:
        """One round. It gives this lane's words, and each row's divisor."""
        code, divisors = self._code, []
        code.warp_barrier()
        for row, raw in enumerate(itertools.islice(loaded, self._staged_rows)):
            words, divisor = as_float16(self._strip, self._rows.dtype, raw)
            code.store("shared", self._own_target + row * STAGED_ROW_BYTES, words, VECTOR_BYTES)
            divisors += [] if divisor is None else [divisor]
        code.warp_barrier()
        offsets = range(0, _LANE_VECTORS * VECTOR_BYTES, VECTOR_BYTES)
        return [word for at in offsets for word in code.load("shared", self._own_source, at, VECTOR_BYTES)], divisors

    def _dots(self, fragments: Iterable[Sequence[Int]]) -> list[list[Float]]:
        """Each group's product with the step's weights, in the order of an `mma`'s results."""
        code = self._code
        chains = [[[code.value(Float, 0)] * 4] * (_CHAINS // len(self._groups)) for _ in self._groups]
        for slab, fragment in enumerate(fragments):
            for group, own in zip(self._groups, chains, strict=True):
                own.append([code.register(Float) for _ in range(4)])
                halves.mma(own[-1], fragment, group.words[2 * slab : 2 * slab + 2], own.pop(0))
        return [[functools.reduce(Float.__add__, parts) for parts in zip(*own, strict=True)] for own in chains]

    def accumulate(self, sums: Sequence[Float], address: Int, is_later_pass: Predicate) -> None:
        code = self._code
        own = address + (lane_row(code) * self._height + lane_quarter(code) * 2) * PAIR_BYTES
        exists = lane_quarter(code) < self._height // 2 if self._height < MMA_ROWS else None
        has_earlier = is_later_pass if exists is None else is_later_pass & exists
        for i in range(len(self._groups)):
            offset = i * MMA_ROWS * PAIR_BYTES
            earlier = code.load_or_zero("shared", own, offset, VECTOR_BYTES, has_earlier)
            totals = [total + word.as_float() for total, word in zip(sums[4 * i : 4 * i + 4], earlier, strict=True)]
            code.store("shared", own + offset, totals, VECTOR_BYTES, exists)


class DecodedProduct(SeveralRows):
    """For any format. The weights get their whole scales, and a factor for each row that fits them into float16."""

    def multiply(self, rows: Sequence[Memory]) -> list[Float]:
        exists = functools.partial(is_in_row, self._strip, self._step)
        decoders = [RowDecoder(self._strip, self._book, self._height, exists) for _ in rows]
        for decoder, row in zip(decoders, rows, strict=True):
            decoder.fit(decoder.largest(row))
        pairs = [decoder.pairs_of(row) for decoder, row in zip(decoders, rows, strict=True)]
        dots = self._dots(
            halves.fragment(*(decode(at) for decode in pairs)) for at in self._strip.positions(self._code)
        )
        groups = zip(dots, self._groups, strict=True)
        return [total for sums, group in groups for total in _restored(sums, decoders, group.divisors)]


def _restored(sums: list[Float], decoders: list[RowDecoder], divisors: list[Float]) -> list[Float]:
    unit = 2.0**-halves.TOP_EXPONENT if divisors else 1.0
    totals = [sums[2 * half + i] * decoders[half].restoring_factor(unit) for i in range(2) for half in range(2)]
    return [total * (divisors[i // 2] * (1 / unit)) for i, total in enumerate(totals)] if divisors else totals


def _of_own_quarter(values: Sequence[Float]) -> Float:
    quarter, own = lane_quarter(values[0].code), values[0]
    for number, value in enumerate(values[1:], 1):
        own = quarter.equals(number).select(value, own)
    return own


def _staged_offset(column: Int, quartering: tuple[int, int]) -> Int:
    """A column's offset in a staged row. The two bits that name the quarter are taken out of the column's number."""
    low, high = quartering
    quarter = column // low % 2 + column // high % 2 * 2
    for bit in high, low:
        column = column // (2 * bit) * bit + column % bit
    return quarter * _QUARTER_BYTES + column // LANE_VALUES * VECTOR_BYTES
