"""The sizes of things in a cache. kernels/kvcache/layout.cuh turns them into addresses."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from qdequant.arguments import integer
from qdequant.sizes import ceil_div, round_up

GROUP = 32
"""Values that share a scale."""
TILE = 16
"""Positions that are stored together."""
LONGEST_FETCH = 2 * TILE
"""The most positions that attention fetches at once. Pages and rings are multiples of it."""
OCTET = 8
"""Consecutive values that a thread loads together."""
RING_BITS = 8
FLOAT16_BITS = 16
WIDTHS = (2, 3, 4, 5, 6, 7, 8, FLOAT16_BITS)
MAX_PAGES = 1 << 16
MAX_SEQUENCES = 1 << 16

_MAX_BULK_OCTETS = 4


def widths_per_layer(bits: Any, name: str, num_layers: int) -> tuple[int, ...]:
    objects = np.asarray(bits, object)  # so that a ragged list reaches the checks below
    given = objects.tolist() if objects.ndim else [objects.item()] * num_layers
    if len(given) != num_layers:
        raise ValueError(f"{name} must be one integer or {num_layers} of them, found {len(given)}")
    for width in given:
        if integer(width, name) not in WIDTHS:
            raise ValueError(f"{name} must be from 2 to 8, or 16, found {width}")
    return tuple(map(int, given))


class Variant(NamedTuple):
    """What the kernels of one layer are compiled for."""

    head_dim: int
    k_bits: int
    v_bits: int
    rotate: bool
    paged: bool

    @property
    def dim(self) -> int:
        """The values in a stored row."""
        return round_up(self.head_dim, GROUP)

    @property
    def rotation(self) -> int:
        return self.dim & -self.dim

    @property
    def bulk_octets(self) -> int:
        """One octet to a thread gives the shortest wait, and this many the fewest instructions for a value."""
        return min(self.rotation // GROUP, _MAX_BULK_OCTETS)

    def tile_bytes(self, bits: int) -> int:
        scale_bytes = 0 if bits == FLOAT16_BITS else 2 * self.dim // GROUP
        return TILE * (self.dim * bits // 8 + scale_bytes)

    @property
    def page_tile_bytes(self) -> int:
        """For one head, keys and values together."""
        return self.tile_bytes(self.k_bits) + self.tile_bytes(self.v_bits)

    @property
    def ring_tile_bytes(self) -> int:
        return sum(self.tile_bytes(RING_BITS) for bits in (self.k_bits, self.v_bits) if bits < RING_BITS)

    @property
    def recent_tile_bytes(self) -> int:
        """What attention fetches for a tile from `recent_start` on."""
        return sum(self.tile_bytes(max(bits, RING_BITS)) for bits in (self.k_bits, self.v_bits))


@dataclass(frozen=True)
class CacheLayout:
    layers: tuple[Variant, ...]
    kv_heads: int
    capacity: int
    """In positions, which fill whole pages."""
    max_sequences: int
    page_size: int
    recent: int
    paged: bool

    @cached_property
    def max_length(self) -> int:
        return self.capacity if self.paged else self.capacity // self.max_sequences

    @cached_property
    def stored_page_size(self) -> int:
        """Without paging, a size that divides a sequence's share, so that no share is rounded up to `page_size`."""
        share = round_up(self.max_length, LONGEST_FETCH)
        return min(self.page_size, share & -share)

    @cached_property
    def pages_per_slot(self) -> int:
        return 0 if self.paged else ceil_div(self.max_length, self.stored_page_size)

    @cached_property
    def stored_pages(self) -> int:
        return self.capacity // self.page_size if self.paged else self.max_sequences * self.pages_per_slot

    @cached_property
    def ring_rows(self) -> int:
        """How many of a sequence's newest positions are read from its ring."""
        return min(self.recent, self.max_length) if any(layer.ring_tile_bytes for layer in self.layers) else 0

    @cached_property
    def ring_size(self) -> int:
        return round_up(self.ring_rows, LONGEST_FETCH)

    @cached_property
    def bytes_before(self) -> list[tuple[int, int]]:
        """For each layer and then for the end: the page and ring bytes of one head's tile in all earlier layers."""
        in_page = accumulate((layer.page_tile_bytes for layer in self.layers), initial=0)
        in_ring = accumulate((layer.ring_tile_bytes for layer in self.layers), initial=0)
        return list(zip(in_page, in_ring, strict=True))

    @cached_property
    def page_bytes(self) -> int:
        return self.bytes_before[-1][0] * self.kv_heads * self.stored_page_size // TILE

    @cached_property
    def ring_bytes(self) -> int:
        return self.bytes_before[-1][1] * self.kv_heads * self.ring_size // TILE
