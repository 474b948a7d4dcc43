"""Which views and joins of packed values are still whole blocks, and the bytes of those."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.node import map_aggregate

from qdequant.device.torch_internals import without_dispatch_modes
from qdequant.tensor.layout import Layout
from qdequant.torch.read_only import Operator


def outline_views(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The results as meta tensors, twice.

    In the first, strides and offsets are those that an ordinary tensor's views would have. In the second, they say
    where the values lie among the first argument's own.
    """
    source, *others = args
    others = _as_numbers(others)
    with without_dispatch_modes():
        outline = _outline(source)
        views = operator(outline, *others, **kwargs)
        if outline.is_contiguous() and not outline.storage_offset():
            return views, views
        return views, operator(outline.new_empty(outline.shape), *others, **kwargs)


def strides_of_copy(source: torch.Tensor, memory_format: torch.memory_format | None) -> tuple[int, ...] | None:
    """The strides that torch gives a copy of an ordinary tensor, or None if they are the contiguous ones."""
    if memory_format in (None, torch.preserve_format, torch.contiguous_format) and source.is_contiguous():
        return None
    with without_dispatch_modes():
        return tuple(torch.empty_like(_outline(source), memory_format=memory_format).stride())


def is_whole_blocks(layout: Layout, view: torch.Tensor) -> bool:
    """Whether the view is one run of them, or any arrangement of whole rows."""
    if not layout.nbytes or view.is_neg() or (layout.padded and view.shape[-1:] != layout.shape[-1:]):
        return False
    if view.numel() and _end(view) > math.prod(layout.shape):  # a meta tensor lets `as_strided` go anywhere
        return False
    *outer, (run, _) = _axes(view)
    strides = [stride for _, stride in outer]
    piece = _piece_values(layout) if outer else layout.unit[0]
    is_expanded = 0 in strides  # a copy could be of any size
    return not is_expanded and not any(number % piece for number in (view.storage_offset(), run, *strides))


def bytes_of_view(data: torch.Tensor, layout: Layout, view: torch.Tensor) -> torch.Tensor:
    """Runs that do not follow each other are copied, which is safe since nothing can write to either."""
    (values, nbytes), (*outer, (run, _)) = layout.unit, _axes(view)
    if not outer:
        start = view.storage_offset() if run else 0  # an empty view may start past the end
        return data.narrow(0, start // values * nbytes, run // values * nbytes)
    piece = _piece_values(layout)
    starts = data.new_full((), view.storage_offset(), dtype=torch.int64)  # made from `data`, to be fake if that is
    for size, stride in *outer, (run // piece, piece):
        starts = starts[..., None] + (starts.new_ones(size).cumsum(0) - 1) * stride
    return data.view(-1, piece // values * nbytes).index_select(0, starts.flatten() // piece).flatten()


def can_join(layouts: Sequence[Layout]) -> bool:
    """Along the first axis."""
    kinds = {(layout.format, layout.shape[1:], layout.padded) for layout in layouts}
    return len(kinds) == 1 and all(len(layout.shape) > layout.padded for layout in layouts)


def has_whole_slices(layout: Layout) -> bool:
    """Whether each index along the first axis of several stands for its own bytes."""
    return len(layout.shape) > 1 and bool(layout.nbytes) and not math.prod(layout.shape[1:]) % layout.unit[0]


def _as_numbers(arguments: Any) -> Any:
    """Fixes the sizes that the compiler has as symbols."""
    return map_aggregate(arguments, lambda value: int(value) if isinstance(value, torch.SymInt) else value)


def _outline(source: torch.Tensor) -> torch.Tensor:
    shape, strides, offset = _as_numbers((tuple(source.shape), source.stride(), source.storage_offset()))
    return torch.empty(0, dtype=source.dtype, device="meta").as_strided(shape, strides, offset)


def _end(view: torch.Tensor) -> int:
    """The place after the last of a view's values."""
    return int(view.storage_offset() + sum((size - 1) * stride for size, stride in _axes(view)) + 1)


def _axes(view: torch.Tensor) -> list[tuple[int, int]]:
    """Sizes and strides. The last stands for all the axes that run on without a gap."""
    if not view.numel():
        return [(0, 1)]
    axes, run = [(size, stride) for size, stride in zip(view.shape, view.stride(), strict=True) if size > 1], 1
    while axes and axes[-1][1] == run:
        run *= axes.pop()[0]
    return [*axes, (run, 1)]


def _piece_values(layout: Layout) -> int:
    """The fewest that are both whole rows and whole blocks."""
    return math.lcm(*layout.shape[-1:], layout.unit[0])
