"""Every private name of PyTorch's that qdequant uses, so that a new PyTorch has one file to break.

Each has no public equivalent, or one that is too slow for a call that takes the host 13 µs in all. The core uses this
file too, so it looks torch up and never imports it.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)

_modules: dict[str, Any] = sys.modules


# On the way to every launch


def is_imported(name: str) -> bool:
    """Whether a module is there whole. Another thread may be importing it, while a `Model`'s engine runs."""
    module = _modules.get(name)
    return module is not None and not getattr(module.__spec__, "_initializing", False)


def current_stream(device: int) -> int:
    """The handle of torch's current stream. `torch.cuda.current_stream` takes microseconds to wrap it."""
    handle: int = _modules["torch"]._C._cuda_getCurrentRawStream(device)
    return handle


def is_on_another_gpu(tensor: Any) -> Any:
    """Whether a tensor's GPU is not the current one. `torch.cuda.current_device` also checks that CUDA has started."""
    return tensor.is_cuda and tensor.get_device() != _modules["torch"]._C._cuda_getDevice()


def is_transformed() -> Any:
    """Whether forward mode or a transform of `torch.func` is on."""
    torch = _modules["torch"]
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_dispatcher_watched() -> Any:
    """Whether a dispatch mode, a tracer or the profiler is on. `torch.jit.is_tracing` takes twice as long."""
    torch = _modules["torch"]
    return (
        torch._C._len_torch_dispatch_stack() or torch._C._is_tracing() or torch.autograd.profiler._is_profiler_enabled
    )


def any_autocast_check() -> Callable[[], bool]:
    """A function that tells whether autocast is on anywhere, in half the time of `torch.is_autocast_enabled`."""
    check: Callable[[], bool] = _modules["torch"]._C._is_any_autocast_enabled
    return check


def strided_allocator(device: Any) -> Any:
    """A function of shape, strides and dtype, which compiled code uses. `torch.empty` takes three times as long."""
    allocators = _modules["torch"]._C._dynamo.guards
    return allocators._empty_strided_cpu if device.type == "cpu" else allocators._empty_strided_cuda


# Tensor subclasses


def make_wrapper(cls: type, shape: Any, strides: Any, offset: Any, dtype: Any, device: Any) -> Any:
    """A tensor of that class with no memory of its own."""
    return _modules["torch"].Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=device)


def no_torch_function() -> Any:
    """The `__torch_function__` of a subclass that leaves everything to its `__torch_dispatch__`."""
    return _modules["torch"]._C._disabled_torch_function_impl


def without_torch_function() -> AbstractContextManager[None]:
    """Within it, subclasses' `__torch_function__` is passed over."""
    context: AbstractContextManager[None] = _modules["torch"]._C.DisableTorchFunctionSubclass()
    return context


def without_dispatch_modes() -> AbstractContextManager[None]:
    """Within it, operations are no part of a graph that is being traced."""
    context: AbstractContextManager[None] = _modules["torch"].utils._python_dispatch._disable_current_modes()
    return context


def copy_lazy_bits(source: Any, target: Any) -> None:
    """Gives `target` the pending negation and conjugation of `source`."""
    _modules["torch"]._C._set_neg(target, source.is_neg())
    _modules["torch"]._C._set_conj(target, source.is_conj())


def parameter_mark(tensor: Any) -> dict[str, bool]:
    """The attribute by which a tensor of a subclass counts as a `Parameter`, if this one has it."""
    return {"_is_param": True} if getattr(tensor, "_is_param", False) else {}


def intercept(operator: Any, kernel: Callable[..., Any]) -> Any:
    """Gives `kernel` an operator that torch would take apart before any subclass saw it. Keep the result alive."""
    library = _modules["torch"].library.Library("aten", "IMPL")
    library.impl(operator, kernel, "PythonTLSSnapshot")  # a key that ordinary tensors lack
    return library


def data_assignment_check() -> Any:
    """The operator that torch asks whether `tensor.data = data` is allowed."""
    return _modules["torch"].ops.aten._has_compatible_shallow_copy_type.default


# Operators, as `__torch_dispatch__` gets them


def conversion_operator() -> Any:
    """What `Tensor.to` becomes when it has to copy."""
    return _modules["torch"].ops.aten._to_copy.default


def is_view(operator: Any) -> bool:
    """Whether an operator makes a view, or is the end of a `reshape` that had to copy, which autograd never sees."""
    return operator.is_view or operator is _modules["torch"].ops.aten._unsafe_view.default


def addresses_storage(operator: Any) -> bool:
    """Whether an operator lays strides of its own over the storage of its first argument."""
    name: str = operator.overloadpacket.__name__
    return name.startswith(("as_strided", "_reshape_alias"))


def written_arguments(operator: Any) -> Iterator[tuple[int, str]]:
    """The place and the name of each argument that an operator's schema says it writes to."""
    for place, argument in enumerate(operator._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            yield place, argument.name


# The compiler


def cached_on_disk_under(key: Callable[[Any], str]) -> Callable[[Class], Class]:
    """Gives a tensor subclass its part of the name under which `torch.compile` keeps code on disk."""

    def decorate(cls: Class) -> Class:
        cls._stable_hash_for_caching = key  # type: ignore[attr-defined]
        return cls

    return decorate


def never_compiled(hook: Function) -> Function:
    """Keeps the compiler out of a function and all that it calls. `torch.compiler.disable` takes seconds to import."""
    frames = _modules["torch"]._C._dynamo.eval_frame
    frames.set_code_exec_strategy(hook.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
    return hook


def is_compiler_imported() -> bool:
    """Whether torch's compiler is imported. Until then, nothing can be under it. This works without torch."""
    return is_imported("torch._dynamo")


def skip_own_frame(function: Callable[..., Any]) -> None:
    """Keeps the compiler, which must be imported, out of a function but not out of what that calls."""
    _modules["torch._dynamo"].eval_frame.skip_code(function.__code__)


def break_graph_in_callers(function: Function) -> Function:
    """Marks a function as `torch.compiler.disable` does. This works without torch."""
    vars(function)["_torchdynamo_disable"] = True
    return function
