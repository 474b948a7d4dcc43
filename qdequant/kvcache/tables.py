"""A step as the bytes of a constant bank. kernels/tables.cuh declares the same records."""

import struct
from dataclasses import dataclass

from qdequant.kvcache.allocator import Growth
from qdequant.kvcache.layout import Layout

BANK_BYTES = 1 << 16
FEW_ROWS = 8
"""An entry with more rows than this is a prompt."""
MAX_PARTS = 64
"""Into how many parts attention may cut one entry's positions."""

_HEADER = struct.Struct("<2Q11I4x")
_ENTRY = struct.Struct("<3I2H")
_SPAN = struct.Struct("<H2B")
_PAIR = struct.Struct("<2I")  # a Prompt or a Layer
_PAGE_ID_BYTES = 2


@dataclass(frozen=True)
class Step:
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
        short = [count for count in counts if count <= FEW_ROWS]
        rows = sum(counts)
        return cls(
            rows + padding, len(short) + padding, max(short, default=1), len(counts) - len(short), rows - sum(short)
        )


class Tables:
    """The bank holds a header, spans, entries, prompts, layers and page ids, in that order."""

    def __init__(self, layout: Layout, span_budget: int) -> None:
        self._layout = layout
        self._span_budget = span_budget
        self._layers = b"".join(_PAIR.pack(*before) for before in layout.bytes_before[:-1])

    def check_fit(self, growth: Growth, step: Step) -> None:
        """Raises if the step's tables would not fit, once its sequences have grown."""
        size = self._layout.page_size
        pages = sum([(state.length + count + size - 1) // size for state, count in growth]) if self._layout.paged else 0
        spans = len(growth) - step.prompts + self._span_budget
        needed = self._offsets(spans, len(growth), step.prompts)[-1] + pages * _PAGE_ID_BYTES
        if needed >= BANK_BYTES:
            raise ValueError(
                f"the tables of a step must fit in {BANK_BYTES} bytes of constant memory, and {len(growth)} sequences "
                f"with {pages} pages need {needed}: raise page_size, or plan fewer sequences at a time"
            )

    def encode(self, growth: Growth) -> bytes:
        """The bank for sequences that have just grown."""
        layout = self._layout
        spans = self._cut_into_spans(growth)
        long = [index for index, (_, count) in enumerate(growth) if count > FEW_ROWS]
        entries_at, prompts_at, layers_at, pages_at = self._offsets(len(spans), len(growth), len(long))

        entries, rows = [], 0
        for state, count in growth:
            entries.append(_ENTRY.pack(rows, state.length, state.recent_start, state.slot, pages_at))
            rows += count
            pages_at += len(state.pages) * _PAGE_ID_BYTES
        entries.append(_ENTRY.pack(rows, 0, 0, 0, 0))

        prompts, rows_before = [], 0
        for index in long:
            prompts.append(_PAIR.pack(entries_at + index * _ENTRY.size, rows_before))
            rows_before += growth[index][1]

        header = _HEADER.pack(
            *(layout.page_bytes, layout.ring_bytes, layout.stored_page_size.bit_length() - 1, layout.ring_size),
            *(layout.pages_per_slot, layout.kv_heads, rows, len(spans), len(growth), len(prompts)),
            *(entries_at, prompts_at, layers_at),
        )
        packed_spans = [_SPAN.pack(entries_at + index * _ENTRY.size, part, parts) for index, part, parts in spans]
        return b"".join([header, *packed_spans, *entries, *prompts, self._layers, *[s.pages for s, _ in growth]])

    def _offsets(self, spans: int, entries: int, prompts: int) -> tuple[int, int, int, int]:
        entries_at = _HEADER.size + spans * _SPAN.size
        prompts_at = entries_at + (entries + 1) * _ENTRY.size
        layers_at = prompts_at + prompts * _PAIR.size
        return entries_at, prompts_at, layers_at, layers_at + len(self._layers)

    def _cut_into_spans(self, growth: Growth) -> list[tuple[int, int, int]]:
        """(entry, part, parts): each entry with few rows gets its share of the budget, by length, and at least one.

        The longest come first. They then start first, and the spans that need merging all lie within the budget.
        """
        lengths = {index: state.length for index, (state, count) in enumerate(growth) if count <= FEW_ROWS}
        total, budget = sum(lengths.values()), self._span_budget
        spans = []
        for index in sorted(lengths, key=lengths.__getitem__, reverse=True):
            parts = lengths[index] * budget // total
            if parts <= 1:
                spans.append((index, 0, 1))
            else:
                parts = min(parts, MAX_PARTS)
                spans += [(index, part, parts) for part in range(parts)]
        return spans
