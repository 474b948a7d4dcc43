"""Moves half of an outlying column's size from `x` to the weights, as SmoothQuant does, but from `x` itself.

The weights' rounding errs alike in all columns, and an outlying one would multiply that. A block takes one step of a
sample of the rows. A column's factor is the root of its mean share of the step's magnitudes, or 1 if that is greater.

The factors lie in the workspace as float16, in vectors of eight, so that a warp's loads are neighbours:

    vector 0 of step 0, of step 1, ... | vector 1 of step 0, ... | ... | and then their reciprocals in the same way
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from qdequant.dtypes import FLOAT_BYTES
from qdequant.formats import QUAD
from qdequant.ops.floats import packed_words, unpack
from qdequant.ops.linear import halves, picks
from qdequant.ops.linear.int8.panels import STEP_VALUES
from qdequant.ops.linear.module import SHARED, product_module
from qdequant.ops.linear.strip import lane, warp
from qdequant.ops.linear.tiles import workspace
from qdequant.ops.linear.tiles.normalize import sum_in_warp
from qdequant.ptx import LANES, VECTOR_BYTES, WORD_BYTES, Code, Float, Int, Long, Target
from qdequant.ptx.pipeline import let_next_kernel_start, wait_for_previous_kernel

SAMPLED_ROWS = 64
"""They are spread over the first `sampled_span` rows, which leave out any padding."""
_WARPS = 16
_COUNTS_OFFSET = _WARPS * STEP_VALUES * WORD_BYTES
"""Shared memory has each warp's sums of shares, and from here how many of its rows count."""
THREADS, SHARED_BYTES = _WARPS * LANES, _COUNTS_OFFSET + _WARPS * WORD_BYTES

_HALF_BYTES = FLOAT_BYTES["float16"]
_VECTOR_VALUES = VECTOR_BYTES // _HALF_BYTES
_STEP_VECTORS = STEP_VALUES // _VECTOR_VALUES
STEP_WORDS = 2 * STEP_VALUES * _HALF_BYTES // WORD_BYTES
"""What each step takes of the workspace."""
_INVERTIBLE = 2.0**-120, 2.0**120


class SmoothingKernel(NamedTuple):
    target: Target
    dtype: str
    with_experts: bool
    has_norm: bool = False

    def module_text(self) -> str:
        code = Code()
        _write_kernel(code, self)
        return product_module(f"smoothing factors for {self.dtype}", self.target, code, THREADS)


def smoothed(pairs: Sequence[Int], pairing: Sequence[int], step: Int, divides: bool) -> list[Int]:
    """A step's values, times their factors or over them. Each four are two pairs in the order of `pairing`."""
    code, factors = step.code, list[Int]()
    for number in range(_STEP_VECTORS):
        factors += code.load("global", _vector_address(step, code.value(Int, number), divides), 0, VECTOR_BYTES)
    if list(pairing) != sorted(pairing):
        quads = zip(factors[::2], factors[1::2], strict=True)
        factors = [low.permute(high, selector) for low, high in quads for selector in halves.pair_selectors(pairing)]
    return [halves.multiply_pairs(pair, factor) for pair, factor in zip(pairs, factors, strict=True)]


def load_quad(array: Long, dtype: str, first_column: Int) -> list[Float]:
    """This lane's four values of a row's step, or zeros past the row's end."""
    code, size = array.code, FLOAT_BYTES[dtype]
    column = first_column + lane(code) * QUAD
    return unpack(
        code.load_or_zero("global", array + column.times(size), 0, QUAD * size, column < code.number("k")), dtype
    )


def _write_kernel(code: Code, kernel: SmoothingKernel) -> None:
    let_next_kernel_start(code, kernel.target)
    step, column = code.special("ctaid.x"), code.special("tid.x")
    wait_for_previous_kernel(code, kernel.target)
    rows = [_sampled_step(kernel, warp(code) + first, step) for first in range(0, SAMPLED_ROWS, _WARPS)]
    *sums, count = (functools.reduce(operator.add, own) for own in zip(*map(_shares, rows), strict=True))
    shared = code.value(Int, SHARED)
    code.store("shared", shared + column * VECTOR_BYTES, sums, VECTOR_BYTES)
    code.store("shared", shared + warp(code) * WORD_BYTES + _COUNTS_OFFSET, [count], WORD_BYTES, lane(code).equals(0))
    code.barrier()
    code.exit(column >= STEP_VALUES)

    total = _sum_over_warps(shared + column * WORD_BYTES, STEP_VALUES * WORD_BYTES)
    count = _sum_over_warps(shared + _COUNTS_OFFSET, WORD_BYTES)
    share = code.compute(Float, "div.full.f32", f"{total}, {count.max(1.0)}").max(1.0)
    reciprocal = code.compute(Float, "rsqrt.approx.f32", share.name)
    for divides, factor in (False, share * reciprocal), (True, reciprocal):
        vector = _vector_address(step, column // _VECTOR_VALUES, divides)
        address = vector + (column % _VECTOR_VALUES).times(_HALF_BYTES)
        code.store("global", address, packed_words([factor], "float16"), _HALF_BYTES)


def _sum_over_warps(address: Int, pitch: int) -> Float:
    loaded = (address.code.load("shared", address, i * pitch, WORD_BYTES)[0].as_float() for i in range(_WARPS))
    return functools.reduce(operator.add, loaded)


def _sampled_step(kernel: SmoothingKernel, number: Int, step: Int) -> list[Float]:
    code = number.code
    row = ((number * 2 + 1).times(code.number("sampled_span")) // (2 * SAMPLED_ROWS)).low()
    values = load_quad(picks.x_address_of(row, kernel.with_experts, kernel.dtype), kernel.dtype, step * STEP_VALUES)
    if not kernel.has_norm:
        return values
    weights = load_quad(code.pointer("norm_weight"), "float32", step * STEP_VALUES)
    return [value * weight for value, weight in zip(values, weights, strict=True)]


def _shares(values: Sequence[Float]) -> list[Float]:
    """Each magnitude over the mean of the warp's, and then 1. All are 0 for a step that is zeros, or not finite."""
    code, (least, most) = values[0].code, _INVERTIBLE
    mean = sum_in_warp(functools.reduce(operator.add, (abs(value) * (1 / STEP_VALUES) for value in values)))
    counts, factor = (mean >= least) & ~(mean >= most), code.compute(Float, "rcp.approx.ftz.f32", mean.name)
    return [
        counts.select(share, 0) for share in (*(abs(value) * factor for value in values), code.value(Int, 1).to_float())
    ]


def _vector_address(step: Int, number: Int, of_reciprocals: bool) -> Long:
    index = (number + of_reciprocals * _STEP_VECTORS) * step.code.number("steps") + step
    return workspace.start_of(step.code, "factors") + index.times(VECTOR_BYTES)
