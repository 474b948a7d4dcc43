"""The ways in which ggml packs numbers into the fields of a block."""

from qdequant.ptx import Float, Index, Int, Memory

EACH_BYTE = 0x01010101
_NIBBLE_TO_TOP_BITS = 0x10204080
_START = Index()


class BlockField:
    def __init__(self, memory: Memory, start: Index) -> None:
        self._memory = memory
        self._start = start

    def u8(self, offset: Index = _START) -> Int:
        return self._read(offset, 1)

    def u16(self, offset: Index = _START) -> Int:
        return self._read(offset, 2)

    def u32(self, offset: Index | int = _START) -> Int:
        """The word at `offset`, which is in bytes, as for the other reads."""
        return self._read(_START + offset, 4)

    def f16(self) -> Float:
        return self.u16().f16_to_float()

    def item(self, number: Index, bits: int) -> Int:
        """One of a row of `bits`-bit integers, lowest first in each byte."""
        return self.u8(number * bits // 8).bits((number * bits % 8).value, bits)

    def planes(self, at: Index, bits: int, span: int, to_bit: int = 0) -> Int:
        """Items `at` to `at + 3`, one to a byte, shifted left by `to_bit`.

        Items fill the lowest `bits` bits of `span` bytes, then the next bits of the same bytes, and so on.
        """
        word, plane = self.plane_word(at, bits, span)
        turn = (plane * bits + -to_bit % 32).value
        turned = word.funnel(word, turn % 32 if isinstance(turn, int) else turn)
        items = turned & ((1 << bits) - 1 << to_bit) * EACH_BYTE
        return items if to_bit else word.note_as_origin(items, turn, bits, in_each_byte=True)

    def plane_item(self, at: Index, bits: int, span: int) -> Int:
        """One item of `planes`, in a field of `span` bytes."""
        if self._memory.serves_many:
            return self.planes(at // 4 * 4, bits, span).byte((at % 4).value)
        return self.u8(at % span).bits((at // span * bits).value, bits)

    def plane_word(self, at: Index, bits: int, span: int) -> tuple[Int, Index]:
        """The word that `planes` takes its items from, and which of its planes they are."""
        planes = 8 // bits
        return self.u32(at // (span * planes) * span + at % span), at // span % planes

    def _read(self, offset: Index, size: int) -> Int:
        return self._memory.read(self._start, offset, size)


class CodeBook:
    """Expands what a block stores for a run of values: the number of an entry, and the run's signs."""

    def __init__(self, memory: Memory) -> None:
        self.code = memory.code
        self._bytes = BlockField(memory, _START)

    def u32(self, offset: int) -> Int:
        return self._bytes.u32(offset)

    def look_up(self, entry: Int, entry_bytes: int, at: Index) -> Int:
        """The word of an entry that holds value `at`."""
        return self._bytes.u32(Index(entry, 0xFFFF) * entry_bytes + at % entry_bytes)

    def signs(self, stored: Int, count: int, at: Index) -> Int:
        """The signs of values `at` to `at + 3`, each in a byte's top bit, from the `count` that their run stores.

        A run has eight values. With seven signs, the eighth makes the number of minuses even.
        """
        first, last = (stored & 0xF, stored >> 4) if count == 8 else (stored, stored.popcount() * 128 + stored >> 4)
        return (at % 8).choose(first, last) * _NIBBLE_TO_TOP_BITS  # up to three more bits above them do no harm

    def top_bits(self, signs: Int) -> Int:
        """What `signs` gave, with zeros in all other bits."""
        return signs & 0x80 * EACH_BYTE


class Block:
    """One block's fields, as attributes with ggml's names."""

    def __init__(
        self, memory: Memory, start: Index, offsets: dict[str, int], code_book: CodeBook, signs_per_run: int
    ) -> None:
        self._memory = memory
        self._start = start
        self._signs_per_run = signs_per_run
        self.code = memory.code
        self._offsets = offsets
        self.code_book = code_book

    def __getattr__(self, name: str) -> BlockField:
        return BlockField(self._memory, self._start + self._offsets[name])

    def expand_signs(self, stored: Int, at: Index) -> Int:
        return self.code_book.signs(stored, self._signs_per_run, at)


def spread_bits(nibble: Int) -> Int:
    """Moves bit i of four to the bottom of byte i."""
    return nibble * 0x00204081 & EACH_BYTE


def spread_pairs(byte: Int) -> Int:
    """Moves pair i of its bits to the bottom of byte i. One product would have carries."""
    return (byte * 0x00001001 | byte * 0x00040040) & 3 * EACH_BYTE


def joined_bytes(low: Int, high: Int, number: Index) -> Int:
    """Byte `number` of `low`, with that of `high` above it. All of `high`'s bytes are under 128."""
    joined = low.permute(high, (number * 0x11 + 0xCC40).value)
    if number.register is not None:
        return joined
    # A table's offset can be had from a word of two, which spares an instruction for every other one.
    with_neighbour = low.permute(high, number.constant // 2 * 0x2222 + 0x5140)
    return with_neighbour.note_as_origin(joined, number.constant % 2 * 16, 16)
