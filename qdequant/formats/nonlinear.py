"""Types whose 4-bit codes pick from sixteen unevenly spaced integers."""

import numpy as np
from gguf import quants

from qdequant.formats.description import INT8_ZERO, Codes, block_format
from qdequant.formats.fields import Block
from qdequant.formats.plain import e4m3_magnitude
from qdequant.ptx import Float, Index, Int

FP4_ZERO = 16
_IQ4_BOOK = np.add(quants.IQ4_NL.kvalues, INT8_ZERO).astype(np.uint8)
_FP4_BOOK = np.add(quants.MXFP4.kvalues, FP4_ZERO).astype(np.uint8)


@block_format(32, _IQ4_BOOK, d=2, qs=16)
def iq4_nl(block: Block, at: Index) -> Codes:
    return Codes(_pick(block, at, INT8_ZERO, span=16), block.d.f16(), INT8_ZERO)


@block_format(256, _IQ4_BOOK, per_scale=32, d=2, scales_h=2, scales_l=4, qs=128)
def iq4_xs(block: Block, at: Index) -> Codes:
    group = at // 32
    scale = block.scales_h.u16().bits((group * 2).value, 2) * 16 + block.scales_l.u32().bits((group * 4).value, 4) - 32
    return Codes.from_factors(_pick(block, at, INT8_ZERO, span=16), block.d.f16(), scale, INT8_ZERO)


@block_format(32, _FP4_BOOK, e=1, qs=16)
def mxfp4(block: Block, at: Index) -> Codes:
    return Codes(_pick(block, at, FP4_ZERO, span=16), _half_power_of_two(block.e.u8()), FP4_ZERO)


@block_format(32, _FP4_BOOK, e=1, qs=16)
def mxfp4_ollama(block: Block, at: Index) -> Codes:
    """A byte holds two neighbours, the first in its low nibble."""
    codes = _look_up(block, block.qs.u16(at // 2), FP4_ZERO, 0)
    return Codes(codes, _half_power_of_two(block.e.u8()), FP4_ZERO)


@block_format(64, _FP4_BOOK, per_scale=16, d=4, qs=32)
def nvfp4(block: Block, at: Index) -> Codes:
    """Scales are unsigned e4m3, halved as in MXFP4. The pattern 0x7F stands for zero."""
    d = block.d.u8(at // 16)
    scale = (~d.equals(0x7F)).select(e4m3_magnitude(d) * 0.5, 0)
    return Codes(_pick(block, at, FP4_ZERO, span=8), scale, FP4_ZERO)


def _half_power_of_two(e: Int) -> Float:
    """The integers are twice the e2m1 values, so the scale is 2^(e - 128): a subnormal for the two smallest."""
    return (e < 2).select(e + 1 << 21, e - 1 << 23).as_float()


def _pick(block: Block, at: Index, zero: int, span: int) -> Int:
    """Looks up all eight nibbles of a word, then keeps the low or the high ones."""
    word, plane = block.qs.plane_word(at, bits=4, span=span)
    first, second = _look_up(block, word, zero, 0), _look_up(block, word, zero, 16)
    return first.every_other_byte(second, plane.value)


def _look_up(block: Block, word: Int, zero: int, shift: int) -> Int:
    """The codes of the four nibbles from bit `shift` on, by byte permutes."""

    def in_half(half: int, selectors: Int) -> Int:
        return block.code_book.u32(8 * half).permute(block.code_book.u32(8 * half + 4), selectors)

    if zero < INT8_ZERO:  # no code has its top bit set, so a nibble of 8 or more picks a sign of zero
        return in_half(0, word >> shift) + in_half(1, word >> shift ^ 0x8888)
    within_half = word & 0x77777777
    which_half = (word - within_half).shift_and_add(1 + shift, 0x32103210)
    return in_half(0, within_half >> shift).permute(in_half(1, within_half >> shift), which_half)
