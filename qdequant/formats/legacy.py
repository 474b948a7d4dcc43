"""Types with one scale per block and evenly spaced codes."""

from qdequant.formats.description import Codes, block_format
from qdequant.formats.fields import Block, spread_bits
from qdequant.ptx import Index, Int


@block_format(128, d=2, qs=16)
def q1_0(block: Block, at: Index) -> Codes:
    return Codes(spread_bits(block.qs.item(at // 4, bits=4)) * 2, block.d.f16(), zero=1)


@block_format(64, d=2, qs=16)
def q2_0(block: Block, at: Index) -> Codes:
    nibble_per_half = block.qs.u8(at // 4) * 0x1001 & 0x000F000F
    pair_per_byte = nibble_per_half * 0x41 & 0x03030303
    return Codes(pair_per_byte, block.d.f16(), zero=1)


@block_format(32, d=2, qs=16)
def q4_0(block: Block, at: Index) -> Codes:
    return Codes(block.qs.planes(at, bits=4, span=16), block.d.f16(), zero=8)


@block_format(32, d=2, m=2, qs=16)
def q4_1(block: Block, at: Index) -> Codes:
    return Codes(block.qs.planes(at, bits=4, span=16), block.d.f16(), offset=block.m.f16())


@block_format(32, d=2, qh=4, qs=16)
def q5_0(block: Block, at: Index) -> Codes:
    return Codes(_five_bits(block, at), block.d.f16(), zero=16)


@block_format(32, d=2, m=2, qh=4, qs=16)
def q5_1(block: Block, at: Index) -> Codes:
    return Codes(_five_bits(block, at), block.d.f16(), offset=block.m.f16())


@block_format(32, d=2, qs=32)
def q8_0(block: Block, at: Index) -> Codes:
    return Codes.from_int8(block.qs.u32(at), block.d.f16())


@block_format(32, d=2, s=2, qs=32)
def q8_1(block: Block, at: Index) -> Codes:
    return Codes.from_int8(block.qs.u32(at), block.d.f16())


def _five_bits(block: Block, at: Index) -> Int:
    return spread_bits(block.qh.item(at // 4, bits=4)) * 16 + block.qs.planes(at, bits=4, span=16)
