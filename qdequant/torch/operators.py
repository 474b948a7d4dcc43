"""`torch.ops.qdequant`: the schemas, and what they are to the compiler, autograd and autocast."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from qdequant.device.torch_internals import any_autocast_check, is_dispatcher_watched, is_transformed
from qdequant.torch import checks, compute

_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter
_LIBRARY = torch.library.Library("qdequant", "DEF")
_LIBRARY.define("dequantize(Tensor data, str qtype, SymInt[] shape, ScalarType dtype) -> Tensor")
_LIBRARY.define("linear(Tensor x, Tensor data, str qtype, SymInt[] shape, Tensor? bias=None) -> Tensor")

_is_any_autocast_enabled = any_autocast_check()

dequantize = torch.ops.qdequant.dequantize.default
linear = torch.ops.qdequant.linear.default


def has_linear(x: torch.Tensor, shape: tuple[int, ...], bias: torch.Tensor | None) -> bool:
    """Whether the operator does all that `F.linear` would. It has no rules for forward mode or `torch.func`."""
    fits = len(shape) == 2 and x.dtype in checks.FLOATS and (bias is None or bias.shape == shape[:1])
    return fits and not is_transformed()


def fast_linear(
    x: torch.Tensor, data: torch.Tensor, qtype: str, shape: Sequence[int], bias: torch.Tensor | None
) -> torch.Tensor:
    """The way through the dispatcher takes as long as the launch, so it is skipped unless something watches it."""
    if is_dynamo_compiling() or is_dispatcher_watched() or not _are_plain(x, data, bias):
        return linear(x, data, qtype, shape, bias)
    if _is_any_autocast_enabled() and torch.is_autocast_enabled(device_type := "cuda" if x.is_cuda else "cpu"):
        x = x.to(torch.get_autocast_dtype(device_type))
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _TrackedLinear.apply(x, data, qtype, shape, bias)
    return compute.linear(x, data, qtype, shape, bias)


def _are_plain(x: torch.Tensor, data: torch.Tensor, bias: torch.Tensor | None) -> bool:
    return (
        type(x) in _PLAIN_TYPES
        and type(data) in _PLAIN_TYPES
        and (x.is_cuda or x.is_cpu)
        and x.layout is torch.strided
        and not (x.is_nested or x.is_neg())
        and (bias is None or (type(bias) in _PLAIN_TYPES and not bias.is_neg()))
    )


def _fake_dequantize(data: torch.Tensor, qtype: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    checks.check_dequantize(data, dtype)
    return data.new_empty(shape, dtype=dtype)


def _fake_linear(
    x: torch.Tensor, data: torch.Tensor, qtype: str, shape: Sequence[int], bias: torch.Tensor | None = None
) -> torch.Tensor:
    checks.check_linear(x, data, shape, bias)
    return x.new_empty((*x.shape[:-1], shape[0]))


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: object = None) -> None:
    _, data, ctx.qtype, ctx.shape, bias = inputs
    ctx.bias_dtype = bias.dtype if bias is not None and bias.requires_grad else None
    ctx.save_for_backward(data)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    of_x = of_bias = None
    if ctx.needs_input_grad[0]:
        of_x = gradient @ dequantize(*ctx.saved_tensors, ctx.qtype, ctx.shape, gradient.dtype)
    if ctx.bias_dtype is not None:
        of_bias = gradient.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32).to(ctx.bias_dtype)
    return of_x, None, None, None, of_bias


class _TrackedLinear(torch.autograd.Function):  # type: ignore[misc]
    backward = staticmethod(_backward)

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        _save_for_backward(ctx, inputs)
        return compute.linear(*inputs)


def _linear_under_autocast(device_type: str, x: torch.Tensor, *others: object) -> torch.Tensor:
    """The weight is decoded for the dtype of `x`, and the bias may have any."""
    with torch.autocast(device_type, enabled=False):
        return linear(x.to(torch.get_autocast_dtype(device_type)), *others)


for _key in "CPU", "CUDA":
    _LIBRARY.impl(dequantize, compute.dequantize, _key)
    _LIBRARY.impl(linear, compute.linear, _key)
    _LIBRARY.impl(linear, functools.partial(_linear_under_autocast, _key.lower()), f"Autocast{_key}")
torch.library.register_fake(dequantize, _fake_dequantize, lib=_LIBRARY)
torch.library.register_fake(linear, _fake_linear, lib=_LIBRARY)
torch.library.register_autograd(linear, _backward, setup_context=_save_for_backward, lib=_LIBRARY)
