"""A step as the bytes of a constant bank."""

from array import array
from typing import NamedTuple

import numpy as np

from qdequant.kvcache.allocator import Growth
from qdequant.kvcache.layout import CacheLayout
from qdequant.kvcache.spans import Splitter
from qdequant.structs import Struct

BANK_BYTES = 1 << 16
FEW_ROWS = 8
"""An entry with more rows than this is a prompt."""

_HEADER = Struct(
    "Header",
    page_bytes=np.uint64,
    ring_bytes=np.uint64,  # of one sequence
    page_shift=np.uint32,  # log2 of the positions in a page
    ring_size=np.uint32,  # in positions
    pages_per_slot=np.uint32,  # without paging
    kv_heads=np.uint32,
    rows=np.uint32,  # without padding
    spans=np.uint32,
    entries=np.uint32,
    prompts=np.uint32,
    entries_at=np.uint32,  # like every `_at`, a byte offset in the bank; the spans follow the header
    prompts_at=np.uint32,
    layers_at=np.uint32,
)

# One of the parts into which attention cuts the positions of an entry with few rows.
_SPAN = Struct("Span", entry_at=np.uint16, part=np.uint8, parts=np.uint8)

# One sequence's part in the step. The list ends with an extra entry that only has a `first_row`.
_ENTRY = Struct(
    "Entry",
    first_row=np.uint32,
    length=np.uint32,  # with the step's rows
    recent_start=np.uint32,
    slot=np.uint16,  # which ring is the sequence's
    pages_at=np.uint16,  # without paging, unused
)

# An entry with many rows, and the rows of all earlier ones.
_PROMPT = Struct("Prompt", entry_at=np.uint32, rows_before=np.uint32)

# The bytes that one tile of one head takes in all earlier layers.
_LAYER = Struct("Layer", page_bytes_before=np.uint32, ring_bytes_before=np.uint32)

RECORDS = (_HEADER, _SPAN, _ENTRY, _PROMPT, _LAYER)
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

    def __init__(self, layout: CacheLayout, splitter: Splitter) -> None:
        self._layout = layout
        self._splitter = splitter
        self._layers = b"".join(_LAYER.packer.pack(*before) for before in layout.bytes_before[:-1])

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
        layout, pack_entry, pack_span = self._layout, _ENTRY.packer.pack, _SPAN.packer.pack
        short = {i * _ENTRY.size: state.length for i, (state, count) in enumerate(growth) if count <= FEW_ROWS}
        spans = self._splitter.split(short)
        entries_at, prompts_at, layers_at, pages_at = self._offsets(len(spans), len(growth), len(growth) - len(short))

        entries: list[bytes] = []
        prompts, page_ids, rows, prompt_rows = [], array("H"), 0, 0
        for state, count in growth:
            if count > FEW_ROWS:
                prompts.append(_PROMPT.packer.pack(entries_at + len(entries) * _ENTRY.size, prompt_rows))
                prompt_rows += count
            first_page_at = pages_at + len(page_ids) * _PAGE_ID_BYTES
            entries.append(pack_entry(rows, state.length, state.recent_start, state.slot, first_page_at))
            page_ids += state.pages
            rows += count
        entries.append(pack_entry(rows, 0, 0, 0, 0))

        header = _HEADER.pack(
            page_bytes=layout.page_bytes,
            ring_bytes=layout.ring_bytes,
            page_shift=layout.stored_page_size.bit_length() - 1,
            ring_size=layout.ring_size,
            pages_per_slot=layout.pages_per_slot,
            kv_heads=layout.kv_heads,
            rows=rows,
            spans=len(spans),
            entries=len(growth),
            prompts=len(prompts),
            entries_at=entries_at,
            prompts_at=prompts_at,
            layers_at=layers_at,
        )
        packed_spans = [pack_span(entries_at + offset, part, parts) for offset, part, parts in spans]
        return b"".join([header, *packed_spans, *entries, *prompts, self._layers, page_ids])

    def _offsets(self, spans: int, entries: int, prompts: int) -> tuple[int, int, int, int]:
        entries_at = _HEADER.size + spans * _SPAN.size
        prompts_at = entries_at + (entries + 1) * _ENTRY.size
        layers_at = prompts_at + prompts * _PROMPT.size
        return entries_at, prompts_at, layers_at, layers_at + len(self._layers)
