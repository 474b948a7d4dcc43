"""Uses of a bit field that go straight to the word that it came from. ptxas then drops the field's own instructions."""

from qdequant.ptx.values import Int, Origin

BOTH_HALVES = 0x00010001
"""The factor that copies a word's low half to its high one."""


def table_offset(row: Int, pitch: int, column: Int) -> Int:
    """`row * pitch + column`, where `pitch` is a power of two under 256, and `column` is less. Needs sm_61."""
    if (origin := _first_origin(row)) is None:
        return row * pitch + column
    word, start, width, _ = origin
    if width == 8 and start % 8 == 0:
        return row.code.compute(Int, "dp4a.u32.u32", f"{word}, {pitch << start:#x}, {column}")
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


def _first_origin(field: Int) -> Origin | None:
    """Looks through fields of fields."""
    own = field.code.origins.get(field.name)
    if own is None or own.in_each_byte:
        return None
    outer = _first_origin(own.word)
    if outer is None or own.start + own.width > outer.width:
        return own
    return own._replace(word=outer.word, start=outer.start + own.start)
