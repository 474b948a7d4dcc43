"""Random adapters in llama.cpp's form, and models from which they are subtracted.

With its adapter such a model is the original again, whose logits llama.cpp or transformers has recorded.
"""

import itertools
import re

import gguf
import numpy as np

import qdequant

ALPHA = 24.0
RANKS = 3, 16, 1, 7, 20
_SHARE = 0.5
"""An update's size beside its matrix's."""


def is_matrix(name, values):
    is_weight = name.endswith(".weight") and not re.search("conv1d|norm", name)
    return is_weight and (values.ndim > 1 or "gate_inp_shexp" in name)


def random_factors(tensors, ranks=RANKS, seed=0):
    """(B, A) for each matrix, such that `B @ A` is its update. The ranks take turns."""
    random, factors = np.random.default_rng(seed), {}
    matrices = {name: np.atleast_2d(values) for name, values in tensors.items() if is_matrix(name, values)}
    for (name, values), rank in zip(matrices.items(), itertools.cycle(ranks)):
        *stack, rows, columns = values.shape
        size = _SHARE * values.std(dtype=np.float64) / np.sqrt(rank)
        factors[name] = random.normal(0, size, (*stack, rows, rank)), random.normal(0, 1, (*stack, rank, columns))
    return factors


def merged(tensors, factors, sign=1):
    """A matrix's scale is not its update's."""
    result = dict(tensors)
    for name, (b, a) in factors.items():
        scale = 1 if "gate_inp" in name else tensors.get(name.removesuffix("weight") + "scale", 1)  # Gemma's is a norm
        update = b @ a / np.reshape(scale, (-1, 1, 1))
        result[name] = (tensors[name] + sign * update.reshape(tensors[name].shape)).astype(np.float32)
    return result


def write(path, architecture, factors, *, alpha=ALPHA, scale=1, keys=None, tensors=None, store=np.float32):
    """`store` makes an array of a factor, or packed bytes with their type. None drops one of `keys` or `tensors`."""
    own = {}
    for name, (b, a) in factors.items():
        b = b / scale / (alpha / b.shape[-1] if alpha else 1)
        a, b = (b, a.T) if name.endswith("token_embd.weight") else (a, b)
        own |= {f"{name}.lora_a": store(a), f"{name}.lora_b": store(b)}
    writer = gguf.GGUFWriter(path, architecture)
    keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": float(alpha)} | (keys or {})
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in (own | (tensors or {})).items():
        if values is not None:
            data, qtype = values if isinstance(values, tuple) else (values, None)
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=qtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def split(path, folder, factors=None, **options):
    """Takes a random adapter, or those factors, out of the model. Gives the paths of the rest and of the adapter."""
    tensors = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}
    factors = factors or random_factors(tensors)
    with qdequant.open(path) as file:
        qdequant.save(base := folder / "base.gguf", merged(tensors, factors, sign=-1), dict(file.metadata))
        return base, write(folder / "adapter.gguf", file.metadata["general.architecture"], factors, **options)
