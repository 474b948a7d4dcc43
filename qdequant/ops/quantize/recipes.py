"""How each type is written: which file of kernels/quantize/ encodes it, and what its decoder leaves unsaid."""

from collections.abc import Mapping
from typing import NamedTuple

from qdequant.errors import UnsupportedTypeError
from qdequant.formats import FORMATS, Format, find_format


class Recipe(NamedTuple):
    file: str
    constants: Mapping[str, int]
    is_searched: bool
    lane_values: int | None = None
    """How many values a lane holds: by default, those that share a scale."""


def _plain(is_bfloat16: bool) -> Recipe:
    return Recipe("plain.cu", {"IS_BFLOAT16": is_bfloat16}, is_searched=False, lane_values=8)


def _rounded(top_code: int, zero: int = 0, has_minimum: bool = False) -> Recipe:
    constants = {"TOP_CODE": top_code, "ZERO": zero, "HAS_MINIMUM": has_minimum}
    return Recipe("rounded.cu", constants, is_searched=False, lane_values=32)


_DIRECT = {
    "F16": _plain(is_bfloat16=False),
    "BF16": _plain(is_bfloat16=True),
    "Q4_0": _rounded(15, zero=8),
    "Q4_1": _rounded(15, has_minimum=True),
    "Q5_0": _rounded(31, zero=16),
    "Q5_1": _rounded(31, has_minimum=True),
    "Q8_0": _rounded(127),
    "TQ1_0": _rounded(2, zero=1),
    "TQ2_0": _rounded(2, zero=1),
    "MXFP4": Recipe("mxfp4.cu", {}, is_searched=False),
}
"""These give the bytes of `gguf.quants.quantize`."""

_SEARCHED = {
    "MXFP4": Recipe("mxfp4.cu", {}, is_searched=True),
}

WRITABLE_TYPES = tuple(format.name for format in FORMATS if format.name in _DIRECT | _SEARCHED)
"""The names of the types that `quantize` writes."""

SEARCHED_TYPES = tuple(name for name in WRITABLE_TYPES if name in _SEARCHED)
"""Those of them that heed `importance`."""


def writable_format(qtype: object) -> Format:
    format = find_format(qtype)
    if format.name not in WRITABLE_TYPES:
        raise UnsupportedTypeError(f"qtype must be one of {', '.join(WRITABLE_TYPES)} to quantize, found {format.name}")
    return format


def recipe_for(format: Format, has_importance: bool) -> Recipe:
    return (_DIRECT | _SEARCHED if has_importance else _SEARCHED | _DIRECT)[format.name]
