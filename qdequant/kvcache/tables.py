"""A step as the bytes of a constant bank."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qdequant.kvcache.layout import FEW_ROWS, CacheLayout
from qdequant.kvcache.page_lists import Directories
from qdequant.kvcache.sequences import Growth
from qdequant.kvcache.spans import Splitter
from qdequant.structs import Struct, pointer

BANK_BYTES = 1 << 16

_HEADER = Struct(
    "Header",
    spill=pointer("const unsigned char"),  # a copy of all the tables, if they pass the bank's end
    rows=np.uint32,  # without padding
    entries=np.uint32,
    prefills=np.uint32,
    prefills_at=np.uint32,  # like every `_at`, a byte offset in the tables
)

# One for each group of layers, after the header.
_SECTION = Struct(
    "Section",
    overflow=pointer("unsigned char"),  # the pages past the pool's
    spans=np.uint32,
    spans_at=np.uint32,
    entries_at=np.uint32,
)

# One of the parts into which attention cuts the positions of an entry with few rows.
_SPAN = Struct("Span", entry=np.uint16, part=np.uint8, parts=np.uint8)

# One sequence's part in the step.
_ENTRY = Struct(
    "Entry",
    first_row=np.uint32,
    rows=np.uint32,
    length=np.uint32,  # with those rows
    recent_start=np.uint32,  # in a step with drafts, that of the first row
    slot=np.uint32,
    directory_at=np.int32,
    uncentered_bit=np.uint32,
)

# An entry with many rows, and the rows of all earlier prefills.
_PREFILL = Struct("Prefill", entry=np.uint32, rows_before=np.uint32)

RECORDS = (_HEADER, _SECTION, _SPAN, _ENTRY, _PREFILL)


class StepCounts(NamedTuple):
    """All that launches know of a step. It follows from the row counts alone, so a graph can be replayed."""

    rows: int
    short_entries: int
    """The number of sequences with few rows, and of rows of padding."""
    short_rows: int
    """The most rows that a short entry has."""
    prefills: int
    prefill_rows: int
    """The rows of all prefills together."""
    is_padded: bool = False
    """Whether these numbers are only upper bounds, so that one graph serves many steps of a `Model`.

    Only entries of one row, or of one row and its drafts, are short then, and they never see their own rows
    unquantized. That leaves few kernels.
    """
    has_short_context: bool = False
    """Whether its prefills see only a few hundred positions. It chooses a kernel, which is right for any length."""
    drafts: int = 0
    """The most unverified rows that an entry has."""
    blocks_per_head: int = 1
    """The blocks that a span is expected to take for each K/V head. The more they are, the fewer spans fill the GPU."""

    @classmethod
    def of(cls, counts: list[int], padding: int) -> "StepCounts":
        if (rows := sum(counts)) == len(counts):  # plain decoding, where `plan`'s own time matters most
            return cls(rows + padding, rows + padding, 1, 0, 0)
        short = [count for count in counts if count <= FEW_ROWS]
        longest = max(short, default=1)
        return cls(rows + padding, len(short) + padding, longest, len(counts) - len(short), rows - sum(short))


class Tables:
    """Encodes a step as a header, sections and prefills; and then for each group its spans, entries and directories."""

    def __init__(self, layout: CacheLayout, multiprocessors: int) -> None:
        self._groups = layout.groups
        self._splitter = functools.cache(functools.partial(Splitter, multiprocessors))
        self._directories = [Directories.of(0, [])] * len(layout.groups)

    def encode(self, growth: Growth, overflow: Sequence[int], step: StepCounts) -> bytearray:
        """The tables for sequences that have just grown, with `spill` at 0. `overflow` has each group's address."""
        counts, few_rows = [count for _, count in growth], step.short_rows if step.is_padded else FEW_ROWS
        rows, prefills, prefill_rows = sum(counts), [], 0
        for i in [i for i, count in enumerate(counts) if count > few_rows] if rows > len(counts) else ():
            prefills.append(_PREFILL.packer.pack(i, prefill_rows))
            prefill_rows += counts[i]
        prefills_at = _HEADER.size + len(self._groups) * _SECTION.size
        tables = bytearray(prefills_at) + b"".join(prefills)
        _HEADER.packer.pack_into(tables, 0, 0, rows, len(growth), len(prefills), prefills_at)
        for group, address in enumerate(overflow):
            spans_at, spans = len(tables), self._spans(group, growth, few_rows, step.blocks_per_head)
            tables += b"".join(spans)
            section_at = _HEADER.size + group * _SECTION.size
            _SECTION.packer.pack_into(tables, section_at, address, len(spans), spans_at, len(tables))
            tables += self._entries(group, growth, len(tables))
        return tables

    def _spans(self, group: int, growth: Growth, few_rows: int, blocks_per_head: int) -> list[bytes]:
        seen = {i: state.length for i, (state, count) in enumerate(growth) if count <= few_rows}
        if window := self._groups[group].window:
            seen = {i: min(length, window) for i, length in seen.items()}
        splitter = self._splitter(self._groups[group].kv_heads * blocks_per_head)
        return list(itertools.starmap(_SPAN.packer.pack, splitter.split(seen)))

    def _entries(self, group: int, growth: Growth, start: int) -> bytes:
        pages = start + len(growth) * _ENTRY.size, [state.pages[group] for state, _ in growth]
        if self._directories[group][:2] != pages:  # in most steps no sequence gains a page
            self._directories[group] = Directories.of(*pages)
        directories, pack, entries, row = self._directories[group], _ENTRY.packer.pack, [], 0
        for (state, count), place in zip(growth, directories.places, strict=True):
            entries.append(
                pack(row, count, state.length, state.recent_start, state.slot, place, state.marks_uncentered)
            )
            row += count
        return b"".join([*entries, directories.data])


def point_to_spill(tables: bytearray, address: int) -> None:
    _HEADER.packer.pack_into(tables, 0, address, *_HEADER.packer.unpack_from(tables)[1:])
