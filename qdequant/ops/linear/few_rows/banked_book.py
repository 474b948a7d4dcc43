"""A code book in shared memory, with so many copies that no two lanes meet in a bank, and a table of signs likewise.

A row spans all banks once, and repeats one entry. Each lane reads only its own copy, whichever row it looks up:

    row e           | entry e for lane 0 | entry e for lane 1 | ...     32 copies of 4 bytes, or 16 of 8
    row entries + s | signs s for lane 0 | signs s for lane 1 | ...     16 copies of 8 bytes, one to each value

A warp reads 8 bytes a lane in two halves, so lanes i and i + 16 can share a copy.
"""

from collections.abc import Sequence
from typing import NamedTuple

from qdequant.formats import QUAD, CodeBook, Format
from qdequant.ops import code_book
from qdequant.ops.linear.strip import lane
from qdequant.ptx import LANES, VECTOR_BYTES, WORD_BYTES, Index, Int, Memory, bit_fields

_ROW_BYTES = LANES * WORD_BYTES
_RUN_VALUES = 8


class _Table(NamedTuple):
    offset: int
    rows: int
    entry_bytes: int

    @property
    def end(self) -> int:
        return self.offset + self.rows * _ROW_BYTES


def nbytes(format: Format) -> int:
    """Zero for a format without signs, which has no such tables."""
    return _tables(format)[-1].end if format.signs_per_run else 0


class BankedBook(CodeBook):
    def __init__(self, format: Format, target: Int, threads: int) -> None:
        """Has the block's first `threads` write the tables at `target`, and wait for each other."""
        super().__init__(Memory("shared", target, VECTOR_BYTES))
        code, self._target, (self._book, self._signs) = self.code, target, _tables(format)
        self._columns = {table: (lane(code) * table.entry_bytes % _ROW_BYTES).kept() for table in _tables(format)}
        # The signs are written while all of the book's loads are on their way.
        entries, size, source = self._book.rows, self._book.entry_bytes, code_book.address(code)
        numbers = [code.special("tid.x") + first for first in range(0, entries, threads)]
        loaded = [code.load("global.nc", source + number.times(size), 0, size, number < entries) for number in numbers]
        self._write_signs(format.signs_per_run, threads)
        for number, words in zip(numbers, loaded, strict=True):
            with code.when(number < entries):
                self._write_row(self._book, number, words)
        code.emit(f"bar.sync 1, {threads}")

    def look_up(self, entry: Int, entry_bytes: int, at: Index) -> Int:
        return self._read(self._book, entry, at)

    def signs(self, stored: Int, count: int, at: Index) -> Int:
        return self._read(self._signs, stored, at)

    def top_bits(self, signs: Int) -> Int:
        return signs  # the table has no others

    def _read(self, table: _Table, row: Int, at: Index) -> Int:
        assert at.alignment >= _RUN_VALUES  # a lane decodes whole runs
        address = self._target + bit_fields.table_offset(row, _ROW_BYTES, self._columns[table])
        words = self.code.load("shared", address, table.offset, table.entry_bytes, is_fixed=True)
        return words[at.constant % table.entry_bytes // WORD_BYTES]

    def _write_signs(self, count: int, threads: int) -> None:
        code, plain = self.code, CodeBook(Memory("shared", self._target, VECTOR_BYTES))
        with code.count(code.special("tid.x"), code.value(Int, self._signs.rows), threads) as stored:
            words = [
                plain.top_bits(plain.signs(stored, count, Index(constant=at))) for at in range(0, _RUN_VALUES, QUAD)
            ]
            self._write_row(self._signs, stored, words)

    def _write_row(self, table: _Table, row: Int, words: Sequence[Int]) -> None:
        """Neighbouring lanes begin at different vectors, and so in different banks."""
        start, vector = self._target + table.offset + row * _ROW_BYTES, [*words] * (VECTOR_BYTES // table.entry_bytes)
        first = lane(self.code) * VECTOR_BYTES % _ROW_BYTES
        for at in range(0, _ROW_BYTES, VECTOR_BYTES):
            self.code.store("shared", start + (first ^ at), vector, VECTOR_BYTES)


def _tables(format: Format) -> tuple[_Table, _Table]:
    assert format.code_book is not None
    book = _Table(0, *format.code_book.shape)
    return book, _Table(book.end, 1 << format.signs_per_run, _RUN_VALUES)
