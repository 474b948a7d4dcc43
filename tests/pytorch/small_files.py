"""Small random files of each dense architecture, for `load_model` and `save_adapter`."""

import gguf
import numpy as np
import torch

import qdequant
import qdequant.torch
from qdequant.formats import find_format
from tests.models import converted, samples
from tests.oracle import tame_weights
from tests.pytorch.twins import DEVICE

PROMPT = samples.TOKENS[:15]  # longer than the windows
DENSE = ("llama", "llama-biases", "mistral3", "qwen2", "qwen3", "qwen35", "gemma3", "gemma4-small")


def write(name, path, keys=None, tensors=None, metadata=None):
    """A sample or a converted model. `keys` are under the architecture's name, and None drops a key or a tensor."""
    if name in converted.NAMES:
        return converted.rewritten(name, path, keys, tensors)
    if name.startswith("qwen35"):
        keys, tensors = _DELTA_KEYS | (keys or {}), _delta_tensors() | (tensors or {})
    architecture = (samples.SAMPLES | samples.MTP_SAMPLES)[name].architecture
    keys = {f"{architecture}.{key}": value for key, value in (keys or {}).items()}
    return samples.write(name, path, metadata=keys | (metadata or {}), tensors=tensors)


# Four value heads to each of two key heads, so that their reordering is not its own inverse.
_DELTA_KEYS = {"ssm.time_step_rank": 8, "ssm.inner_size": 256, "attention.layer_norm_rms_epsilon": 1e-6}


def _delta_tensors():
    random = np.random.default_rng(0)
    shapes = {"attn_qkv": (384, 64), "attn_gate": (256, 64), "ssm_conv1d": (384, 4), "ssm_out": (64, 256)}
    shapes |= {"ssm_alpha": (8, 64), "ssm_beta": (8, 64)}
    tensors = {f"{name}.weight": random.normal(0, shape[1] ** -0.5, shape) for name, shape in shapes.items()}
    tensors |= {"ssm_a": -np.geomspace(0.005, 0.9, 8), "ssm_dt.bias": np.linspace(2, -2, 8)}
    return {f"blk.0.{name}": values.astype(np.float32) for name, values in tensors.items()}


def values_of(path):
    """As gguf-py decodes them."""
    tensors = gguf.GGUFReader(path).tensors
    return {tensor.name: gguf.quants.dequantize(tensor.data, tensor.tensor_type).copy() for tensor in tensors}


def with_tensors(source, path, tensors):
    """A file with the metadata of `source`, and only these tensors."""
    with qdequant.open(source) as file:
        qdequant.save(path, tensors, file.metadata)
    return path


def quantized_and_dense(source):
    """Two files of the same values. Rows of 256 are Q4_K, whose blocks are longer than a head."""
    stored = values_of(source)
    for place, (name, values) in enumerate(stored.items()):
        if values.ndim == 2 and values.shape[1] == 256:
            data, _ = tame_weights(find_format("Q4_K"), values.shape, largest=0.3)
            stored[name] = qdequant.Tensor(data, "Q4_K", values.shape)
        elif values.ndim == 2 and not values.shape[1] % 32:
            qtype = gguf.GGMLQuantizationType[("Q8_0", "Q4_0")[place % 2]]
            stored[name] = qdequant.Tensor(gguf.quants.quantize(values, qtype), qtype, values.shape)
    packed = with_tensors(source, source.with_suffix(".packed"), stored)
    return packed, with_tensors(source, source.with_suffix(".dense"), values_of(packed))


def fused(source, groups):
    """A copy in which each group of a layer's matrices, if it has them all, is one."""
    tensors = values_of(source)
    for layer in range(4):
        for name, roles in groups.items():
            if all(part in tensors for part in [f"blk.{layer}.{role}.weight" for role in roles]):
                parts = [tensors.pop(f"blk.{layer}.{role}.weight") for role in roles]
                tensors[f"blk.{layer}.{name}.weight"] = np.concatenate(parts)
    return with_tensors(source, source.with_suffix(".fused"), tensors)


FUSIONS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
}


def load(path):
    return qdequant.torch.load_model(path, dtype=torch.float32, device=DEVICE)


def logits(model, tokens=PROMPT):
    with torch.no_grad():
        return model(torch.tensor([tokens], device=DEVICE)).logits[0].float().cpu()
