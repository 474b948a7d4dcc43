"""Tensors that any operation may read, and none may write."""

from collections.abc import Callable
from typing import Any, NoReturn, Self, TypeVar

import numpy.typing as npt
import torch
from torch.utils._pytree import tree_any_only, tree_map_only

from qdequant.errors import warn_caller

Operator = Any
"""An overload, such as `torch.ops.aten.add.Tensor`."""
Hook = TypeVar("Hook", bound=Callable[..., Any])

_HOW_TO_UNPACK = "weight.dequantize() gives an ordinary tensor, and qdequant.torch.unpack(module) an ordinary module"
_NO_ADDRESS = 1 << 62


def never_compiled(hook: Hook) -> Hook:
    """Or it would be, with all that it calls, where a graph breaks. The public ways take seconds to import."""
    frames = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(hook.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
    return hook


class ReadOnly(torch.Tensor):  # type: ignore[misc]
    """Has no memory of its own. Its values come from one inner tensor."""

    _inner: torch.Tensor
    _FIELDS: tuple[str, ...] = ("_inner",)

    __torch_function__ = torch._C._disabled_torch_function_impl

    def dequantize(self) -> torch.Tensor:
        """The values in an ordinary, new tensor."""
        return self._values().clone()

    def _values(self) -> torch.Tensor:
        raise NotImplementedError

    def _around(self, inner: torch.Tensor) -> "ReadOnly":
        """Its like, on a copy or an alias of the inner tensor."""
        raise NotImplementedError

    @classmethod
    def _shortcut(cls, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result, if it can be had without all the values, and else `NotImplemented`."""
        return NotImplemented

    @classmethod
    @never_compiled
    def __torch_dispatch__(
        cls, operator: Operator, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if tree_any_only(ReadOnly, lambda _: True, _written(operator, args, kwargs)):
            _refuse_write(str(operator))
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
        args, kwargs = tree_map_only(ReadOnly, lambda tensor: tensor._values(), (args, kwargs))
        result = operator(*args, **kwargs)
        return tree_map_only(torch.Tensor, DecodedView, result) if operator.is_view else result

    def _stable_hash_for_caching(self) -> str:
        """All that compiled code depends on. `torch.compile` keeps it on disk under this."""
        sizes = self.shape, self.stride(), self._inner.shape, self._inner.storage_offset()
        return repr((type(self).__name__, self.__tensor_flatten__()[1], sizes, self.dtype, self.device))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":  # as offloading does. Torch alone would leave the inner tensor behind
            if type(value) is not type(self):
                _refuse_write("assigning to .data")
            super().__setattr__(name, value)
            self.__dict__.update({field: getattr(value, field) for field in self._FIELDS})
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
        _refuse_write("a function applied in place")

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

    def __new__(cls, values: torch.Tensor) -> Self:
        view: Self = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=values.device
        )
        view._inner = values
        torch._C._set_neg(view, values.is_neg())  # the dispatcher looks at the outermost tensor only
        torch._C._set_conj(view, values.is_conj())
        return view

    def _values(self) -> torch.Tensor:
        return self._inner

    def _around(self, inner: torch.Tensor) -> Self:
        return type(self)(inner)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_inner"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], *facts: object) -> "DecodedView":
        return DecodedView(inner["_inner"])

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._copy().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self._copy()

    def __repr__(self) -> str:
        return f"read-only {self._inner!r}"

    def _copy(self) -> torch.Tensor:
        values = self.dequantize()
        return torch.nn.Parameter(values, requires_grad=False) if isinstance(self, torch.nn.Parameter) else values


def _written(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    if operator.namespace == "c10d":  # whose schemas do not say
        return [args[0]] if operator._opname.endswith("_") else []
    if operator is torch.ops.aten.detach_.default:
        return []
    return [
        args[place] if place < len(args) else kwargs.get(argument.name)
        for place, argument in enumerate(operator._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]


def _may_become_data(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    """Torch asks this before `tensor.data = data`. An ordinary tensor would get a null pointer, and crash."""
    if type(tensor) is not type(data) and (isinstance(tensor, ReadOnly) or isinstance(data, ReadOnly)):
        return False
    return bool(_HAS_COMPATIBLE_TYPE.decompose(tensor, data))


_HAS_COMPATIBLE_TYPE = torch.ops.aten._has_compatible_shallow_copy_type.default
_ATEN = torch.library.Library("aten", "IMPL")
_ATEN.impl(_HAS_COMPATIBLE_TYPE, _may_become_data, "PythonTLSSnapshot")  # a key that ordinary tensors lack


def _refuse_write(action: str) -> NoReturn:
    raise RuntimeError(
        f"packed weights and their views are read-only, but {action} would write to one: {_HOW_TO_UNPACK}. "
        "To replace them from a state dict, load it with assign=True"
    )
