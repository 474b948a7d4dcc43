"""A sequence's stored bytes, position by position, so that they depend on no page size, slot or capacity.

A record is one position of one side: for each head, its codes and then its scales. See docs/kvcache-export.md.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from qdequant.device import Backend
from qdequant.device.host_bytes import Bytes
from qdequant.kvcache.layout import CacheLayout
from qdequant.kvcache.sequences import SequenceExtent, SequenceState
from qdequant.kvcache.storage import Storage
from qdequant.kvcache.variant import SINK_TOKENS, TILE, TileFormat


class _Stretch(NamedTuple):
    """Consecutive records, in tiles that lie in a slot or in pages."""

    layer: int
    side: int
    format: TileFormat
    tokens: range
    """The records' tokens, counted from the first tile's start. In a ring they wrap round."""
    in_slot: slice | None
    """The tiles' part of a head's bytes in the slot, or None if they lie in pages."""
    pair_bytes: int
    in_pair: int


def records_size(layout: CacheLayout, sequence: SequenceExtent) -> int:
    return sum(_size(layout, stretch) for stretch in _stretches(layout, sequence))


def split_by_side(layout: CacheLayout, sequence: SequenceExtent, records: Bytes) -> Iterator[Bytes]:
    """The records of each stored side of each layer, in turn."""
    for _, stretches in itertools.groupby(_stretches(layout, sequence), lambda stretch: (stretch.layer, stretch.side)):
        own, records = np.split(records, [sum(_size(layout, stretch) for stretch in stretches)])
        yield own


def download(backend: Backend, layout: CacheLayout, storage: Storage, state: SequenceState, records: Bytes) -> None:
    copy = _HostCopy(layout, state)
    copy.slot[...] = backend.memory.download(storage.slots[state.slot])
    for group, page, host in copy.each_page():
        host[...] = backend.memory.download(storage.pages(group, page))
    for stored, places, listed in copy.beside(records):
        listed[...] = stored[places]


def upload(backend: Backend, layout: CacheLayout, storage: Storage, state: SequenceState, records: Bytes) -> None:
    copy = _HostCopy(layout, state)
    for stored, places, listed in copy.beside(records):
        stored[places] = listed
    backend.memory.write(storage.slots[state.slot], copy.slot)
    for group, page, host in copy.each_page():
        backend.memory.write(storage.pages(group, page), host)


def _stretches(layout: CacheLayout, sequence: SequenceExtent) -> Iterator[_Stretch]:
    length = sequence.length
    for layer, ((variant, _, _), location) in enumerate(zip(layout.layers, layout.locations, strict=True)):
        group = layout.groups[location.group]
        begin, sink_token_bytes = group.window_start(sequence.floor), variant.sink_token_bytes
        skipped = begin - begin % group.page_size
        in_sink_tile = in_page = in_ring = 0
        for number, side in enumerate(variant.stored):
            first = max(begin, SINK_TOKENS * side.has_sink_tokens)
            if side.has_sink_tokens:
                tokens = range(length if length < SINK_TOKENS else side.sink_tokens.tokens)
                yield _Stretch(
                    layer, number, side.sink_tokens, tokens, slice(sink_token_bytes), sink_token_bytes, in_sink_tile
                )
                in_sink_tile += side.sink_tokens.nbytes
            tokens = range(first - skipped, length - skipped)
            yield _Stretch(layer, number, side.old, tokens, None, variant.page_tile_bytes, in_page)
            in_page += side.old.nbytes
            if side.has_ring:
                tokens = range(max(first, sequence.recent_start), length)
                yield _Stretch(
                    layer, number, side.recent, tokens, slice(sink_token_bytes, None), variant.ring_tile_bytes, in_ring
                )
                in_ring += side.recent.nbytes


def _size(layout: CacheLayout, stretch: _Stretch) -> int:
    return len(stretch.tokens) * layout.layers[stretch.layer].kv_heads * stretch.format.token_bytes


class _HostCopy:
    """A sequence's slot and pages in host memory."""

    def __init__(self, layout: CacheLayout, state: SequenceState) -> None:
        self._layout, self._state = layout, state
        self.slot = np.zeros(layout.slot_bytes, np.uint8)
        shapes = [(len(pages.ids), group.page_bytes) for pages, group in zip(state.pages, layout.groups, strict=True)]
        self._pages = [np.zeros(shape, np.uint8) for shape in shapes]

    def each_page(self) -> Iterator[tuple[int, int, Bytes]]:
        for group, pages in enumerate(self._state.pages):
            for i, page in enumerate(pages.ids):
                yield group, page, self._pages[group][i : i + 1]

    def beside(self, records: Bytes) -> Iterator[tuple[npt.NDArray[Any], Any, npt.NDArray[Any]]]:
        """Views of the same bytes here and in `records`: `stored[places]` has the shape of `listed`."""
        for stretch in _stretches(self._layout, self._state.extent):
            if not (size := _size(self._layout, stretch)):
                continue
            tiles, form = self._tiles(stretch), stretch.format
            pages, heads, tiles_each, _ = tiles.shape
            tokens = np.array(stretch.tokens) % (pages * tiles_each * form.tokens)
            places = np.unravel_index(tokens, (pages, tiles_each, form.tokens))
            listed, records = records[:size].reshape(len(tokens), heads, -1), records[size:]
            stored_codes, stored_scales = np.split(tiles, [form.tokens * form.code_bytes], axis=-1)
            codes, scales = np.split(listed, [form.code_bytes], axis=-1)
            parts = (stored_codes, codes, form.groups * form.pieces), (stored_scales, scales, form.groups)
            for stored, part, count in parts:
                if part.size:
                    item = np.dtype((np.void, part.shape[-1] // count))  # so that NumPy moves whole pieces
                    by_token = stored.view(item).reshape(pages, heads, tiles_each, count, form.tokens)
                    yield by_token.transpose(0, 2, 4, 1, 3), places, part.view(item)

    def _tiles(self, stretch: _Stretch) -> Bytes:
        """The stretch's tiles as (pages, heads, tiles, bytes), where a slot is one page."""
        layout, layer, location = (
            self._layout,
            self._layout.layers[stretch.layer],
            self._layout.locations[stretch.layer],
        )
        if stretch.in_slot is None:
            rows, start, within = self._pages[location.group], location.in_page, slice(None)
            head_bytes = layout.groups[location.group].page_size // TILE * stretch.pair_bytes
        else:
            rows, start, within = self.slot[None], location.in_slot, stretch.in_slot
            head_bytes = layout.head_slot_bytes(layer)
        by_head = rows[:, start : start + layer.kv_heads * head_bytes].reshape(len(rows), layer.kv_heads, head_bytes)
        pairs = by_head[..., within].reshape(len(rows), layer.kv_heads, -1, stretch.pair_bytes)
        return pairs[..., stretch.in_pair : stretch.in_pair + stretch.format.nbytes]
