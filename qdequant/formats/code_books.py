"""Types that store each run of 4 or 8 values as the number of an entry in a code book."""

from typing import Any

import numpy as np
import numpy.typing as npt
from gguf import quants

from qdequant.formats.description import Codes, block_format
from qdequant.formats.fields import EACH_BYTE, Block, joined_bytes, spread_bits, spread_pairs
from qdequant.ptx import Float, Index, Int

_IQ1_ZERO = 9


def _book(quant: Any, factor: int = 1, zero: int = 0) -> npt.NDArray[np.uint8]:
    quant.init_grid()
    return np.asarray(quant.grid.reshape(quant.grid_shape) * factor + zero, np.uint8)


_IQ1_BOOK = _book(quants.IQ1_S, factor=8, zero=_IQ1_ZERO + 1)


@block_format(256, _book(quants.IQ2_XXS), per_scale=32, signs_per_run=7, d=2, qs=64)
def iq2_xxs(block: Block, at: Index) -> Codes:
    """Per 32 values: four entry numbers, then a word of signs and a scale."""
    group = at // 32 * 8
    magnitudes = block.code_book.look_up(block.qs.u8(group + at // 8 % 4), 8, at)
    return _with_sign_word(block, at, magnitudes, block.qs.u32(group + 4), unit=1 / 8)


@block_format(256, _book(quants.IQ2_XS), per_scale=16, signs_per_run=7, d=2, qs=64, scales=8)
def iq2_xs(block: Block, at: Index) -> Codes:
    run = block.qs.u16(at // 8 * 2)
    magnitudes, signs = block.code_book.look_up(run.bits(0, 9), 8, at), block.expand_signs(run.bits(9, 7), at)
    return _scaled(magnitudes, block.d.f16() * (1 / 8), block.scales.item(at // 16, bits=4), signs)


@block_format(256, _book(quants.IQ2_S), per_scale=16, signs_per_run=8, d=2, qs=32, signs=32, qh=8, scales=8)
def iq2_s(block: Block, at: Index) -> Codes:
    run = at // 8
    entry = joined_bytes(block.qs.u32(run // 4 * 4), spread_pairs(block.qh.u8(run // 4)), run % 4)
    magnitudes, signs = block.code_book.look_up(entry, 8, at), block.expand_signs(block.signs.u8(run), at)
    return _scaled(magnitudes, block.d.f16() * (1 / 8), block.scales.item(at // 16, bits=4), signs)


@block_format(256, _book(quants.IQ3_XXS), per_scale=32, signs_per_run=7, d=2, qs=64, scales_and_signs=32)
def iq3_xxs(block: Block, at: Index) -> Codes:
    magnitudes = block.code_book.look_up(block.qs.u8(at // 4), 4, at)
    return _with_sign_word(block, at, magnitudes, block.scales_and_signs.u32(at // 32 * 4), unit=1 / 4)


@block_format(256, _book(quants.IQ3_S), per_scale=32, signs_per_run=8, d=2, qs=64, qh=8, signs=32, scales=4)
def iq3_s(block: Block, at: Index) -> Codes:
    ninth_bits = spread_bits(block.qh.item(at // 16, bits=4))
    entry = joined_bytes(block.qs.u32(at // 16 * 4), ninth_bits, at // 4 % 4)
    magnitudes, signs = block.code_book.look_up(entry, 4, at), block.expand_signs(block.signs.u8(at // 8), at)
    return _scaled(magnitudes, block.d.f16(), block.scales.item(at // 32, bits=4), signs)


@block_format(256, _IQ1_BOOK, per_scale=32, d=2, qs=32, qh=16)
def iq1_s(block: Block, at: Index) -> Codes:
    """Per 32 values, `qh` has the top 3 bits of four entry numbers, a 3-bit scale and the shift's sign."""
    group = block.qh.u16(at // 32 * 2)
    entry = group.bits((at // 8 % 4 * 3).value, 3) * 256 + block.qs.u8(at // 8)
    return _shifted(block.code_book.look_up(entry, 8, at), group >> 15, block.d.f16(), group.bits(12, 3))


@block_format(256, _IQ1_BOOK, per_scale=16, qs=32, qh=16, scales=8)
def iq1_m(block: Block, at: Index) -> Codes:
    """Each 16 bits of `scales` hold four 3-bit scales, and on top a nibble of `d`."""
    run = block.qh.item(at // 8, bits=4)
    entry = (run & 7) * 256 + block.qs.u8(at // 8)
    low, high = block.scales.u32(0), block.scales.u32(4)
    nibbles = low.permute(high, 0x7531) & 0xF0F0F0F0
    d = (nibbles >> 4 | nibbles >> 8).permute(0, 0x4420).f16_to_float()
    scale = (at // 128).choose(low, high).bits((at // 64 % 2 * 16 + at // 16 % 4 * 3).value, 3)
    return _shifted(block.code_book.look_up(entry, 8, at), run >> 3, d, scale)


def _scaled(codes: Int, d: Float, scale: Int, signs: Int | None = None, zero: int = 0) -> Codes:
    """Codes whose stored `scale` stands for an odd multiple of `d`."""
    return Codes.from_factors(codes, d, scale * 2 + 1, zero, signs)


def _with_sign_word(block: Block, at: Index, magnitudes: Int, word: Int, unit: float) -> Codes:
    """Codes whose `word` serves 32 values: four times seven signs, then a 4-bit scale."""
    signs = block.expand_signs(word.bits((at // 8 % 4 * 7).value, 7), at)
    return _scaled(magnitudes, block.d.f16() * unit, word >> 28, signs)


def _shifted(entry: Int, is_downward: Int, d: Float, scale: Int) -> Codes:
    """IQ1 values are -1, 0 or 1, moved up or down by an eighth. Codes count eighths, and the book has them moved up."""
    return _scaled(is_downward * (-2 * EACH_BYTE) + entry, d * (1 / 8), scale, zero=_IQ1_ZERO)
