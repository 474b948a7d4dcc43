"""Uses of a bit field that go straight to the word that it came from. ptxas then drops the field's own instructions."""

from typing import NamedTuple

from qdequant.ptx.values import Int, Origin

BOTH_HALVES = 0x00010001
"""The factor that copies a word's low half to its high one."""


class Multiple(NamedTuple):
    word: Int
    factor: int


def table_offset(row: Int, pitch: int, column: Int) -> Int:
    """`row * pitch + column`, where `pitch` is a power of two under 256, and `column` is less. Needs sm_61."""
    if (origin := _first_origin(row)) is None:
        return row * pitch + column
    word, start, width, _ = origin
    if width == 8 and start % 8 == 0:
        return row.code.compute(Int, "dp4a.u32.u32", f"{word}, {pitch << start:#x}, {column}")
    if _is_from_a_half(row):
        (half, bit_in_half), (byte, bit_in_byte) = divmod(start, 16), divmod(start, 8)
        # One mask serves the same field of the word's other half too.
        fields = word if width == 16 else word & (((1 << width) - 1) << bit_in_half) * BOTH_HALVES
        if bit_in_half == 0:
            return row.code.compute(Int, "dp2a.lo.u32.u32", f"{fields}, {pitch << (8 * half):#x}, {column}")
        if bit_in_byte + width <= 8 and (factor := pitch >> bit_in_byte):
            return row.code.compute(Int, "dp4a.u32.u32", f"{fields}, {factor << (8 * byte):#x}, {column}")
    shift = start - (pitch.bit_length() - 1)
    moved, mask = word >> shift if shift > 0 else word << -shift, ((1 << width) - 1) * pitch
    return (moved & mask) | column


def unshifted_byte_pairs(field: Int) -> tuple[list[Int], int] | None:
    """`field.byte_pairs()` times a power of two, and its exponent, if `field` is some bits of each byte of a word."""
    origin = field.code.origins.get(field.name)
    if origin is None or not origin.in_each_byte:
        return None
    mask = ((1 << origin.width) - 1 << origin.start) * BOTH_HALVES
    return [origin.word & mask, origin.word >> 8 & mask], origin.start


def at_top_of_bytes(field: Int, most_bits: int) -> Multiple:
    """Moves the number in each byte up by as many bits as it is known not to need."""
    origin = field.code.origins.get(field.name)
    if origin is None or not origin.in_each_byte:
        return Multiple(field << (8 - most_bits), 1 << (8 - most_bits))
    spare = 8 - origin.width
    top_bits = (((1 << origin.width) - 1) << spare) * 0x01010101
    return Multiple((origin.word << (spare - origin.start)) & top_bits, 1 << spare)


def _is_from_a_half(field: Int) -> bool:
    """Whether it is one of two 16-bit items in a word, or some bits of one."""
    origin = field.code.origins.get(field.name)
    return origin is not None and ((origin.width, origin.start % 16) == (16, 0) or _is_from_a_half(origin.word))


def _first_origin(field: Int) -> Origin | None:
    """Looks through fields of fields."""
    own = field.code.origins.get(field.name)
    if own is None or own.in_each_byte:
        return None
    outer = _first_origin(own.word)
    if outer is None or own.start + own.width > outer.width:
        return own
    return own._replace(word=outer.word, start=outer.start + own.start)
