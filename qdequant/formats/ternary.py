"""Types whose values are -d, 0 and d."""

from qdequant.formats.description import Codes, block_format
from qdequant.formats.fields import Block
from qdequant.ptx import Index, Int

_EVEN_BYTES = 0x00FF00FF


@block_format(256, qs=52, d=2)
def tq1_0(block: Block, at: Index) -> Codes:
    """Each byte is a base-3 fraction. Values run through the digits of 32 bytes, then of 16, then of the last 4."""
    position = block.code.value(Int, str(at.value))
    in_first, in_second = position < 160, position < 240
    offset = in_first.select(position % 32, in_second.select(position % 16 + 32, 48))
    digit = in_first.select(position // 32, in_second.select((position - 160) // 16, (position - 240) // 4))
    power_of_three = block.code.value(Int, 0x1B090301).permute(81, digit | 0x5550)
    word = block.qs.u32(Index(offset, 0b111100))
    # Earlier digits overflow the byte; tripling what is left carries the wanted one into the byte above.
    even, odd = (((half & _EVEN_BYTES) * power_of_three & _EVEN_BYTES) * 3 for half in (word, word >> 8))
    return Codes(even.permute(odd, 0x7351), block.d.f16(), zero=1)


@block_format(256, qs=64, d=2)
def tq2_0(block: Block, at: Index) -> Codes:
    return Codes(block.qs.planes(at, bits=2, span=32), block.d.f16(), zero=1)
