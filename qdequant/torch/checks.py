"""Checks of the operators' arguments that need no data, so that real and fake tensors share them."""

from collections.abc import Sequence

import torch

from qdequant.torch.arrays import check_float


def check_dequantize(data: torch.Tensor, dtype: torch.dtype) -> None:
    _check_bytes(data)
    check_float(dtype, "dtype")


def check_linear(x: torch.Tensor, data: torch.Tensor, shape: Sequence[int], bias: torch.Tensor | None) -> None:
    _check_bytes(data)
    check_float(x.dtype, "x")
    if len(shape) != 2 or not x.ndim or x.shape[-1] != shape[1]:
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


def _check_bytes(data: torch.Tensor) -> None:
    if data.dtype is not torch.uint8:
        raise TypeError(f"packed data must be torch.uint8, found {data.dtype}")
