"""Blocks of 256 whose groups of 16 or 32 have small integer scales of their own."""

from qdequant.formats.description import Codes, Factors, Minimum, block_format
from qdequant.formats.fields import Block
from qdequant.ptx import Index, Int


@block_format(256, per_scale=16, scales=16, qs=64, d=2, dmin=2)
def q2_k(block: Block, at: Index) -> Codes:
    group = block.scales.u8(at // 16)
    return _with_minimum(block, block.qs.planes(at, bits=2, span=32), group & 0xF, group >> 4)


@block_format(256, per_scale=16, hmask=32, qs=64, scales_l=8, scales_h=4, d=2)
def q3_k(block: Block, at: Index) -> Codes:
    group = at // 16
    low, high = block.scales_l.plane_item(group, bits=4, span=8), block.scales_h.plane_item(group, bits=2, span=4)
    scale = high * 16 + low - 32
    codes = block.qs.planes(at, bits=2, span=32) | block.hmask.planes(at, bits=1, span=32, to_bit=2)
    return Codes.from_factors(codes, block.d.f16(), scale, zero=4)


@block_format(256, per_scale=32, d=2, dmin=2, scales=12, qs=128)
def q4_k(block: Block, at: Index) -> Codes:
    return _with_minimum(block, block.qs.planes(at, bits=4, span=32), *_six_bit_pair(block, at // 32))


@block_format(256, per_scale=32, d=2, dmin=2, scales=12, qh=32, qs=128)
def q5_k(block: Block, at: Index) -> Codes:
    codes = block.qs.planes(at, bits=4, span=32) | block.qh.planes(at, bits=1, span=32, to_bit=4)
    return _with_minimum(block, codes, *_six_bit_pair(block, at // 32))


@block_format(256, per_scale=16, ql=128, qh=64, scales=16, d=2)
def q6_k(block: Block, at: Index) -> Codes:
    codes = block.ql.planes(at, bits=4, span=64) | block.qh.planes(at, bits=2, span=32, to_bit=4)
    return Codes.from_factors(codes, block.d.f16(), block.scales.u8(at // 16).sign_extend(8), zero=32)


@block_format(256, d=4, qs=256, bsums=32)
def q8_k(block: Block, at: Index) -> Codes:
    return Codes.from_int8(block.qs.u32(at), block.d.u32().as_float())


def _with_minimum(block: Block, codes: Int, scale: Int, minimum: Int) -> Codes:
    whole_scale, offset = block.d.f16() * scale.to_float(), -block.dmin.f16() * minimum.to_float()
    factors = Factors(block.d.f16(), scale, Minimum(block.dmin.f16(), minimum))
    return Codes(codes, whole_scale, offset=offset, factors=factors)


def _six_bit_pair(block: Block, group: Index) -> tuple[Int, Int]:
    """A group's scale and minimum. For i in 0 to 3, byte i of each word of `scales` holds:

    word 0:  top 2 bits of scale i+4    | scale i
    word 1:  top 2 bits of minimum i+4  | minimum i
    word 2:  low 4 bits of minimum i+4  | low 4 bits of scale i+4
    """
    scales, minimums, lows = (block.scales.u32(offset) for offset in (0, 4, 8))

    def unpack(word: Int, low: Int) -> Int:
        four = (group // 4).choose(word & 0x3F3F3F3F, word >> 2 & 0x30303030 | low & 0x0F0F0F0F)
        return four.byte((group % 4).value)

    return unpack(scales, lows), unpack(minimums, lows >> 4)
