"""How a shape's values lie in packed bytes."""

import functools
import math
import operator
from collections.abc import Iterable, Set
from dataclasses import dataclass
from typing import Any

from qdequant.errors import FormatError
from qdequant.formats import Format
from qdequant.sizes import ceil_div


@dataclass(frozen=True, eq=False)
class Layout:
    """A shape in a format. Values lie flat in C order, unless `padded`: then each row ends with an unfilled block."""

    format: Format
    shape: tuple[int, ...]
    nbytes: int
    padded: bool

    @functools.cached_property
    def row_bytes(self) -> int:
        """The size of the blocks that cover the last axis."""
        return _padded_bytes(self.format, self.shape[-1:])

    @functools.cached_property
    def is_flat(self) -> bool:
        """Whether blocks cross from one row into the next."""
        return not self.padded and math.prod(self.shape[-1:]) % self.format.block_values != 0

    @functools.cached_property
    def unit(self) -> tuple[int, int]:
        """The values and the bytes of the least piece that stands alone: a block, or a padded row."""
        if self.padded:
            return math.prod(self.shape[-1:]), self.row_bytes
        return self.format.block_values, self.format.block_bytes

    @functools.cached_property
    def slice_count(self) -> int:
        """The length of the first axis, if it can be cut."""
        if not self.shape:
            raise ValueError("rows need a tensor with at least one axis, found shape ()")
        if not (self.padded and len(self.shape) > 1) and _flat_bytes(self.format, self.shape[1:]) is None:
            raise ValueError(
                f"each index along the first axis must stand for whole {self.format.name} blocks of "
                f"{self.format.block_values} values, found shape {self.shape}"
            )
        return self.shape[0]

    @functools.cached_property
    def slice_bytes(self) -> int:
        """The size of one of the `slice_count` slices."""
        if self.padded:
            return _padded_bytes(self.format, self.shape[1:])
        return self.format.bytes_of(math.prod(self.shape[1:]))

    def with_leading(self, leading: tuple[int, ...]) -> "Layout":
        """The layout of some slices along the first axis, arranged in the shape `leading`."""
        return layout_of(self.format, leading + self.shape[1:], math.prod(leading) * self.slice_bytes)


@functools.lru_cache(maxsize=1024)
def layout_of(format: Format, shape: tuple[int, ...], nbytes: int) -> Layout:
    flat, padded = _flat_bytes(format, shape), _padded_bytes(format, shape)
    if nbytes not in (flat, padded):
        expected = f"{padded} bytes" if flat in (None, padded) else f"{flat} bytes, or {padded} with padded rows"
        raise FormatError(f"{format.name} values of shape {shape} take {expected}, found {nbytes}")
    return Layout(format, shape, nbytes, padded=nbytes != flat)


@functools.lru_cache(maxsize=1024)
def layout_of_array(format: Format, array_shape: tuple[int, ...], itemsize: int) -> Layout:
    """The layout of an array whose last axis holds whole blocks, as `gguf.quants.dequantize` reads it."""
    row_bytes = math.prod(array_shape[-1:]) * itemsize
    blocks, rest = divmod(row_bytes, format.block_bytes)
    if rest:
        raise FormatError(
            f"a row of {format.name} must be a multiple of {format.block_bytes} bytes, found {row_bytes} "
            f"in data of shape {array_shape}"
        )
    columns = blocks * format.block_values
    shape = (*array_shape[:-1], columns) if array_shape or columns != 1 else ()
    return layout_of(format, shape, math.prod(array_shape) * itemsize)


def as_shape(shape: Any) -> tuple[int, ...]:
    if isinstance(shape, Set):
        raise TypeError(f"shape must have an order, found the set {shape!r}")
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
    except TypeError:
        raise TypeError(f"shape must be integers, found {shape!r}") from None
    if sizes and min(sizes) < 0:
        raise ValueError(f"shape must have no negative size, found {sizes}")
    return sizes


def _flat_bytes(format: Format, shape: tuple[int, ...]) -> int | None:
    blocks, rest = divmod(math.prod(shape), format.block_values)
    return None if rest else blocks * format.block_bytes


def _padded_bytes(format: Format, shape: tuple[int, ...]) -> int:
    blocks_per_row = ceil_div(math.prod(shape[-1:]), format.block_values)
    return math.prod(shape[:-1]) * blocks_per_row * format.block_bytes
