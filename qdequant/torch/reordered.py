"""Another order of a weight's rows or columns, which leaves a packed weight packed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch.nn.functional import linear

from qdequant.device import torch_internals
from qdequant.errors import FormatError
from qdequant.torch.packed import Packed
from qdequant.torch.read_only import Operator, ReadOnly

aten = torch.ops.aten
PICKLE_VERSION = 1


class Reordering(NamedTuple):
    """From `start` on, an axis is a series of `outer` x `inner` grids of runs, and each grid is transposed."""

    outer: int
    inner: int
    run: int
    start: int = 0
    of_columns: bool = False

    @property
    def inverse(self) -> "Reordering":
        return self._replace(outer=self.inner, inner=self.outer)

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, Packed):
            return self._of_packed(tensor)
        axis = tensor.ndim - 1 if self.of_columns else 0
        kept, moved = tensor.split([self.start, tensor.shape[axis] - self.start], axis)
        grids = moved.unflatten(axis, (-1, self.outer, self.inner, self.run))
        moved = grids.transpose(axis + 1, axis + 2).flatten(axis, axis + 3)
        return torch.cat([kept, moved], axis) if self.start else moved

    def _of_packed(self, weight: Packed) -> torch.Tensor:
        format, rows = weight._layout.format, weight.packed_bytes.view(len(weight), -1)
        if not self.of_columns:
            return weight._around(self(rows).flatten())
        if self.run % format.block_values or self.start % format.block_values:
            return ReorderedColumns(weight, self)
        of_bytes = self._replace(run=format.bytes_of(self.run), start=format.bytes_of(self.start))
        return weight._around(of_bytes(rows).flatten())


class ReorderedColumns(ReadOnly):
    """A `Packed` matrix whose columns are moved in pieces smaller than its blocks. `F.linear` moves the input's."""

    _reordering: Reordering
    _FIELDS = (*ReadOnly._FIELDS, "_reordering")

    def __new__(cls, source: torch.Tensor, reordering: Reordering | None = None, requires_grad: bool = False) -> Any:
        if reordering is None:  # accelerate rebuilds a parameter by calling its class
            return torch.nn.Parameter(source, requires_grad)
        weight = torch_internals.make_wrapper(cls, source.shape, None, None, source.dtype, source.device)
        weight.__dict__.update(_inner=source, _reordering=reordering)
        return weight

    @property
    def nbytes(self) -> int:
        """The packed size."""
        return int(self._inner.nbytes)

    def _values(self) -> torch.Tensor:
        return self._reordering(self._inner.dequantize())

    def _around(self, inner: torch.Tensor) -> Self:
        return type(self)(inner, self._reordering)

    @classmethod
    @torch_internals.never_compiled
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is linear and len(args) > 1 and isinstance(weight := args[1], cls):
            return linear(weight._reordering.inverse(args[0]), weight._inner, *args[2:], **kwargs or {})
        with torch_internals.without_torch_function():
            return function(*args, **kwargs or {})

    @classmethod
    def _shortcut(cls, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator not in (aten.alias.default, aten.clone.default, aten.detach.default, _CONVERSION):
            return NotImplemented
        weight, *others = args
        inner = operator(weight._inner, *others, **kwargs)
        return weight._around(inner) if isinstance(inner, Packed) else weight._reordering(inner)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["_inner"], tuple(self._reordering)

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, torch.Tensor], reordering: tuple[Any, ...], *sizes: object) -> Self:
        return cls(inner["_inner"], Reordering(*reordering))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _unpickle, (PICKLE_VERSION, self._inner, tuple(self._reordering), isinstance(self, torch.nn.Parameter))

    def __deepcopy__(self, memo: object) -> Any:
        return torch.nn.Parameter(self.clone()) if isinstance(self, torch.nn.Parameter) else self.clone()

    def __repr__(self) -> str:
        return f"ReorderedColumns({self._inner!r})"


def _unpickle(version: int, *fields: Any) -> Any:
    """Stored files name this function, so it can never move."""
    if version != PICKLE_VERSION:
        raise FormatError(f"this qdequant reads reordered columns of version {PICKLE_VERSION}, found {version!r}")
    packed, reordering, is_parameter = fields
    weight = ReorderedColumns(packed, Reordering(*reordering))
    return torch.nn.Parameter(weight) if is_parameter else weight


_CONVERSION = torch_internals.conversion_operator()
torch.serialization.add_safe_globals([_unpickle])
