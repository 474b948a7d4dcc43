"""What both skeletons do to floats: make them from codes, and round them for storing."""

from collections.abc import Sequence

from qdequant.formats import QUAD, Codes
from qdequant.formats.description import INT8_ZERO
from qdequant.formats.fields import EACH_BYTE
from qdequant.ptx import Float, Half, Int

_SIGNED_ZERO = 64

QUIET_NAN = 0x7FFF7FFF
"""NaN as a float32, and in both halves as a float16 or bfloat16."""


def _without_signs(codes: Codes) -> Codes:
    """The same values, counted from a zero above every magnitude."""
    if codes.signs is None:
        return codes
    negatives = codes.word & codes.signs.permute(0, 0xBA98)
    return Codes(negatives * -2 + (codes.word + _SIGNED_ZERO * EACH_BYTE), codes.scale, _SIGNED_ZERO, codes.offset)


def exact_values(codes: Codes) -> list[Float]:
    """The four values, with the reference's bits."""
    codes = _without_signs(codes)
    base, floats = _based_codes(codes, to_byte=0)
    signed = [value - (base + codes.zero) for value in floats]
    return [q * codes.scale if codes.offset is None else q.fma(codes.scale, codes.offset) for q in signed]


def fast_values(codes: Codes) -> list[Float]:
    """The four values in one operation each. A zero loses its sign, and an offset may cost 2^-16 of the scale."""
    codes = _without_signs(codes)
    base, floats = _based_codes(codes, to_byte=1 if codes.zero == INT8_ZERO else 2)
    shift = -(base + codes.zero)
    bias = codes.scale * shift if codes.offset is None else codes.scale.fma(shift, codes.offset)
    return [value.fma(codes.scale, bias) for value in floats]


def _based_codes(codes: Codes, to_byte: int) -> tuple[float, list[Float]]:
    """`base + code` for each code, made by moving it into the mantissa byte in which `base` counts ones."""
    exponent = 23 - 8 * to_byte
    base_bits = codes.word.code.value(Int, hex((127 + exponent) << 23))
    return 2.0**exponent, [codes.word.insert_byte(i, base_bits, to_byte).as_float() for i in range(QUAD)]


def rounded_words(values: Sequence[Float], dtype: str) -> list[Int]:
    """`values` as they are stored in `dtype`, rounded to nearest even. A lone 16-bit value takes the low half."""
    if dtype == "float32":
        return [value.as_int() for value in values]
    pack = _pack_bfloat16 if dtype == "bfloat16" else _pack_float16
    return [pack(values[i], values[min(i + 1, len(values) - 1)]) for i in range(0, len(values), 2)]


def _pack_float16(low: Float, high: Float) -> Int:
    halves = [value.code.compute(Half, "cvt.rn.f16.f32", value.name) for value in (low, high)]
    return low.code.compute(Int, "mov.b32", f"{{{halves[0]}, {halves[1]}}}")


def _pack_bfloat16(low: Float, high: Float) -> Int:
    """In integers, since only Ampere and later have such a conversion."""

    def round_upper_half(value: Float) -> Int:
        bits = value.as_int()
        increment = (bits & 0x10000).equals(0).select(bits.code.value(Int, 0x7FFF), 0x8000)
        return (~value.is_nan()).select(bits + increment, QUIET_NAN)

    return round_upper_half(low).permute(round_upper_half(high), 0x7632)


def to_tf32(value: Float) -> Float:
    """Rounds, where `mma` would truncate."""
    return value.code.compute(Float, "cvt.rna.tf32.f32", value.name)


def unpack(word: Int, dtype: str) -> list[Float]:
    """The one or two values in a word of `dtype`."""
    if dtype == "float32":
        return [word.as_float()]
    if dtype == "bfloat16":
        return [(word << 16).as_float(), (word & 0xFFFF0000).as_float()]
    return [word.f16_to_float(), (word >> 16).f16_to_float()]
