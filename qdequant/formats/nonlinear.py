"""Types whose 4-bit codes pick from sixteen unevenly spaced integers."""

from collections.abc import Sequence

from gguf import quants

from qdequant.formats.description import INT8_ZERO, Codes, block_format
from qdequant.formats.fields import Block
from qdequant.formats.plain import e4m3_magnitude
from qdequant.ptx import Float, Index, Int

_FP4_ZERO = 16


@block_format(32, d=2, qs=16)
def iq4_nl(block: Block, at: Index) -> Codes:
    return _pick(block, at, quants.IQ4_NL.kvalues, INT8_ZERO, block.d.f16(), span=16)


@block_format(256, d=2, scales_h=2, scales_l=4, qs=128)
def iq4_xs(block: Block, at: Index) -> Codes:
    group = at // 32
    scale = block.scales_h.u16().bits((group * 2).value, 2) * 16 + block.scales_l.u32().bits((group * 4).value, 4) - 32
    return _pick(block, at, quants.IQ4_NL.kvalues, INT8_ZERO, block.d.f16() * scale.to_float(), span=16)


@block_format(32, e=1, qs=16)
def mxfp4(block: Block, at: Index) -> Codes:
    """The integers are twice the e2m1 values, so the scale is 2^(e - 128): a subnormal for the two smallest."""
    e = block.e.u8()
    scale = (e < 2).select(e + 1 << 21, e - 1 << 23)
    return _pick(block, at, quants.MXFP4.kvalues, _FP4_ZERO, scale.as_float(), span=16)


@block_format(64, d=4, qs=32)
def nvfp4(block: Block, at: Index) -> Codes:
    """Scales are unsigned e4m3, halved as in MXFP4. The pattern 0x7F stands for zero."""
    d = block.d.u8(at // 16)
    scale = (~d.equals(0x7F)).select(e4m3_magnitude(d) * 0.5, 0)
    return _pick(block, at, quants.NVFP4.kvalues, _FP4_ZERO, scale, span=8)


def _pick(block: Block, at: Index, integers: Sequence[int], zero: int, scale: Float, span: int) -> Codes:
    """Looks up all eight nibbles of a word with byte permutes, then keeps the low or the high ones."""
    table = bytes(integer + zero for integer in integers)
    quarters = [block.code.value(Int, int.from_bytes(table[i : i + 4], "little")) for i in range(0, 16, 4)]
    word, plane = block.qs.plane_word(at, bits=4, span=span)
    within_eight = word & 0x77777777
    which_eight = word >> 1 & 0x44444444 | 0x32103210

    def look_up(shift: int) -> Int:
        first = quarters[0].permute(quarters[1], within_eight >> shift)
        second = quarters[2].permute(quarters[3], within_eight >> shift)
        return first.permute(second, which_eight >> shift)

    return Codes(look_up(0).permute(look_up(16), (plane * 0x1111 + 0x6420).value), scale, zero)
