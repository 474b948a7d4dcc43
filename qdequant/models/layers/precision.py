"""Which matrices a long prompt may multiply in 8 bits. docs/benchmarks.md has the measurements behind "auto"."""

from typing import Literal, get_args

from qdequant.formats import BlockFormat, Format

PromptPrecision = Literal["auto", "int8", "float16"]
PROMPT_PRECISIONS: tuple[PromptPrecision, ...] = get_args(PromptPrecision)

_FEWEST_AUTO_BITS, _MOST_AUTO_BITS = 4, 6
"""For each weight, with its share of the scales. Finer types err too little for the rounding to pass unnoticed, and a
model in coarser ones magnifies it."""


def allows_int8(precision: PromptPrecision, format: Format) -> bool:
    if precision == "float16" or not isinstance(format, BlockFormat):
        return False
    return precision == "int8" or _FEWEST_AUTO_BITS <= format.bits_per_weight <= _MOST_AUTO_BITS
