"""What the kernels of one layer are compiled for, and the sizes of its tiles. See kernels/kvcache/layout.cuh."""

from typing import NamedTuple

from qdequant.sizes import round_up

GROUP = 32
"""Values that share a scale."""
TILE = 16
"""Positions that are stored together."""
OCTET = 8
"""Consecutive values that a thread loads together."""
SINK_TOKENS = 8
"""A sequence's first positions, which draw much of the attention. A rotated or centred side keeps them in float16.

They have nothing to do with `attend`'s `sinks`, which are logits.
"""
RING_BITS = 8
FLOAT16_BITS = 16
WIDTHS = (2, 3, 4, 5, 6, 7, 8, FLOAT16_BITS)
MOST_SEARCHED_BITS = 4

_MAX_ROTATION = 256  # an octet for each lane of a warp
_MAX_BULK_OCTETS = 4


class TileFormat(NamedTuple):
    groups: int
    bits: int
    tokens: int = TILE

    @property
    def pieces(self) -> int:
        """The number of pieces into which one token's codes in a group are cut."""
        return 1 if self.bits % 4 else self.bits // 4

    @property
    def code_bytes(self) -> int:
        """The size of one token's codes."""
        return self.groups * GROUP * self.bits // 8

    @property
    def token_bytes(self) -> int:
        return self.code_bytes + (0 if self.bits == FLOAT16_BITS else 2 * self.groups)

    @property
    def nbytes(self) -> int:
        return self.tokens * self.token_bytes


class Side(NamedTuple):
    """The keys or the values of a layer."""

    width: int
    bits: int
    rotation: int
    """The values that are rotated together. They divide a row among threads even if it is not rotated."""
    rotated: bool
    centered: bool

    @classmethod
    def of(cls, width: int, bits: int, rotate: bool, center: bool | None) -> "Side":
        dim, rotated = round_up(width, GROUP), rotate and bits < RING_BITS
        centered = (rotate if center is None else center) and bits < FLOAT16_BITS
        return cls(width, bits, min(dim & -dim, _MAX_ROTATION), rotated, centered)

    @property
    def dim(self) -> int:
        """The values in a padded row."""
        return round_up(self.width, GROUP)

    @property
    def bulk_octets(self) -> int:
        """The octets that a thread takes in a long step. One gives the shortest wait, and more fewer instructions."""
        return min(self.rotation // GROUP, _MAX_BULK_OCTETS)

    @property
    def has_ring(self) -> bool:
        return self.bits < RING_BITS

    @property
    def has_sink_tokens(self) -> bool:
        return self.rotated or self.centered

    @property
    def old(self) -> TileFormat:
        return TileFormat(self.dim // GROUP, self.bits)

    @property
    def sink_tokens(self) -> TileFormat:
        """The format of the sink tokens' tile, with the centre as one more token. A side with none has its pages'."""
        return self.fresh._replace(tokens=SINK_TOKENS + 1) if self.has_sink_tokens else self.old

    @property
    def recent(self) -> TileFormat:
        return self.old._replace(bits=max(self.bits, RING_BITS))

    @property
    def fresh(self) -> TileFormat:
        return self.old._replace(bits=FLOAT16_BITS)


class Variant(NamedTuple):
    keys: Side
    values: Side
    latent: bool = False

    @classmethod
    def of_latent(cls, keys: Side, v_dim: int) -> "Variant":
        """The variant of a latent layer, where no rotation may mix the values' channels with the others."""
        dim = round_up(v_dim, GROUP)
        keys = keys._replace(rotation=min(keys.rotation, dim & -dim))
        return cls(keys, keys._replace(width=v_dim), latent=True)

    @property
    def stored(self) -> tuple[Side, ...]:
        return (self.keys,) if self.latent else (self.keys, self.values)

    @property
    def has_sink_tokens(self) -> bool:
        return any(side.has_sink_tokens for side in self.stored)

    @property
    def is_exact(self) -> bool:
        return all(side.bits == FLOAT16_BITS for side in self.stored)

    @property
    def page_tile_bytes(self) -> int:
        """The size of one head's tile in a page. Like the next three, it counts keys and values together."""
        return sum(side.old.nbytes for side in self.stored)

    @property
    def sink_token_bytes(self) -> int:
        return sum(side.sink_tokens.nbytes for side in self.stored if side.has_sink_tokens)

    @property
    def ring_tile_bytes(self) -> int:
        return sum(side.recent.nbytes for side in self.stored if side.has_ring)

    @property
    def fresh_tile_bytes(self) -> int:
        return sum(side.fresh.nbytes for side in self.stored)
