"""What both skeletons do to floats: make them from codes, and round them for storing."""

from collections.abc import Sequence

from qdequant.dtypes import FLOAT_BYTES
from qdequant.formats import QUAD, Codes
from qdequant.formats.fields import EACH_BYTE
from qdequant.ptx import Float, Half, Int, Long, Predicate

_SIGNED_ZERO = 64
_BASE, _BASE_BITS = 2.0**23, 0x4B000000
"""A float whose mantissa's lowest byte counts ones, so a code that is moved there is added to it."""

QUIET_NAN = 0x7FFF7FFF
"""NaN as a float32, and in both halves as a float16 or bfloat16."""


def _without_signs(codes: Codes) -> Codes:
    """The same values, counted from a zero above every magnitude."""
    if codes.signs is None:
        return codes
    negatives = codes.word & codes.signs.permute(0, 0xBA98)
    return Codes(negatives * -2 + (codes.word + _SIGNED_ZERO * EACH_BYTE), codes.scale, _SIGNED_ZERO, codes.offset)


def exact_values(codes: Codes) -> list[Float]:
    """The four values that the codes stand for, with the reference's bits."""
    codes = _without_signs(codes)
    base = codes.word.code.value(Int, hex(_BASE_BITS))
    signed = [codes.word.insert_byte(i, base, 0).as_float() - (_BASE + codes.zero) for i in range(QUAD)]
    return [q * codes.scale if codes.offset is None else q.fma(codes.scale, codes.offset) for q in signed]


def rounded_words(values: Sequence[Float], dtype: str) -> list[Int]:
    """`values` as they are stored in `dtype`, rounded to nearest even. A lone 16-bit value takes the low half."""
    if dtype == "float32":
        return [value.as_int() for value in values]
    pack = _pack_bfloat16 if dtype == "bfloat16" else _pack_float16
    return [pack(low, high) for low, high in _pairs(values)]


def _pairs(values: Sequence[Float]) -> list[tuple[Float, Float]]:
    return [(values[i], values[min(i + 1, len(values) - 1)]) for i in range(0, len(values), 2)]


def _pack_float16(low: Float, high: Float) -> Int:
    halves = [value.code.compute(Half, "cvt.rn.f16.f32", value.name) for value in (low, high)]
    return low.code.compute(Int, "mov.b32", f"{{{halves[0]}, {halves[1]}}}")


def _pack_bfloat16(low: Float, high: Float) -> Int:
    """Rounds two values to bfloat16 in integers, since only Ampere and later have such a conversion."""

    def round_upper_half(value: Float) -> Int:
        bits = value.as_int()
        increment = (bits & 0x10000).equals(0).select(bits.code.value(Int, 0x7FFF), 0x8000)
        return (~value.is_nan()).select(bits + increment, QUIET_NAN)

    return round_upper_half(low).permute(round_upper_half(high), 0x7632)


def packed_words(values: Sequence[Float], dtype: str) -> list[Int]:
    """`rounded_words` in fewer instructions, from Ampere on."""
    if dtype == "float32":
        return rounded_words(values, dtype)
    opcode = f"cvt.rn.{'bf16' if dtype == 'bfloat16' else 'f16'}x2.f32"
    return [low.code.compute(Int, opcode, f"{high}, {low}") for low, high in _pairs(values)]


def load_float(address: Long, dtype: str, when: Predicate | None = None) -> Float:
    (word,) = address.code.load("global", address, 0, FLOAT_BYTES[dtype], when)
    return unpack([word], dtype)[0]


def unpack(words: Sequence[Int], dtype: str) -> list[Float]:
    return [value for word in words for value in _unpack_word(word, dtype)]


def _unpack_word(word: Int, dtype: str) -> list[Float]:
    """The one or two values in a word of `dtype`."""
    if dtype == "float32":
        return [word.as_float()]
    if dtype == "bfloat16":
        return [(word << 16).as_float(), (word & 0xFFFF0000).as_float()]
    return [word.f16_to_float(), (word >> 16).f16_to_float()]
