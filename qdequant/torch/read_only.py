"""Tensors that any operation may read, and none may write."""

from dataclasses import dataclass, field
from typing import Any, NoReturn, Self, TypeVar

import numpy.typing as npt
import torch
from torch.fx.node import map_aggregate

from qdequant.device import torch_internals
from qdequant.errors import warn_caller

Operator = Any
"""An overload, such as `torch.ops.aten.add.Tensor`."""
View = TypeVar("View", bound="ReadOnly")

_HOW_TO_UNPACK = "weight.dequantize() gives an ordinary tensor, and qdequant.torch.unpack(module) an ordinary module"
_NO_ADDRESS = 1 << 62


@dataclass(frozen=True)
class Part:
    """What `__tensor_flatten__` keeps of a view's place in another tensor.

    The compiler needs the offset back, but no values depend on it. So all compare equal, and the views of many experts
    share one compilation.
    """

    offset: int = field(compare=False)


def _all_that_compiled_code_depends_on(tensor: "ReadOnly") -> str:
    sizes = tensor.shape, tensor.stride(), tensor._inner.shape, tensor._inner.storage_offset()
    return repr((type(tensor).__name__, tensor.__tensor_flatten__()[1], sizes, tensor.dtype, tensor.device))


@torch_internals.cached_on_disk_under(_all_that_compiled_code_depends_on)
class ReadOnly(torch.Tensor):  # type: ignore[misc]
    """Has no memory of its own. Its values come from one inner tensor.

    It has the strides and the storage offset that an ordinary tensor would have in its place.
    """

    _inner: torch.Tensor
    _is_part = False
    """Whether its strides and offset refer to the storage of another tensor, of which it is a view."""
    _whole: "ReadOnly | None" = None
    """That tensor. It is left out of `__tensor_flatten__`, or offloading would move all of it along with each part."""
    _FIELDS: tuple[str, ...] = ("_inner", "_is_part", "_whole")

    __torch_function__ = torch_internals.no_torch_function()

    def dequantize(self) -> torch.Tensor:
        """The values in an ordinary, new tensor."""
        return self._values().clone()

    def _values(self) -> torch.Tensor:
        """An ordinary tensor with the same values and strides, to be read only."""
        raise NotImplementedError

    def _around(self, inner: torch.Tensor) -> "ReadOnly":
        """Its like, on a copy or an alias of the inner tensor."""
        raise NotImplementedError

    def _share_storage(self, view: View) -> View:
        """Tells a view that was made of this tensor what its strides and offset refer to."""
        view._is_part, view._whole = True, self._whole if self._is_part else self._alias()
        return view

    def _as_part(self) -> Part | None:
        return Part(int(self.storage_offset())) if self._is_part else None

    def _alias(self) -> Self:
        """A twin that keeps these values when this tensor is given others, as by an assignment to `.data`."""
        twin: Self = torch_internals.make_wrapper(
            type(self), self.shape, self.stride(), self.storage_offset(), self.dtype, self.device
        )
        twin.__dict__.update({name: getattr(self, name) for name in self._FIELDS})
        return twin

    def _values_in_storage(self) -> torch.Tensor:
        """An ordinary tensor that also has the same offset, in a storage that holds all the values around it."""
        if not self._is_part:
            return self._values()
        if self._whole is None:
            raise RuntimeError(
                "as_strided needs the whole packed weight, and this view of it was parted from the rest by "
                "torch.compile or by offloading: take the view after that, or clone() it"
            )
        storage = self._whole._values().as_strided((self._whole.numel(),), (1,))
        if self.dtype != storage.dtype:
            count = storage.nbytes // self.itemsize
            storage = storage.view(torch.uint8)[: count * self.itemsize].view(self.dtype)
        values = storage.as_strided(self.shape, self.stride(), self.storage_offset())
        torch_internals.copy_lazy_bits(self, values)
        return values

    @classmethod
    def _shortcut(cls, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result, if it can be had without all the values, and else `NotImplemented`."""
        return NotImplemented

    @classmethod
    @torch_internals.never_compiled
    def __torch_dispatch__(
        cls, operator: Operator, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(tensor, ReadOnly) for tensor in _written(operator, args, kwargs)):
            refuse_write(str(operator))
        # Under inference mode, the likes of `to` and `reshape` arrive whole.
        if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if operator.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
            with torch.inference_mode(False):  # the view will share its base's version counter
                return cls._read(operator, args, kwargs)
        return cls._read(operator, args, kwargs)

    @classmethod
    def _read(cls, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (result := cls._shortcut(operator, args, kwargs)) is not NotImplemented:
            return result
        if torch_internals.addresses_storage(operator) and isinstance(args[0], ReadOnly):
            args = args[0]._values_in_storage(), *args[1:]
        source = args[0] if operator.is_view else None
        args, kwargs = map_aggregate((args, kwargs), lambda x: x._values() if isinstance(x, ReadOnly) else x)
        result = operator(*args, **kwargs)
        if not operator.is_view:
            return result
        if not (isinstance(source, ReadOnly) and source._is_part):
            return map_aggregate(result, DecodedView)
        shift = (source.storage_offset() - args[0].storage_offset()) * source.itemsize
        return map_aggregate(result, lambda values: source._share_storage(DecodedView(values, shift)))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":  # as offloading does. Torch alone would leave the inner tensor behind
            if type(value) is not type(self):
                refuse_write("assigning to .data")
            super().__setattr__(name, value)
            self.__dict__.update({key: getattr(value, key) for key in self._FIELDS})
        elif name == "__dict__":  # as `swap_tensors` does, with which diffusers would make a parameter cease to be one
            super().__setattr__(name, value | torch_internals.parameter_mark(self))
        elif name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """It stays frozen. `Parameter` and most loaders ask for gradients by default, as they make a parameter."""
        if requires_grad and isinstance(self, torch.nn.Parameter):
            warn_caller("a packed weight stays frozen: to train it, first call qdequant.torch.unpack on its layer")
        return self

    def data_ptr(self) -> int:
        """Tells tensors apart, as accelerate needs. It is no address, so that no kernel can take bytes for values."""
        address: int = self._inner.data_ptr()
        return address and address | _NO_ADDRESS

    def pin_memory(self) -> "ReadOnly":
        return self if self.is_pinned() else self._around(self._inner.pin_memory())

    def is_pinned(self) -> bool:
        return bool(self._inner.is_pinned())

    def share_memory_(self) -> Self:
        self._inner.share_memory_()
        return self

    def is_shared(self) -> bool:
        return bool(self._inner.is_shared())

    def record_stream(self, stream: torch.Stream) -> None:
        self._inner.record_stream(stream)

    def tolist(self) -> Any:
        return self._values().tolist()

    def __format__(self, specification: str) -> str:
        return format(repr(self) if self.ndim else self.item(), specification)

    def numpy(self, *, force: bool = False) -> npt.NDArray[Any]:
        array: npt.NDArray[Any] = self._values().numpy(force=force)
        array.flags.writeable = False
        return array

    def apply_(self, *arguments: object) -> NoReturn:
        """These three go straight to the memory."""
        refuse_write("a function applied in place")

    map_ = map2_ = apply_

    def storage(self) -> NoReturn:
        """safetensors ends up here."""
        raise RuntimeError(f"packed weights have no storage of values, as safetensors needs: {_HOW_TO_UNPACK}")

    def __dlpack__(self, **options: object) -> NoReturn:
        raise BufferError(f"packed weights have no values in memory to share: {_HOW_TO_UNPACK}")

    @property
    def __cuda_array_interface__(self) -> NoReturn:
        raise AttributeError(f"packed weights have no values in memory to share: {_HOW_TO_UNPACK}")


class DecodedView(ReadOnly):
    """A view of a `Packed` that cuts through its blocks. A write to it could not reach them."""

    def __new__(cls, values: torch.Tensor, shift: int = 0) -> Self:
        """`shift` counts the bytes of the whole tensor's values that lie before the storage of `values`."""
        offset = values.storage_offset() + shift // values.itemsize
        view: Self = torch_internals.make_wrapper(
            cls, values.shape, values.stride(), offset, values.dtype, values.device
        )
        view._inner = values
        torch_internals.copy_lazy_bits(values, view)  # the dispatcher looks at the outermost tensor only
        return view

    def _values(self) -> torch.Tensor:
        return self._inner

    def _around(self, inner: torch.Tensor) -> Self:
        return type(self)(inner)

    def __tensor_flatten__(self) -> tuple[list[str], Part | None]:
        return ["_inner"], self._as_part()

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], part: Part | None, *sizes: object) -> "DecodedView":
        values = inner["_inner"]
        view = DecodedView(values, (part.offset - values.storage_offset()) * values.itemsize if part else 0)
        view._is_part = part is not None
        return view

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._copy().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self._copy()

    def __repr__(self) -> str:
        return f"read-only {self._inner!r}"

    def _copy(self) -> torch.Tensor:
        values = self.dequantize()
        return torch.nn.Parameter(values, requires_grad=False) if isinstance(self, torch.nn.Parameter) else values


def flattened(arguments: Any) -> list[Any]:
    """The arguments or results of an operator, with the items of each list in its place."""
    if not isinstance(arguments, list | tuple):
        return [arguments]
    return [item for value in arguments for item in flattened(value)]


def _written(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    if operator.namespace == "c10d":  # whose schemas do not say
        return flattened(args[0]) if operator.overloadpacket.__name__.endswith("_") else []
    if operator is torch.ops.aten.detach_.default:
        return []
    written = torch_internals.written_arguments(operator)
    return flattened([args[place] if place < len(args) else kwargs.get(name) for place, name in written])


def refuse_write(action: str) -> NoReturn:
    raise RuntimeError(
        f"packed weights and their views are read-only, but {action} would write to one: {_HOW_TO_UNPACK}. "
        "To replace them from a state dict, load it with assign=True"
    )
