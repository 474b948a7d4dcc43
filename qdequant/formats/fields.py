"""The ways in which ggml packs numbers into the fields of a block."""

from qdequant.ptx import Float, Index, Int, Memory

EACH_BYTE = 0x01010101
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
        return word.funnel(word, turn % 32 if isinstance(turn, int) else turn) & ((1 << bits) - 1 << to_bit) * EACH_BYTE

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


class Block:
    """One block's fields, as attributes with ggml's names."""

    def __init__(self, memory: Memory, start: Index, offsets: dict[str, int], code_book: Memory | None) -> None:
        self._memory = memory
        self._start = start
        self.code = memory.code
        self._offsets = offsets
        self._code_book = code_book

    def __getattr__(self, name: str) -> BlockField:
        return BlockField(self._memory, self._start + self._offsets[name])

    @property
    def code_book(self) -> BlockField:
        assert self._code_book is not None
        return BlockField(self._code_book, _START)

    def look_up(self, entry: Int, entry_bytes: int, at: Index) -> Int:
        """The word of a code-book entry that holds value `at`."""
        return self.code_book.u32(Index(entry, 0xFFFF) * entry_bytes + at % entry_bytes)


def spread_bits(nibble: Int) -> Int:
    """Moves bit i of four to the bottom of byte i."""
    return nibble * 0x00204081 & EACH_BYTE
