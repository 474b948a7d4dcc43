"""Which views and joins of packed values are still whole blocks, and the bytes of those."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from qdequant.tensor.layout import Layout
from qdequant.torch.read_only import Operator


def outline_views(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The results as meta tensors, whose strides say where their values lie in the first argument's."""
    source, *others = args
    shape, others = tree_map_only(torch.SymInt, int, (tuple(source.shape), others))
    with _disable_current_modes():  # it is no part of a graph that is being traced
        return operator(torch.empty(shape, dtype=source.dtype, device="meta"), *others, **kwargs)


def is_whole_blocks(layout: Layout, view: torch.Tensor) -> bool:
    """Whether the view is one run of them, or any arrangement of whole rows."""
    if not layout.nbytes or view.is_neg() or (layout.padded and view.shape[-1:] != layout.shape[-1:]):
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
        return data.narrow(0, view.storage_offset() // values * nbytes, run // values * nbytes)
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
