"""The kernel that rotates and rounds the rows of `x`. In a model it also takes their RMS norm.

A warp loads its lanes' steps one after another, four values to a lane, and stages each as float16 for its owner.
"""

import functools
from typing import NamedTuple

from qdequant.dtypes import FLOAT_BYTES
from qdequant.formats import QUAD
from qdequant.ops.floats import packed_words
from qdequant.ops.linear import halves, picks
from qdequant.ops.linear.int8 import rounding
from qdequant.ops.linear.int8.panels import STEP_VALUES
from qdequant.ops.linear.int8.rounding import RowRounder, Step
from qdequant.ops.linear.int8.smoothing import load_quad
from qdequant.ops.linear.module import product_module
from qdequant.ops.linear.strip import lane, warp
from qdequant.ops.linear.tiles import workspace
from qdequant.ops.linear.tiles.normalize import sum_in_warp
from qdequant.ptx import LANES, VECTOR_BYTES, WORD_BYTES, Code, Float, Int, Long, Predicate, Target, Variable
from qdequant.ptx.pipeline import let_next_kernel_start, wait_for_previous_kernel

_STEP_BYTES = STEP_VALUES * FLOAT_BYTES["float16"]
_INCOMING_PITCH = _STEP_BYTES + VECTOR_BYTES
_WORDS_IN_FLIGHT = 64


class RoundXKernel(NamedTuple):
    target: Target
    dtype: str
    with_experts: bool
    threads: int
    chunk_columns: int
    norm_epsilon: float | None = None

    def module_text(self) -> str:
        code = Code()
        _RoundXWriter(code, self).write()
        resident = rounding.MAX_THREADS // self.threads
        return product_module(f"rows of {self.dtype} as int8", self.target, code, self.threads, resident)

    @property
    def shared_bytes(self) -> int:
        """After the staging comes each step's sum of squares."""
        return rounding.staging_offset(self.threads) + self.threads * (_INCOMING_PITCH + WORD_BYTES)


class _RoundXWriter:
    def __init__(self, code: Code, kernel: RoundXKernel) -> None:
        let_next_kernel_start(code, kernel.target)
        self._code, self._kernel, self._rounder = code, kernel, RowRounder(code, kernel.threads, kernel.chunk_columns)
        self._has_norm = kernel.norm_epsilon is not None
        self._staging = self._rounder.staging + warp(code) * (LANES * _INCOMING_PITCH)
        self._squares = self._rounder.staging + kernel.threads * _INCOMING_PITCH + warp(code) * (LANES * WORD_BYTES)
        code.barrier()

    def write(self) -> None:
        code, kernel, rounder = self._code, self._kernel, self._rounder
        row = code.special("ctaid.x") * code.number("block_rows") + rounder.row
        exists = (rounder.row < code.number("block_rows")) & (row < code.number("rows"))
        x = picks.x_address_of(row, kernel.with_experts, kernel.dtype)
        wait_for_previous_kernel(code, kernel.target)
        slot = row
        if kernel.with_experts:
            (slot,) = code.load_or_zero("global", workspace.word_address("slots", row), 0, WORD_BYTES, exists)
            exists &= slot < workspace.NO_SLOT
        unit = rounder.write(self._load_step(x, exists), workspace.start_of(code, "chunks"), slot, exists, is_x=True)
        with code.when(exists & rounder.step.equals(0)):
            scale = unit * self._norm_factor() if self._has_norm else unit
            code.store("global", workspace.word_address("scales", slot), [scale], WORD_BYTES)
            if kernel.with_experts:
                code.store("global", workspace.word_address("rows", slot), [row], WORD_BYTES)

    def _load_step(self, x: Long, exists: Predicate) -> Step:
        code, factor = self._code, Variable(self._code.value(Float, 0))
        first_column = exists.select(self._rounder.step * STEP_VALUES, code.number("k"))
        at_once = min(_WORDS_IN_FLIGHT // (FLOAT_BYTES[self._kernel.dtype] * (1 + self._has_norm)), LANES // 2)
        with code.repeat(LANES, stride=at_once) as first:
            owners = [first + i for i in range(at_once)]
            quads = [self._load_quad(x.from_lane(owner), first_column.shuffle("idx", owner)) for owner in owners]
            for owner, (values, weights) in zip(owners, quads, strict=True):
                its_factor = self._stage(owner, self._weighted(owner, values, weights) if weights else values)
                factor.set(lane(code).equals(owner).select(its_factor, factor.get()))
        code.warp_barrier()
        own = self._staging + lane(code) * _INCOMING_PITCH
        pairs = [
            pair for at in range(0, _STEP_BYTES, VECTOR_BYTES) for pair in code.load("shared", own, at, VECTOR_BYTES)
        ]
        unit = factor.get().reciprocal_of_power_of_two() * (2.0**halves.TOP_EXPONENT / STEP_VALUES)
        return Step(pairs, range(QUAD), unit)

    def _load_quad(self, x: Long, first_column: Int) -> tuple[list[Float], list[Float]]:
        """This lane's values of a step, and the norm's weights for them if there is one."""
        values = load_quad(x, self._kernel.dtype, first_column)
        return values, load_quad(self._code.pointer("norm_weight"), "float32", first_column) if self._has_norm else []

    def _weighted(self, owner: Int, values: list[Float], weights: list[Float]) -> list[Float]:
        """Also notes the step's sum of squares. The norm's own factor joins the row's scale in the end."""
        code = self._code
        squares = sum_in_warp(functools.reduce(lambda total, x: x.fma(x, total), values, code.value(Float, 0)))
        code.store("shared", self._squares + owner * WORD_BYTES, [squares], WORD_BYTES, lane(code).equals(0))
        return [value * weight for value, weight in zip(values, weights, strict=True)]

    def _stage(self, owner: Int, values: list[Float]) -> Float:
        """Gives the step's `fitting_factor`."""
        code, factor = self._code, halves.fitting_factor(halves.largest_in_warp(values))
        words = packed_words([value * (factor * 2.0**-halves.TOP_EXPONENT) for value in values], "float16")
        size = len(words) * WORD_BYTES
        code.store("shared", self._staging + lane(code) * size + owner * _INCOMING_PITCH, words, size)
        return factor

    def _norm_factor(self) -> Float:
        """By the thread that has a row's first step."""
        code, total = self._code, Variable(self._code.value(Float, 0))
        assert self._kernel.norm_epsilon is not None
        with code.repeat(code.number("steps")) as step:
            (squares,) = code.load("shared", self._squares + (lane(code) + step) * WORD_BYTES, 0, WORD_BYTES)
            total.set(total.get() + squares.as_float())
        mean = code.compute(Float, "div.full.f32", f"{total.get()}, {code.number('k').to_float()}")
        return code.compute(Float, "rsqrt.approx.f32", f"{mean + self._kernel.norm_epsilon}")
