"""The part of `Packed` that its shortcuts work on: what it holds, and how another like it is made."""

from collections.abc import Sequence
from typing import Any, Self

import torch

from qdequant.device.torch_internals import make_wrapper
from qdequant.formats import find_format
from qdequant.tensor.layout import Layout, layout_of
from qdequant.torch import operators
from qdequant.torch.read_only import ReadOnly


class Blocks(ReadOnly):
    """Its inner tensor holds the packed bytes of its own values in row-major order, whatever its strides say."""

    _qtype: str
    _shape: tuple[int, ...]
    _FIELDS = (*ReadOnly._FIELDS, "_qtype", "_shape")

    @classmethod
    def _wrap(
        cls,
        data: torch.Tensor,
        qtype: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        size: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        offset: int | None = None,
    ) -> Self:
        """`size` is the shape as the compiler knows it, in symbols."""
        blocks: Self = make_wrapper(cls, shape if size is None else size, strides, offset, dtype, data.device)
        blocks.__dict__.update(_inner=data, _qtype=qtype, _shape=shape)
        return blocks

    def _around(
        self,
        inner: torch.Tensor,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        strides: Sequence[int] | None = None,
        offset: int | None = None,
    ) -> Self:
        shape = self._shape if shape is None else tuple(shape)
        return self._wrap(inner, self._qtype, shape, dtype or self.dtype, strides=strides, offset=offset)

    @property
    def _layout(self) -> Layout:
        return layout_of(find_format(self._qtype), self._shape, int(self._inner.numel()))

    def dequantize(self) -> torch.Tensor:
        """The values in an ordinary, new tensor."""
        return operators.dequantize(self._inner, self._qtype, self._shape, self.dtype)

    def _values(self) -> torch.Tensor:
        values = self.dequantize()
        return values if self.is_contiguous() else values.new_empty_strided(self._shape, self.stride()).copy_(values)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["_inner"], (self._qtype, self._shape, self.dtype, self._as_part())

    @classmethod
    def __tensor_unflatten__(
        cls, inner: dict[str, torch.Tensor], facts: tuple[Any, ...], size: Sequence[int], stride: Sequence[int]
    ) -> Self:
        qtype, shape, dtype, part = facts
        blocks = cls._wrap(inner["_inner"], qtype, shape, dtype, size, stride, part.offset if part else 0)
        blocks._is_part = part is not None
        return blocks
