"""Checks of the operators' arguments that need no data, so that real and fake tensors share them."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch

from qdequant.dtypes import FLOAT_NAMES

FLOATS = tuple(getattr(torch, name) for name in FLOAT_NAMES)


class Outline(NamedTuple):
    """All that the checks ask of a tensor."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


Operand: TypeAlias = torch.Tensor | Outline


def check_float(dtype: object, name: str) -> None:
    if dtype not in FLOATS:
        raise TypeError(f"{name} must be torch.float32, torch.float16 or torch.bfloat16, found {dtype!r}")


def check_dequantize(data: Operand, dtype: torch.dtype) -> None:
    _check_bytes(data)
    check_float(dtype, "dtype")


def check_linear(x: Operand, data: Operand, shape: Sequence[int], bias: Operand | None) -> None:
    _check_bytes(data)
    check_float(x.dtype, "x")
    if len(shape) != 2 or not x.shape or x.shape[-1] != shape[1]:
        raise ValueError(f"x must be (..., k) and the weight (n, k); found {tuple(x.shape)} and {tuple(shape)}")
    device = x.device
    if data.device != device:
        raise RuntimeError(f"the weight must be on the device of x, {device}, found it on {data.device}")
    if bias is not None:
        check_float(bias.dtype, "bias")
        if bias.shape != (shape[0],):
            raise ValueError(f"bias must have shape ({shape[0]},), found {tuple(bias.shape)}")
        if bias.device != device:
            raise RuntimeError(f"bias must be on the device of x, {device}, found it on {bias.device}")


def _check_bytes(data: Operand) -> None:
    if data.dtype is not torch.uint8:
        raise TypeError(f"packed data must be torch.uint8, found {data.dtype}")
