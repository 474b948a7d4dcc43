"""Whole models: from a file to a state dict, and from dense parameters to packed ones and back."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from qdequant.errors import warn_caller
from qdequant.files.gguf_file import GGUFFile, model_of
from qdequant.formats import PlainFormat
from qdequant.ops.quantize import quantize
from qdequant.ops.quantize.recipes import writable_format
from qdequant.tensor import Tensor, as_packed
from qdequant.torch import checks, compute
from qdequant.torch.packed import Packed
from qdequant.torch.read_only import ReadOnly

Module = TypeVar("Module", bound=torch.nn.Module)

_LAYERS = torch.nn.Linear, torch.nn.Embedding
_MOST_NAMES = 3


def load_state_dict(
    path: str | os.PathLike[str] | GGUFFile, *, dtype: torch.dtype | None = None, device: Any = "cpu"
) -> dict[str, torch.Tensor]:
    """A GGUF's tensors under the file's names: `Packed`, or ordinary for vectors and types of single numbers.

    Args:
        path: A GGUF file, any shard of a split model, a name such as `hf.co/OWNER/REPO`, or an open `GGUFFile`.
        dtype: That of all the floats, packed or not. By default float32 and float64 stay as they are, and the rest
            are bfloat16. Integers always keep their own.
        device: Where the tensors go. On the CPU they are copies, which do not depend on the file.
    """
    if dtype is not None:
        checks.check_float(dtype, "dtype")
    tensors = {name: stored.as_tensor() for name, stored in model_of(path).tensors.items()}
    for tensor in tensors.values():
        as_packed(tensor)  # refuses a bad one before reading any
    return {name: load_tensor(tensor, dtype, device) for name, tensor in tensors.items()}


def load_tensor(tensor: Tensor, dtype: torch.dtype | None, device: Any) -> torch.Tensor:
    """One value of `load_state_dict`."""
    packed, format = Packed(tensor, dtype=dtype, device=device), as_packed(tensor).layout.format
    if not isinstance(format, PlainFormat):
        return packed if packed.ndim > 1 else _quietly_dequantized(packed)
    values = packed.packed_bytes.view(getattr(torch, format.dtype_name)).view(tensor.shape)
    is_converted = values.is_floating_point() and (dtype is not None or values.itemsize < 4)
    return values.to(packed.dtype) if is_converted else values


def pack(module: Module, qtype: object) -> Module:
    """Quantizes the weights of all `Linear` and `Embedding` layers, which freezes them. Each stays on its device."""
    format = writable_format(qtype)
    layers = {name: layer for name, layer in module.named_modules() if isinstance(layer, _LAYERS)}
    misfits = [name for name, layer in layers.items() if layer.weight.shape[-1] % format.block_values]
    chosen = {id(layer.weight): name for name, layer in layers.items() if name not in misfits}
    if computed := [name for name in chosen.values() if not _has_own_weight(layers[name])]:
        raise ValueError(f"a weight to pack must be a parameter, found a computed one in {_some(computed)}")

    def packed(weight: torch.Tensor) -> torch.Tensor:
        if id(weight) not in chosen or (isinstance(weight, Packed) and weight.qtype is format.qtype):
            return weight
        try:
            return _quantized(weight, qtype)
        except (TypeError, ValueError) as error:
            raise type(error)(f"the weight of {chosen[id(weight)]!r} cannot be packed: {error}") from None

    _replace_tensors(module, packed)
    if misfits:
        blocks = f"whole {format.name} blocks of {format.block_values} values"
        warn_caller(f"layers whose rows are not {blocks} were left as they are: {_some(misfits)}")
    return module


def unpack(module: Module) -> Module:
    """Makes all packed parameters and buffers ordinary. They stay frozen until `requires_grad_()`."""
    _replace_tensors(module, lambda tensor: _quietly_dequantized(tensor) if isinstance(tensor, ReadOnly) else tensor)
    return module


def _has_own_weight(layer: torch.nn.Module) -> bool:
    return "weight" in dict(layer.named_parameters(recurse=False))


def _quantized(weight: torch.Tensor, qtype: object) -> torch.Tensor:
    if weight.is_meta:
        raise ValueError("it is on the meta device, and has no values")
    values = _quietly_dequantized(weight) if isinstance(weight, ReadOnly) else weight.detach()
    stream = torch.cuda.current_stream(values.device) if values.is_cuda else None
    packed = Packed(quantize(values, qtype, stream=stream), dtype=values.dtype)
    return packed.clone() if values.is_cuda else packed.cpu()  # into torch's own memory


def _some(names: list[str]) -> str:
    others = len(names) - _MOST_NAMES
    return ", ".join(map(repr, names[:_MOST_NAMES])) + (f" and {others} more" if others > 0 else "")


def _quietly_dequantized(tensor: ReadOnly) -> torch.Tensor:
    """Doing it once on the CPU is worth no warning."""
    if isinstance(tensor, Packed) and tensor.is_cpu:
        return compute.decode_on_cpu(tensor.packed_bytes, tensor._layout, tensor.dtype)
    return tensor.dequantize()


def _replace_tensors(module: torch.nn.Module, replace: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Tied ones stay tied. Nothing changes until all are made, so that a failure loses nothing."""
    places = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    replacements = {}
    for old in {id(tensor): tensor for _, tensor in places}.values():
        if (new := replace(old)) is not old:
            is_parameter = isinstance(old, torch.nn.Parameter)
            replacements[id(old)] = torch.nn.Parameter(new, requires_grad=False) if is_parameter else new
    for name, old in places:
        if id(old) in replacements:
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, replacements[id(old)])
