"""The operations on a `Packed` that do not need all its values. Each may decline with `NotImplemented`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from qdequant.torch import checks, cuts
from qdequant.torch.read_only import Operator

if TYPE_CHECKING:
    from qdequant.torch.packed import Packed

aten = torch.ops.aten


def take(packed_class: type["Packed"], operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A shortcut applies if the first argument is packed, or is a list of which all are."""
    subjects = tree_leaves(args[:1])
    if not subjects or not all(isinstance(subject, packed_class) for subject in subjects):
        return NotImplemented
    if shortcut := _SHORTCUTS.get(operator):
        return shortcut(*args, **kwargs)
    if operator.is_view or operator is aten._unsafe_view.default:
        return _view(operator, args, kwargs)
    if (takes_shape := operator._opname.endswith("_like")) or operator._opname.startswith("new_"):
        weight, *others = args
        stand_in = weight._inner.new_empty(weight.shape if takes_shape else 0, dtype=weight.dtype)
        return operator(stand_in, *others, **kwargs)
    return NotImplemented


def _view(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    weight: Packed = args[0]
    layout, views = weight._layout, cuts.outline_views(operator, args, kwargs)
    if not all(view.dtype == weight.dtype and cuts.is_whole_blocks(layout, view) for view in tree_leaves(views)):
        return NotImplemented
    return tree_map(lambda view: weight._around(cuts.bytes_of_view(weight._inner, layout, view), view.shape), views)


def _detach(weight: "Packed") -> "Packed":
    return weight._around(weight._inner.detach())


def _clone(weight: "Packed", memory_format: torch.memory_format | None = None) -> Any:
    if memory_format not in (None, torch.preserve_format, torch.contiguous_format):
        return NotImplemented
    return weight._around(weight._inner.clone())


def _convert(
    weight: "Packed", dtype: torch.dtype | None = None, device: Any = None, non_blocking: bool = False, **others: Any
) -> Any:
    """A memory format is ignored, or `module.to(memory_format=)` would unpack the convolutions."""
    if dtype not in (None, *checks.FLOATS) or others.get("layout") not in (None, torch.strided):
        return NotImplemented
    return weight._around(weight._inner.to(device=device, non_blocking=non_blocking), dtype=dtype)


def _cat(weights: Sequence["Packed"], dim: int = 0) -> Any:
    first, layouts = weights[0], [weight._layout for weight in weights]
    if dim not in (0, -first.ndim) or not cuts.can_join(layouts) or len({weight.dtype for weight in weights}) > 1:
        return NotImplemented
    shape = sum(layout.shape[0] for layout in layouts), *first._shape[1:]
    return first._around(torch.cat([weight._inner for weight in weights]), shape)


def _stack(weights: Sequence["Packed"], dim: int = 0) -> Any:
    if dim not in (0, -1 - weights[0].ndim) or not all(weight.ndim for weight in weights):
        return NotImplemented
    return _cat([weight._around(weight._inner, (1, *weight._shape)) for weight in weights])


def _look_up(weight: "Packed", pick: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Torch gathers the bytes, so that an id out of range is the error that it always is."""
    if not cuts.has_whole_slices(layout := weight._layout):
        return NotImplemented
    picked = pick(weight._inner.view(layout.slice_count, layout.slice_bytes))
    return weight._around(picked.flatten(), (*picked.shape[:-1], *layout.shape[1:])).dequantize()


def _embedding(weight: "Packed", ids: torch.Tensor, *for_gradients: object) -> Any:
    return _look_up(weight, lambda slices: aten.embedding(slices, ids)) if weight.ndim == 2 else NotImplemented


def _index_select(weight: "Packed", dim: int, ids: torch.Tensor) -> Any:
    return _look_up(weight, lambda slices: slices.index_select(0, ids)) if dim == 0 else NotImplemented


def _index(weight: "Packed", indices: Sequence[torch.Tensor | None]) -> Any:
    ids, *others = indices
    if others or ids is None or ids.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    return _look_up(weight, lambda slices: aten.index(slices, [ids]))


_SHORTCUTS: dict[Operator, Callable[..., Any]] = {
    aten._to_copy.default: _convert,
    aten.alias.default: _detach,
    aten.cat.default: _cat,
    aten.clone.default: _clone,
    aten.detach.default: _detach,
    aten.embedding.default: _embedding,
    aten.index.Tensor: _index,
    aten.index_select.default: _index_select,
    aten.stack.default: _stack,
}
