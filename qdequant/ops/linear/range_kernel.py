"""Finds the power of two that brings weights into float16's range, from their scales alone."""

import functools

from qdequant.device import PASCAL
from qdequant.formats import BlockFormat, Format, PlainFormat
from qdequant.formats.description import INT8_ZERO, SCALE_GROUP
from qdequant.ops import code_book
from qdequant.ptx import (
    EXPONENT_BITS,
    EXPONENT_UNIT,
    Code,
    Float,
    Index,
    Int,
    Long,
    Memory,
    Predicate,
    Target,
    module_text,
    wide_parameters,
)

KERNEL = "find_divisor"
PARAMETERS = wide_parameters(("source", "divisor"), ("count",))
THREADS = 256
_PROBES_PER_THREAD = 8
_HEADROOM = 13
"""The exponent that the largest term gets. A term ends below 2^14, and a value, which has at most two, below 2^15."""


def values_per_thread_block(format: Format) -> int:
    return THREADS * _PROBES_PER_THREAD * _probe_values(format)


def _probe_values(format: Format) -> int:
    return min(format.block_values, SCALE_GROUP)


@functools.cache
def write_module(format: Format, alignment: int) -> str:
    """The kernel raises the float32 at `divisor`, which starts as zero. `alignment` divides every block's address."""
    code, probe, covered = Code(), _probe_values(format), values_per_thread_block(format)
    thread, block = code.special("tid.x"), code.special("ctaid.x")
    source = code.pointer("source") + block.times(format.bytes_of(covered))
    left = (code.parameter("count") - block.times(covered)).min(covered).low()

    largest = code.value(Int, (_HEADROOM + 1) * EXPONENT_UNIT)  # the divisor stays a normal number
    for i in range(_PROBES_PER_THREAD):
        start = (thread * probe + i * THREADS * probe).min(left - probe)  # probes past the end repeat the last one
        for term in _terms(format, Memory("global.nc", source, alignment), Index(start, covered - probe)):
            exponent = term.as_int() & EXPONENT_BITS
            # Inf and NaN spoil their own rows at any scale, and must not spoil the others.
            largest = largest.max((exponent < EXPONENT_BITS).select(exponent, 0))
    _raise_to(code.pointer("divisor"), largest - _HEADROOM * EXPONENT_UNIT, thread.equals(0))

    kernel = code.as_kernel(KERNEL, PARAMETERS, (f".maxntid {THREADS}",))
    parts = [*code_book.declarations(format), ".shared .align 4 .b32 largest;", kernel]
    return module_text(f"qdequant: the range of {format.name}", Target(PASCAL), parts)


def _terms(format: Format, memory: Memory, at: Index) -> list[Float]:
    """Bounds on the terms of the values from `at` on. ptxas drops the codes, which nothing here uses."""
    if isinstance(format, PlainFormat):
        return [format.value(memory, at)]
    assert isinstance(format, BlockFormat)
    codes = format.codes(memory, code_book.in_global_memory(memory.code, format), at)
    return [codes.scale * INT8_ZERO] + ([] if codes.offset is None else [codes.offset])


def _raise_to(target: Long, value: Int, is_leader: Predicate) -> None:
    """Raises `target` to the block's largest `value`: through shared memory, as atomics on one address take turns."""
    code = target.code
    shared = code.value(Int, "largest")
    code.store("shared", shared, [value], 4, is_leader)
    code.barrier()
    code.emit(f"red.shared.max.u32 [{shared}], {value}")
    code.barrier()
    code.emit(f"red.global.max.u32 [{target}], {code.load('shared', shared, 0, 4)[0]}", is_leader)
