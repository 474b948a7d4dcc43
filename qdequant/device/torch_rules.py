"""What a call must do so that neither autograd nor `torch.compile` is misled. Torch is never imported from here."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from qdequant.device import torch_internals
from qdequant.errors import warn_caller

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def untracked(tensor: Any, name: str, will_write: bool = False) -> Any:
    """The torch tensor out of autograd's sight, as DLPack wants it. `name` is for the warning."""
    torch = sys.modules["torch"]
    if will_write:  # a backward pass that saved the old values then raises
        torch.autograd.graph.increment_version(tensor)
    if not tensor.requires_grad:
        return tensor
    if torch.is_grad_enabled() and not (will_write and tensor.is_leaf):  # filling a parameter loses nothing
        warn_caller(
            f"{name} requires a gradient, but autograd does not see this call: use qdequant.torch, "
            "or torch.no_grad() if no gradient is wanted"
        )
    return tensor.detach()


def breaks_torch_graph(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`torch.compiler.disable`, for a library that may be imported before torch or without it."""
    disabled = None

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        nonlocal disabled
        if disabled is None:
            if not torch_internals.is_compiler_imported():
                return function(*args, **kwargs)
            torch_internals.skip_own_frame(call)  # or this is compiled for each kind of argument
            disabled = sys.modules["torch"].compiler.disable(function)
        result: Result = disabled(*args, **kwargs)
        return result

    return torch_internals.break_graph_in_callers(call)
