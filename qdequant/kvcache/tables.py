"""A step as the bytes of a constant bank. kernels/tables.cuh declares the same records."""

import struct
from array import array
from typing import NamedTuple

from qdequant.kvcache.allocator import Growth
from qdequant.kvcache.layout import Layout
from qdequant.kvcache.spans import Splitter

BANK_BYTES = 1 << 16
FEW_ROWS = 8
"""An entry with more rows than this is a prompt."""

_HEADER = struct.Struct("<2Q11I4x")
_SPAN = struct.Struct("<H2B")
_ENTRY = struct.Struct("<3I2H")
_PAIR = struct.Struct("<2I")  # a Prompt or a Layer
_PAGE_ID_BYTES = 2


class Step(NamedTuple):
    """All that launches know of a step. It follows from the row counts alone, so a graph can be replayed."""

    rows: int
    short_entries: int
    """Those with few rows, padding included."""
    short_rows: int
    """The most that one of them has."""
    prompts: int
    prompt_rows: int
    """In all of them together."""

    @classmethod
    def of(cls, counts: list[int], padding: int) -> "Step":
        if (rows := sum(counts)) == len(counts):  # plain decoding, where `plan`'s own time matters most
            return cls(rows + padding, rows + padding, 1, 0, 0)
        short = [count for count in counts if count <= FEW_ROWS]
        longest = max(short, default=1)
        return cls(rows + padding, len(short) + padding, longest, len(counts) - len(short), rows - sum(short))


class Tables:
    """The bank holds a header, spans, entries, prompts, layers and page ids, in that order."""

    def __init__(self, layout: Layout, splitter: Splitter) -> None:
        self._layout = layout
        self._splitter = splitter
        self._layers = b"".join(_PAIR.pack(*before) for before in layout.bytes_before[:-1])

    def check_fit(self, growth: Growth, step: Step) -> None:
        """Raises if the step's tables would not fit, once its sequences have grown."""
        size, short = self._layout.page_size, len(growth) - step.prompts
        pages = sum([(state.length + count + size - 1) // size for state, count in growth]) if self._layout.paged else 0
        pages_at = self._offsets(short + self._splitter.budget(short), len(growth), step.prompts)[-1]
        if (needed := pages_at + pages * _PAGE_ID_BYTES) >= BANK_BYTES:
            raise ValueError(
                f"the tables of a step must fit in {BANK_BYTES} bytes of constant memory, and {len(growth)} sequences "
                f"with {pages} pages need {needed}: raise page_size, or plan fewer sequences at a time"
            )

    def encode(self, growth: Growth) -> bytes:
        """The bank for sequences that have just grown."""
        layout = self._layout
        short = {i * _ENTRY.size: state.length for i, (state, count) in enumerate(growth) if count <= FEW_ROWS}
        spans = self._splitter.split(short)
        entries_at, prompts_at, layers_at, pages_at = self._offsets(len(spans), len(growth), len(growth) - len(short))

        entries: list[bytes] = []
        prompts, page_ids, rows, prompt_rows = [], array("H"), 0, 0
        for state, count in growth:
            if count > FEW_ROWS:
                prompts.append(_PAIR.pack(entries_at + len(entries) * _ENTRY.size, prompt_rows))
                prompt_rows += count
            first_page_at = pages_at + len(page_ids) * _PAGE_ID_BYTES
            entries.append(_ENTRY.pack(rows, state.length, state.recent_start, state.slot, first_page_at))
            page_ids += state.pages
            rows += count
        entries.append(_ENTRY.pack(rows, 0, 0, 0, 0))

        header = _HEADER.pack(
            *(layout.page_bytes, layout.ring_bytes, layout.stored_page_size.bit_length() - 1, layout.ring_size),
            *(layout.pages_per_slot, layout.kv_heads, rows, len(spans), len(growth), len(prompts)),
            *(entries_at, prompts_at, layers_at),
        )
        packed_spans = [_SPAN.pack(entries_at + offset, part, parts) for offset, part, parts in spans]
        return b"".join([header, *packed_spans, *entries, *prompts, self._layers, page_ids])

    def _offsets(self, spans: int, entries: int, prompts: int) -> tuple[int, int, int, int]:
        entries_at = _HEADER.size + spans * _SPAN.size
        prompts_at = entries_at + (entries + 1) * _ENTRY.size
        layers_at = prompts_at + prompts * _PAIR.size
        return entries_at, prompts_at, layers_at, layers_at + len(self._layers)
