"""Reads bytes at any offset with the widest loads that the known alignment allows."""

from qdequant.ptx.index import Index
from qdequant.ptx.values import Int, Long

WORD_BYTES = 4
VECTOR_BYTES = 16


class Memory:
    """Bytes that do not change, at `base`. Their start and their length are multiples of `alignment`."""

    serves_many = False
    """Whether its reader wants many neighbours, and so does best with whole words."""

    def __init__(self, space: str, base: Int | Long, alignment: int) -> None:
        self.code = base.code
        self._space = space
        self._base = base
        self._alignment = min(alignment, VECTOR_BYTES)

    def read(self, start: Index, offset: Index, size: int) -> Int:
        """The 1, 2 or 4 bytes at `offset` in the field that begins at `start`, zero-extended."""
        at = start + offset
        address, alignment = self._locate(at)
        if alignment < WORD_BYTES:
            return self._read_in_pieces(address, at.constant, size, alignment)
        skew = at.constant % WORD_BYTES
        low = self._word(address, at.constant - skew, alignment)
        if skew + size > WORD_BYTES:
            return _extract(
                low.funnel(self._word(address, at.constant - skew + WORD_BYTES, alignment), 8 * skew), 0, size
            )
        return _extract(low, skew, size)

    def _locate(self, at: Index) -> tuple[Int | Long, int]:
        """The address of the part of `at` that is known only at run time, and its alignment."""
        alignment = min(self._alignment, at.alignment)
        if at.register is None:
            return self._base, alignment
        if isinstance(self._base, Long):
            return self._base + at.register.widen(), alignment
        return self._base + at.register, alignment

    def _word(self, address: Int | Long, offset: int, alignment: int) -> Int:
        """Loads all of the aligned vector around the word, which the reads of its neighbours then share."""
        return self._load(address, offset - offset % alignment, alignment)[offset % alignment // WORD_BYTES]

    def _load(self, address: Int | Long, offset: int, size: int) -> tuple[Int, ...]:
        return self.code.load(self._space, address, offset, size, is_fixed=True)

    def _read_in_pieces(self, address: Int | Long, offset: int, size: int, alignment: int) -> Int:
        if size == 1 or (size == alignment and offset % size == 0):
            return self._load(address, offset, size)[0]
        half = size // 2
        low, high = (self._read_in_pieces(address, offset + at, half, alignment) for at in (0, half))
        return high * (1 << 8 * half) + low


class UnalignedSharedMemory(Memory):
    """Shifts whole words into place, for readers that want many neighbours. May read 7 bytes past the end."""

    serves_many = True

    def __init__(self, base: Int, alignment: int, start: int = 0, stage: Int | int = 0) -> None:
        """The bytes begin `start + stage` past `base`. Both are whole vectors, so all else depends on `base` alone."""
        super().__init__("shared", base, alignment)
        self._start, self._stage = start, stage

    def _load(self, address: Int | Long, offset: int, size: int) -> tuple[Int, ...]:
        assert isinstance(address, Int)
        return super()._load(address + self._stage, self._start + offset, size)

    def read(self, start: Index, offset: Index, size: int) -> Int:
        at = start + offset
        address, alignment = self._locate(at)
        is_lone_half = size == alignment == 2 and offset.register is None
        if alignment >= WORD_BYTES or is_lone_half:
            return super().read(start, offset, size)
        # Where lanes are only one or two bytes apart, the rest of a word is of no use to a lane.
        if offset.alignment == size == 1:
            return super().read(start, offset, size)
        if offset.alignment == alignment == 2 and at.constant % 2 + size <= 2:
            (half,) = self._load(address, at.constant - at.constant % 2, 2)
            return half if size == 2 else half.byte(at.constant % 2)
        assert isinstance(address, Int)
        # Words are counted from the field's start, so that none of its items lies across two.
        address += start.constant % WORD_BYTES
        skew = offset.constant % WORD_BYTES
        first = at.constant - start.constant % WORD_BYTES - skew
        low, high = (self._word(address & 0xFFFFFFFC, first + step, WORD_BYTES) for step in (0, WORD_BYTES))
        return _extract(low.funnel(high, address * 8), skew, size)


def _extract(word: Int, start: int, size: int) -> Int:
    if size == WORD_BYTES:
        return word
    return word.byte(start) if size == 1 else word.note_as_origin(word.permute(0, 0x4410 + 0x11 * start), 8 * start, 16)
