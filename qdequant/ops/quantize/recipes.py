"""How each type is written: which file of kernels/quantize/ encodes it, and what its decoder leaves unsaid."""

from collections.abc import Mapping
from typing import NamedTuple

from qdequant.errors import UnsupportedTypeError
from qdequant.formats import FORMATS, Format, find_format
from qdequant.formats.description import INT8_ZERO
from qdequant.formats.nonlinear import FP4_ZERO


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


def _mxfp4(is_searched: bool) -> Recipe:
    return Recipe("mxfp4.cu", {"ZERO": FP4_ZERO}, is_searched)


class _Scales(NamedTuple):
    """What a block's `d` may be multiplied by for a group, and the candidates for `d` in hundredths of the usual."""

    multipliers: range
    candidates: int = 16
    span: tuple[int, int] = 100, 110


_ONLY_D = _Scales(range(1, 2))
_SIGNED_SIX_BITS = _Scales(range(-32, 32))
_ODD_FOUR_BITS = _Scales(range(1, 32, 2), span=(90, 120))


def _search(
    file: str, scales: _Scales, probes: int, span: tuple[int, int], lane_values: int | None = None, **levels: int
) -> Recipe:
    """A recipe whose first sweep makes that many `probes` over `span`, as `file` explains. More gain little."""
    constants = {
        "PROBES": probes,
        "SWEEP_FROM": span[0],
        "SWEEP_TO": span[1],
        "MULTIPLIERS": len(scales.multipliers),
        "FIRST_MULTIPLIER": scales.multipliers.start,
        "MULTIPLIER_STEP": scales.multipliers.step,
        "D_CANDIDATES": scales.candidates,
        "D_FROM": scales.span[0],
        "D_TO": scales.span[1],
    }
    return Recipe(file, constants | levels, is_searched=True, lane_values=lane_values)


def _even(bits: int, scales: _Scales, probes: int, span: tuple[int, int]) -> Recipe:
    return _search("even.cu", scales, probes, span, TOP_CODE=2**bits - 1, ZERO=2 ** (bits - 1))


def _affine(bits: int, scales: _Scales, probes: int, span: tuple[int, int]) -> Recipe:
    return _search("affine.cu", scales, probes, span, TOP_CODE=2**bits - 1)


def _table(scales: _Scales) -> Recipe:
    return _search("table.cu", scales, 32, (65, 130), ZERO=INT8_ZERO)


def _code_book(level_divisor: int, has_even_signs: bool) -> Recipe:
    levels = {"LEVEL_DIVISOR": level_divisor, "HAS_EVEN_SIGNS": has_even_signs}
    return _search("code_book.cu", _ODD_FOUR_BITS, 12, (60, 170), lane_values=8, **levels)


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
    "MXFP4": _mxfp4(is_searched=False),
}
"""The recipes without a search, which give the bytes of `gguf.quants.quantize`."""

_SEARCHED = {
    "Q4_0": _even(4, _ONLY_D, 32, (80, 135)),
    "Q5_0": _even(5, _ONLY_D, 32, (70, 125)),
    "Q3_K": _even(3, _SIGNED_SIX_BITS, 24, (80, 160)),
    "Q6_K": _even(6, _Scales(range(-128, 128), candidates=8), 32, (70, 110)),
    "Q4_1": _affine(4, _ONLY_D, 32, (-120, 120)),
    "Q5_1": _affine(5, _ONLY_D, 32, (-150, 120)),
    "Q2_K": _affine(2, _Scales(range(16), span=(92, 112)), 20, (-70, 130)),
    "Q4_K": _affine(4, _Scales(range(64), candidates=24), 24, (-90, 120)),
    "Q5_K": _affine(5, _Scales(range(64), candidates=32), 20, (-130, 110)),
    "IQ4_NL": _table(_ONLY_D),
    "IQ4_XS": _table(_SIGNED_SIX_BITS),
    "MXFP4": _mxfp4(is_searched=True),
    "IQ2_XXS": _code_book(8, has_even_signs=True),
    "IQ2_XS": _code_book(8, has_even_signs=True),
    "IQ2_S": _code_book(8, has_even_signs=False),
    "IQ3_XXS": _code_book(4, has_even_signs=True),
    "IQ3_S": _code_book(1, has_even_signs=False),
}
"""The recipes that search. A type that is in both tables is searched only with `importance`."""

WRITABLE_TYPES = tuple(format.name for format in FORMATS if format.name in _DIRECT | _SEARCHED)
"""The names of the types that `quantize` writes."""

SEARCHED_TYPES = tuple(name for name in WRITABLE_TYPES if name in _SEARCHED)
"""The names of the types whose search heeds `importance`."""


def is_searched(qtype: object, has_importance: bool) -> bool:
    return recipe_for(writable_format(qtype), has_importance).is_searched


def writable_format(qtype: object) -> Format:
    format = find_format(qtype)
    if format.name not in WRITABLE_TYPES:
        raise UnsupportedTypeError(f"qtype must be one of {', '.join(WRITABLE_TYPES)} to quantize, found {format.name}")
    return format


def recipe_for(format: Format, has_importance: bool) -> Recipe:
    return (_DIRECT | _SEARCHED if has_importance else _SEARCHED | _DIRECT)[format.name]
