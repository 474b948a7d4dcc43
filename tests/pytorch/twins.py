"""Packed tensors and models, each with a dense twin that the CPU reference has decoded."""

import copy

import gguf
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import qdequant
from qdequant.formats import find_format
from qdequant.torch import Packed
from tests.oracle import tame_weights
from tests.support import ON_GPU

DEVICE = "cuda" if ON_GPU else "cpu"
TOLERANCES = {torch.float32: 2e-3, torch.float16: 3e-3, torch.bfloat16: 1e-2}


def twins(shape, qtype="Q8_0", dtype=torch.float32, device=DEVICE, seed=0, flat=False):
    """Rows that do not fill their blocks are padded, unless `flat`."""
    stored = (int(np.prod(shape)),) if flat else shape
    data, values = tame_weights(find_format(qtype), stored, seed, largest=4)
    dense = torch.from_numpy(values.astype(np.float32)).reshape(shape).contiguous().to(device, dtype)
    return Packed(qdequant.Tensor(data, qtype, shape), dtype=dtype, device=device), dense


def random(*shape, dtype=torch.float32, device=DEVICE, **options):
    return torch.randn(shape, dtype=dtype, device=device, **options)


def error(found, expected):
    assert found.shape == expected.shape
    found, expected = found.detach().double().cpu(), expected.detach().double().cpu()
    return float((found - expected).norm() / expected.norm())


def assert_same(found, expected):
    assert (found.shape, found.dtype, found.device) == (expected.shape, expected.dtype, expected.device)
    assert torch.equal(found, expected)


def quantized(state):
    """What to store of each tensor, as gguf-py codes it, and the values that then stand for it."""
    stored, values = {}, {}
    for place, (name, tensor) in enumerate(state.items()):
        qtype = gguf.GGMLQuantizationType[("Q8_0", "Q4_0", "Q5_1")[place % 3]]
        if tensor.ndim < 2 or (tensor.shape[1] if tensor.ndim == 2 else tensor.numel()) % 32:
            qtype = gguf.GGMLQuantizationType.F32
        data = gguf.quants.quantize(tensor.detach().numpy().reshape(-1), qtype)
        stored[name] = qdequant.Tensor(data, qtype, tensor.shape)
        values[name] = torch.tensor(gguf.quants.dequantize(data, qtype)).view(tensor.shape)
    return stored, values


def twin_models(model):
    """The model with packed matrices, and with their values. Both are frozen."""
    stored, values = quantized(dict(model.named_parameters()))
    packed, dense = copy.deepcopy(model), copy.deepcopy(model)
    for name, tensor in stored.items():
        dense.get_parameter(name).data = values[name]
        if tensor.qtype.name != "F32":  # a swap keeps the ties
            torch.utils.swap_tensors(
                packed.get_parameter(name), torch.nn.Parameter(Packed(tensor, dtype=torch.float32))
            )
    return [twin.requires_grad_(False).eval().to(DEVICE) for twin in (packed, dense)]


def packed_names(model):
    return {name for name, parameter in model.named_parameters() if isinstance(parameter, Packed)}


def saved_for_backward(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        function()
    return saved


class Calls(TorchDispatchMode):
    """Notes the operators that reach it."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(str(operator))
        return operator(*args, **kwargs or {})
