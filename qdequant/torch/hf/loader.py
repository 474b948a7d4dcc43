"""`load_model`: a file as one of transformers' causal language models."""

import itertools
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qdequant.device.host_bytes import copy_of
from qdequant.extras import require
from qdequant.files.gguf_file import GGUFFile, model_of
from qdequant.formats import reference
from qdequant.models.building import read_config
from qdequant.models.checkpoint.names import HEAD
from qdequant.models.checkpoint.sampling_defaults import suppressed_tokens
from qdequant.models.checkpoint.weights import Floats, Weights
from qdequant.models.text import stop_tokens
from qdequant.tensor import Tensor, as_packed
from qdequant.torch import checks
from qdequant.torch.hf.base_checks import SAMPLE_VALUES, SAMPLES_ATTRIBUTE
from qdequant.torch.hf.configs import config_fields
from qdequant.torch.hf.conversion import FUSED_KEY, MODEL_TYPES, Conversion, role_of
from qdequant.torch.modules import load_tensor


def load_model(
    path: str | os.PathLike[str] | GGUFFile, *, dtype: torch.dtype = torch.bfloat16, device: Any = "cpu"
) -> Any:
    """A dense model as transformers' causal LM, with its config from the file and its quantized weights still packed.

    Args:
        path: A GGUF file, any shard of a split model, a name such as `hf.co/OWNER/REPO`, or an open `GGUFFile`.
        dtype: That of all the weights, packed or not.
        device: Where the weights go, one at a time and straight from the file.

    Raises:
        NotImplementedError: The architecture is another or has experts, or transformers lacks something in the file.
    """
    checks.check_float(dtype, "dtype")
    device, transformers = torch.device(device), require("transformers", user="load_model", extra="transformers")
    stored = model_of(path)
    if not isinstance(found := stored.metadata.get("general.architecture"), str) or found not in MODEL_TYPES:
        raise NotImplementedError(f"load_model takes the architectures {', '.join(MODEL_TYPES)}, found {found!r:.80}")
    config, stored = read_config(stored)
    weights = Weights(stored)
    their_config = transformers.AutoConfig.for_model(**config_fields(config, weights, stored.metadata))
    # An adapter records this as its base model. PEFT would look a relative path up on the hub.
    their_config.name_or_path = str(Path(stored.path).absolute())
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(their_config, dtype=dtype)
    _compute_buffers(model, device)

    conversion = Conversion(config.architecture, model.config)
    _add_biases(model, conversion, weights)
    names = _file_names(model, conversion)
    outlines = model.state_dict()
    tensors, fused = _take_tensors(
        {own: tuple(outlines[name].shape) for own, name in names.items()}, conversion, weights
    )
    weights.refuse_untaken(f"transformers' {type(model).__name__}", ignored=config.mtp_prefixes)

    state = {names[own]: _restored(own, tensor, conversion, dtype, device) for own, tensor in tensors.items()}
    model.load_state_dict(state, strict=False, assign=True)  # a tied head is missing
    model.tie_weights()
    matrices = {own: tensor for own, tensor in tensors.items() if len(tensor.shape) == 2}
    samples = {names[own].removesuffix(".weight"): _sample(own, tensor, conversion) for own, tensor in matrices.items()}
    setattr(model, SAMPLES_ATTRIBUTE, samples)
    if fused:
        setattr(model.config, FUSED_KEY, fused)
    stops = sorted(token for token in stop_tokens(stored.metadata) if token < model.config.vocab_size)
    model.generation_config.eos_token_id = stops or None
    model.generation_config.suppress_tokens = suppressed_tokens(stored.metadata, model.config.vocab_size) or None
    return model.eval()


def _compute_buffers(model: Any, device: torch.device) -> None:
    """Has transformers fill those that no checkpoint holds, such as RoPE's frequencies, while the rest cost nothing."""
    stored = model.state_dict()
    names = [name for name, _ in model.named_buffers() if name not in stored]
    for name in names:
        _assign(model, name, torch.full_like(model.get_buffer(name), math.nan, device="cpu"))
    with torch.device("cpu"):
        model.initialize_weights()
    for name in names:
        if (buffer := model.get_buffer(name)).isnan().any():
            raise NotImplementedError(f"transformers must compute the buffer {name}, found it left without values")
        _assign(model, name, buffer.to(device))


def _assign(model: Any, name: str, buffer: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, buffer)


def _add_biases(model: Any, conversion: Conversion, weights: Weights) -> None:
    """A file may give any matrix a bias, though a config has fields for only some."""
    layers = {
        conversion.file_name(f"{name}.bias") or name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and (name != "lm_head" or HEAD in weights)
    }
    in_fused = {part for fused, parts in conversion.fusions(layers) if fused in weights for part in parts}
    for name, layer in layers.items():
        if layer.bias is None and (name in weights or name in in_fused):
            layer.bias = torch.nn.Parameter(layer.weight.new_empty(layer.out_features))


def _file_names(model: Any, conversion: Conversion) -> dict[str, str]:
    """From the file's name to the model's, for all that must be loaded."""
    names = {}
    for name in model.state_dict():
        if (own := conversion.file_name(name)) is None:
            raise NotImplementedError(f"gguf must have a name for each of transformers' tensors, found none for {name}")
        if own != HEAD or not model.config.tie_word_embeddings:
            names[own] = name
    return names


def _take_tensors(
    shapes: dict[str, tuple[int, ...]], conversion: Conversion, weights: Weights
) -> tuple[dict[str, Tensor], list[str]]:
    """A tensor on the host for each of `shapes`, and the fused matrices that some were cut from. Nothing is read."""
    tensors, fused_matrices = {}, []
    for fused, parts in conversion.fusions(shapes):
        if fused in weights:
            bounds = [0, *itertools.accumulate(shapes[part][0] for part in parts)]
            data, layout = weights.take(fused, (bounds[-1], *shapes[parts[0]][1:]))
            for part, (start, end) in zip(parts, itertools.pairwise(bounds), strict=True):
                rows = data[start * layout.slice_bytes : end * layout.slice_bytes]
                tensors[part] = Tensor(rows, layout.format.qtype, shapes[part])
            fused_matrices += [fused] if fused.endswith(".weight") else []
    for name, shape in shapes.items():
        if name in tensors:
            continue
        role = role_of(name)
        is_optional = role == "layer_output_scale" or (name.endswith(".bias") and role != "ssm_dt")
        if is_optional and name not in weights:
            tensors[name] = Tensor(np.full(shape, role == "layer_output_scale", np.float32), "F32")
        else:
            data, layout = weights.take(name, (shape[0], shape[-1]) if role == "ssm_conv1d" else shape)
            tensors[name] = Tensor(data, layout.format.qtype, shape)
    return tensors, fused_matrices


def _sample(name: str, matrix: Tensor, conversion: Conversion) -> Floats:
    """The start of the matrix in transformers' order. No reordering moves the first row."""
    data, layout = as_packed(matrix)
    row = torch.tensor(reference.dequantize(copy_of(data[: layout.slice_bytes]), layout.format), device="cpu").flatten()
    if (reordering := conversion.reordering(name)) and reordering.of_columns:
        row = reordering.inverse(row)
    return np.array(row.numpy()[:SAMPLE_VALUES], np.float32)


def _restored(name: str, tensor: Tensor, conversion: Conversion, dtype: torch.dtype, device: Any) -> torch.Tensor:
    """The tensor as it was before llama.cpp's converter."""
    if len(tensor.shape) == 2:
        values = load_tensor(tensor, dtype, device)
    else:  # small, and changed in float32
        data, layout = as_packed(tensor)
        values = torch.tensor(reference.dequantize(copy_of(data), layout.format), device="cpu").view(tensor.shape)
        if conversion.adds_one(name):
            values = values - 1
        elif role_of(name) == "ssm_a":
            if not (values <= 0).all():
                raise NotImplementedError(f"transformers needs {name} to be negative, found {values.max():g}")
            values = (-values).log()
    reordering = conversion.reordering(name)
    return (reordering.inverse(values) if reordering else values).to(device, dtype)
