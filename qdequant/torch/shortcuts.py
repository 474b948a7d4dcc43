"""The operations on a `Packed` that do not need all its values. Each may decline with `NotImplemented`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from qdequant.device import torch_internals
from qdequant.torch import checks, cuts
from qdequant.torch.blocks import Blocks
from qdequant.torch.read_only import Operator, flattened

aten = torch.ops.aten


def take(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A shortcut applies if the first argument is packed, or is a list of which all are."""
    subjects = flattened(args[:1])
    if not subjects or not all(isinstance(subject, Blocks) for subject in subjects):
        return NotImplemented
    if shortcut := _SHORTCUTS.get(operator):
        return shortcut(*args, **kwargs)
    if torch_internals.is_view(operator):
        return _view(operator, args, kwargs)
    name, (weight, *others) = operator.overloadpacket.__name__, args
    if name.endswith("_like"):
        stand_in = weight._inner.new_empty_strided(weight.shape, weight.stride(), dtype=weight.dtype)
        return operator(stand_in, *others, **kwargs)
    if name.startswith("new_"):
        return operator(weight._inner.new_empty(0, dtype=weight.dtype), *others, **kwargs)
    return NotImplemented


def _view(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    weight: Blocks = args[0]
    if torch_internals.addresses_storage(operator) and (weight._is_part or not weight.is_contiguous()):
        return NotImplemented  # its own bytes are not the storage
    layout, (views, places) = weight._layout, cuts.outline_views(operator, args, kwargs)
    if not all(place.dtype == weight.dtype and cuts.is_whole_blocks(layout, place) for place in flattened(places)):
        return NotImplemented

    def cut(view: torch.Tensor, place: torch.Tensor) -> Blocks:
        data = cuts.bytes_of_view(weight._inner, layout, place)
        result = weight._around(data, view.shape, strides=view.stride(), offset=view.storage_offset())
        is_whole = not weight._is_part and view.is_contiguous() and view.numel() == math.prod(layout.shape)
        return result if is_whole else weight._share_storage(result)

    return cut(views, places) if isinstance(views, torch.Tensor) else list(map(cut, views, places))


def _detach(weight: Blocks) -> Blocks:
    alias = weight._alias()
    alias._inner = weight._inner.detach()
    return alias


def _clone(weight: Blocks, memory_format: torch.memory_format | None = None) -> Blocks:
    return weight._around(weight._inner.clone(), strides=cuts.strides_of_copy(weight, memory_format))


def _convert(
    weight: Blocks, dtype: torch.dtype | None = None, device: Any = None, non_blocking: bool = False, **others: Any
) -> Any:
    if dtype not in (None, *checks.FLOATS) or others.get("layout") not in (None, torch.strided):
        return NotImplemented
    data = weight._inner.to(device=device, non_blocking=non_blocking)
    return weight._around(data, dtype=dtype, strides=cuts.strides_of_copy(weight, others.get("memory_format")))


def _cat(weights: Sequence[Blocks], dim: int = 0) -> Any:
    first, layouts = weights[0], [weight._layout for weight in weights]
    if dim not in (0, -first.ndim) or not cuts.can_join(layouts) or len({weight.dtype for weight in weights}) > 1:
        return NotImplemented
    shape = sum(layout.shape[0] for layout in layouts), *first._shape[1:]
    return first._around(torch.cat([weight._inner for weight in weights]), shape)


def _stack(weights: Sequence[Blocks], dim: int = 0) -> Any:
    if dim not in (0, -1 - weights[0].ndim) or not all(weight.ndim for weight in weights):
        return NotImplemented
    return _cat([weight._around(weight._inner, (1, *weight._shape)) for weight in weights])


def _look_up(weight: Blocks, pick: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Torch gathers the bytes, so that an id out of range is the error that it always is."""
    if not cuts.has_whole_slices(layout := weight._layout):
        return NotImplemented
    picked = pick(weight._inner.view(layout.slice_count, layout.slice_bytes))
    return weight._around(picked.flatten(), (*picked.shape[:-1], *layout.shape[1:])).dequantize()


def _embedding(weight: Blocks, ids: torch.Tensor, *for_gradients: object) -> Any:
    return _look_up(weight, lambda slices: aten.embedding(slices, ids)) if weight.ndim == 2 else NotImplemented


def _index_select(weight: Blocks, dim: int, ids: torch.Tensor) -> Any:
    return _look_up(weight, lambda slices: slices.index_select(0, ids)) if dim == 0 else NotImplemented


def _index(weight: Blocks, indices: Sequence[torch.Tensor | None]) -> Any:
    ids, *others = indices
    if others or ids is None or ids.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    return _look_up(weight, lambda slices: aten.index(slices, [ids]))


_SHORTCUTS: dict[Operator, Callable[..., Any]] = {
    aten.alias.default: _detach,
    aten.cat.default: _cat,
    aten.clone.default: _clone,
    aten.detach.default: _detach,
    aten.embedding.default: _embedding,
    aten.index.Tensor: _index,
    aten.index_select.default: _index_select,
    aten.stack.default: _stack,
    torch_internals.conversion_operator(): _convert,
}
