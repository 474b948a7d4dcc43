"""Where each layer lies in a cache's memory. kernels/kvcache/layout.cuh turns that into addresses."""

from collections.abc import Mapping
from typing import NamedTuple

from qdequant.kvcache.settings import MAX_LENGTH, CacheSettings, LayerSpec
from qdequant.kvcache.variant import TILE
from qdequant.sizes import ceil_div, round_up

LONGEST_FETCH = 2 * TILE
"""The most positions that attention fetches at once. Pages and rings are multiples of it."""
FEW_ROWS = 8
"""A sequence with more rows than this in a step is a prefill."""
MAX_ROLLBACK = 64
"""The positions that `truncate` can always take off a sequence with a window."""
MAX_UNVERIFIED_STEPS = 2
"""The steps with drafts that a sequence may have before the host learns the outcome of the first."""

_USUAL_PREFILL = 512  # rows that a window's pool has room for


class LayerGroup(NamedTuple):
    """The layers with one window and one number of heads. They share pages."""

    window: int | None
    kv_heads: int
    page_size: int
    page_bytes: int
    pool_pages: int
    """The pages in the pool. For a long step, a group with a window may need overflow pages too."""
    share: int
    """The consecutive pages that each sequence owns, or 0 if it takes them as it grows."""
    max_drafts: int

    @property
    def window_pages(self) -> int:
        """The most pages that a decoding sequence holds in a group with a window."""
        return ceil_div((self.window or 0) + MAX_ROLLBACK + self.max_drafts + FEW_ROWS, self.page_size) + 1

    def window_start(self, length: int) -> int:
        """The first position that a sequence of that length must hold."""
        return 0 if self.window is None else max(length - self.window, 0)


class LayerLocation(NamedTuple):
    """A layer's group, and its byte offsets in that group's pages and in a slot."""

    group: int
    in_page: int
    in_slot: int


class CacheLayout:
    """The sizes and offsets of pages and slots. A slot has a sequence's sink tokens and rings, for all layers."""

    def __init__(
        self, settings: CacheSettings, max_drafts: int = 0, index_bytes: Mapping[int, int] | None = None
    ) -> None:
        """`index_bytes` is what the layers with an indexer keep in each page after their heads."""
        self.settings, self.layers, self.max_drafts = settings, settings.layers, max_drafts
        # The widest window comes first. It holds the most pages, so only that group can run out.
        kinds = sorted({(layer.window, layer.kv_heads) for layer in self.layers}, key=_widest_first)
        self.narrowest_window = kinds[-1][0]
        own_share = settings.capacity // (1 if settings.paged else settings.max_sequences)
        self.max_length = MAX_LENGTH if kinds[0][0] else own_share
        has_rings = any(layer.variant.ring_tile_bytes for layer in self.layers)
        self.ring_rows = min(settings.recent, self.max_length) if has_rings else 0
        """How many of a sequence's newest positions are read from its ring."""
        # Drafts must not overwrite the rows that are recent again once they are rejected.
        spare_rows = MAX_UNVERIFIED_STEPS * max_drafts if has_rings else 0
        self.ring_tiles = round_up(self.ring_rows + spare_rows, LONGEST_FETCH) // TILE

        self.groups = [self._empty_group(*kind) for kind in kinds]
        self.locations: list[LayerLocation] = []
        self.slot_bytes = 0
        for number, layer in enumerate(self.layers):
            group = self.groups[index := kinds.index((layer.window, layer.kv_heads))]
            self.locations.append(LayerLocation(index, group.page_bytes, self.slot_bytes))
            in_page = _heads_in_page(layer, group) + (index_bytes or {}).get(number, 0)
            self.groups[index] = group._replace(page_bytes=group.page_bytes + in_page)
            self.slot_bytes += layer.kv_heads * self.head_slot_bytes(layer)

    def index_in_page(self, layer: int) -> int:
        group, in_page, _ = self.locations[layer]
        return in_page + _heads_in_page(self.layers[layer], self.groups[group])

    def head_slot_bytes(self, layer: LayerSpec) -> int:
        return layer.variant.sink_token_bytes + self.ring_tiles * layer.variant.ring_tile_bytes

    def _empty_group(self, window: int | None, kv_heads: int) -> LayerGroup:
        settings = self.settings
        size, sequences = settings.page_size, settings.max_sequences
        if window is None and not settings.paged:
            # A size that divides a sequence's share, so that no share is rounded up to `page_size`.
            positions = round_up(self.max_length, LONGEST_FETCH)
            size = min(size, positions & -positions)
            return LayerGroup(
                window, kv_heads, size, 0, sequences * positions // size, positions // size, self.max_drafts
            )
        pages = settings.capacity // size + (0 if settings.paged else sequences)  # a share may end inside a page
        group = LayerGroup(window, kv_heads, size, 0, pages, 0, self.max_drafts)
        if window is None:
            return group
        return group._replace(pool_pages=min(pages, sequences * group.window_pages + ceil_div(_USUAL_PREFILL, size)))


def _heads_in_page(layer: LayerSpec, group: LayerGroup) -> int:
    return layer.kv_heads * group.page_size // TILE * layer.variant.page_tile_bytes


def _widest_first(kind: tuple[int | None, int]) -> tuple[int, int]:
    window, kv_heads = kind
    return -(window or MAX_LENGTH + 1), kv_heads
