"""The arguments of `KVCache`, checked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from qdequant.arguments import flag, integer
from qdequant.kvcache.variant import OCTET, WIDTHS, Side, Variant
from qdequant.sizes import round_up

MAX_PAGES = 1 << 16
MAX_SEQUENCES = 1 << 16
MAX_LENGTH = (1 << 30) - 1
"""The longest sequence, chosen so that kernels can add any two positions in 32 bits."""
DEFAULT_RECENT = 128

_MAX_HEAD_DIM, _MAX_V_DIM = 576, 512

T = TypeVar("T")


@dataclass(frozen=True)
class PerLayer(Generic[T]):
    """An argument that is one value, or one per layer."""

    values: tuple[T, ...]
    is_one: bool

    @classmethod
    def of(cls, given: Any, name: str, num_layers: int, check: Callable[[Any, str], T]) -> "PerLayer[T]":
        objects = np.asarray(given, object)  # so that a ragged list reaches `check`
        items = objects.tolist() if objects.ndim else [objects.item()] * num_layers
        if len(items) != num_layers:
            kind = "flag" if check is flag else "integer"
            raise ValueError(f"{name} must be one {kind} or {num_layers} of them, found {len(items)}")
        return cls(tuple(check(item, name) for item in items), not objects.ndim)

    @property
    def as_given(self) -> T | tuple[T, ...]:
        return self.values[0] if self.is_one else self.values


class LayerSpec(NamedTuple):
    variant: Variant
    kv_heads: int
    window: int | None


class CacheSettings:
    def __init__(self, num_layers: Any, **given: Any) -> None:
        num_layers = integer(num_layers, "num_layers", 1)

        def per_layer(name: str, check: Callable[[Any, str], T]) -> PerLayer[T]:
            return PerLayer.of(given[name], name, num_layers, check)

        self.num_kv_heads = per_layer("num_kv_heads", lambda value, name: integer(value, name, 1))
        self.head_dim = per_layer("head_dim", lambda value, name: _width(value, name, _MAX_HEAD_DIM))
        self.v_dim = self._with_defaults(per_layer("v_dim", _v_dim))
        self.window, self.latent = per_layer("window", _window), per_layer("latent", flag)
        self.k_bits, self.v_bits = per_layer("k_bits", _bits), per_layer("v_bits", _bits)
        self.rotate, self.paged = flag(given["rotate"], "rotate"), flag(given["paged"], "paged")
        self.center = None if given["center"] is None else flag(given["center"], "center")
        self.recent = integer(given["recent"], "recent", 0)

        self.page_size = page_size = integer(given["page_size"], "page_size", 64, 4096)
        if page_size.bit_count() != 1:
            raise ValueError(f"page_size must be a power of two, found {page_size}")
        self.capacity = capacity = round_up(integer(given["capacity"], "capacity", 1), page_size)
        if capacity > MAX_PAGES * page_size:
            raise ValueError(
                f"capacity must be at most {MAX_PAGES} pages, found {capacity // page_size}: raise page_size"
            )
        self.max_sequences = sequences = integer(given["max_sequences"], "max_sequences", 1, MAX_SEQUENCES)
        if not self.paged and capacity < sequences:
            raise ValueError(
                f"with paged=False, capacity must be at least {sequences} (max_sequences), found {capacity}"
            )
        self.layers = tuple(map(self._layer, range(num_layers)))

    def _with_defaults(self, v_dim: PerLayer[int | None]) -> PerLayer[int]:
        pairs = zip(v_dim.values, self.head_dim.values, strict=True)
        widths = tuple(
            own or _width(default, "v_dim, which defaults to head_dim,", _MAX_V_DIM) for own, default in pairs
        )
        return PerLayer(widths, v_dim.is_one and (v_dim.values[0] is not None or self.head_dim.is_one))

    def _layer(self, i: int) -> LayerSpec:
        head_dim, v_dim = self.head_dim.values[i], self.v_dim.values[i]
        keys = Side.of(head_dim, self.k_bits.values[i], self.rotate, self.center)
        if not self.latent.values[i]:
            variant = Variant(keys, Side.of(v_dim, self.v_bits.values[i], self.rotate, self.center))
        elif v_dim <= head_dim:
            variant = Variant.of_latent(keys, v_dim)
        else:
            raise ValueError(f"in a latent layer, v_dim must be at most {head_dim} (head_dim), found {v_dim}")
        return LayerSpec(variant, self.num_kv_heads.values[i], self.window.values[i])


def _width(value: Any, name: str, largest: int) -> int:
    if (width := integer(value, name, OCTET, largest)) % OCTET:
        raise ValueError(f"{name} must be a multiple of {OCTET}, found {width}")
    return width


def _v_dim(value: Any, name: str) -> int | None:
    return None if value is None else _width(value, name, _MAX_V_DIM)


def _window(value: Any, name: str) -> int | None:
    return None if value is None else integer(value, name, 1, MAX_LENGTH)


def _bits(value: Any, name: str) -> int:
    if (bits := integer(value, name)) not in WIDTHS:
        raise ValueError(f"{name} must be from 2 to 8, or 16, found {bits}")
    return bits
