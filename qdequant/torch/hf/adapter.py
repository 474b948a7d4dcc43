"""`save_adapter`: a PEFT model's LoRA in llama.cpp's GGUF form."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch

from qdequant.errors import warn_caller
from qdequant.extras import require
from qdequant.files.saving import save
from qdequant.torch.hf import lora_checks
from qdequant.torch.hf.base_checks import check_unchanged, unwrapped_modules
from qdequant.torch.hf.conversion import FUSED_KEY, MODEL_TYPES, Conversion, role_of

_ARCHITECTURES = {model_type: own for own, model_type in MODEL_TYPES.items()} | {"mistral": "llama"}
_TABLES = ("token_embd", "per_layer_token_embd")
_IGNORED_BY_LLAMA_CPP = ("per_layer_token_embd", "per_layer_model_proj")


class Lora(NamedTuple):
    """Adds `b @ a` to a matrix of (outputs, inputs), where an embedding's inputs are the tokens."""

    a: torch.Tensor
    b: torch.Tensor


def save_adapter(peft_model: Any, path: str | os.PathLike[str]) -> None:
    """Writes the LoRA that a PEFT model now applies, for `Model(adapter=)` and llama.cpp's `--lora`.

    Args:
        peft_model: Over a model from `load_model`, or over transformers' own of one of those architectures. Several
            active adapters become one.
        path: It is replaced only by a complete file.

    Raises:
        NotImplementedError: The model does something that such a file cannot hold. Nothing has been written.
        ValueError: The base model is seen to have been changed, as by `merge_and_unload`.
    """
    peft, transformers = (require(name, user="save_adapter", extra="transformers") for name in ("peft", "transformers"))
    modules = list(peft_model.modules()) if isinstance(peft_model, torch.nn.Module) else []
    configs = next((module.peft_config for module in modules if hasattr(module, "peft_config")), None)
    model = next((module for module in modules if isinstance(module, transformers.PreTrainedModel)), None)
    if not configs or model is None:
        raise TypeError(f"peft_model must be a transformers model with an adapter, found {type(peft_model).__name__}")
    if Path(path).is_file() and Path(model.name_or_path).is_file() and Path(path).samefile(model.name_or_path):
        raise ValueError(f"path must be another file than the base model's, found {os.fspath(path)!r}")
    conversion = Conversion(_architecture(model.config), model.config.get_text_config())

    lora_checks.check_configs(configs)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, peft.tuners.lora.LoraLayer)}
    adapters = list(dict.fromkeys(adapter for layer in layers.values() for adapter in _applied(layer)))
    if not adapters:
        raise ValueError(f"an adapter must be active and enabled, found none among {list(configs)}")
    lora_checks.check_in_use(configs, adapters)
    lora_checks.check_frozen(model)
    loras = _loras_in_file_order(model, {name: own for name, own in layers.items() if _applied(own)}, conversion)
    check_unchanged(model)

    # llama.cpp scales by alpha / rank, with one alpha for all. Whatever else a layer scales by stays in its B.
    alpha, tensors = float(configs[adapters[0]].lora_alpha or 1), {}
    for name, (a, b) in loras.items():
        pair = {"a": a.T if role_of(name) in _TABLES else a, "b": b * (len(a) / alpha)}
        for side, values in pair.items():
            if not (values := values.float()).isfinite().all():
                raise ValueError(f"the LoRA of {name} must be finite, found NaN or Inf in its {side.upper()}")
            tensors[f"{name}.lora_{side}"] = values.contiguous().numpy()
    if ignored := [name for name in loras if role_of(name) in _IGNORED_BY_LLAMA_CPP]:
        warn_caller(f"llama.cpp loads the LoRA of {' and '.join(ignored)}, but does not apply it")
    metadata = {
        gguf.Keys.General.ARCHITECTURE: conversion.architecture,
        gguf.Keys.General.TYPE: gguf.GGUFType.ADAPTER,
        gguf.Keys.Adapter.TYPE: "lora",
        gguf.Keys.Adapter.LORA_ALPHA: alpha,
    }
    save(path, tensors, metadata)


def _architecture(config: Any) -> str:
    if (model_type := config.get_text_config().model_type) not in _ARCHITECTURES:
        raise NotImplementedError(f"the model's type must be one of {', '.join(_ARCHITECTURES)}, found {model_type!r}")
    return "mistral3" if config.model_type == "mistral3" else _ARCHITECTURES[model_type]  # whose text may be a Mistral


def _applied(layer: Any) -> list[str]:
    """The adapters that take part in the layer's result. Once any is merged, PEFT applies no others."""
    adapters = [] if layer.disable_adapters else layer.merged_adapters or layer.active_adapters
    return [adapter for adapter in adapters if adapter in layer.lora_A or adapter in layer.lora_embedding_A]


def _loras_in_file_order(model: Any, layers: dict[str, Any], conversion: Conversion) -> dict[str, Lora]:
    """By the names of the base file's tensors."""
    modules = list(unwrapped_modules(model.get_decoder(), "model"))
    if (head := model.get_output_embeddings()) is not None:
        modules += unwrapped_modules(head, "lm_head")
    names = {layer: conversion.file_name(f"{name}.weight") for name, layer in modules}
    is_tied = head is not None and head.weight is model.get_input_embeddings().weight
    loras = {}
    for path, layer in layers.items():
        a, b = _lora_of(path, layer)
        if (name := names.get(layer)) is None:
            if a.any() and b.any():  # text alone leaves a vision tower's at zero
                raise NotImplementedError(
                    f"a GGUF adapter holds only the text model's matrices, found a LoRA on {path}"
                )
            continue
        if is_tied and role_of(name) in ("token_embd", "output"):
            raise NotImplementedError(
                f"llama.cpp cannot apply a LoRA to an embedding and a head that are tied, found one on {path}"
            )
        if reordering := conversion.reordering(name):
            a, b = (reordering(a), b) if reordering.of_columns else (a, reordering(b))
        loras[name] = Lora(a, b)
    if not loras:
        raise ValueError(f"the text model must have a LoRA, found one only on {', '.join(layers):.80}")

    by_name = {name: layer for layer, name in names.items() if name}
    for fused, parts in conversion.fusions(by_name):
        if fused in getattr(model.config, FUSED_KEY, ()) and loras.keys() & parts:
            own = [loras.pop(part) if part in loras else _no_lora(by_name[part]) for part in parts]
            loras[fused] = Lora(torch.cat([lora.a for lora in own]), torch.block_diag(*(lora.b for lora in own)))
    return loras


def _lora_of(path: str, layer: Any) -> Lora:
    """The layer's adapters side by side, with their scalings in B. Float64 lets a scaling be undone exactly."""
    own = []
    for adapter in _applied(layer):
        if adapter in layer.lora_embedding_A:
            a, b = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
        else:
            a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
        if a.ndim != 2:
            raise NotImplementedError(f"a GGUF adapter holds only the LoRAs of matrices, found a convolution in {path}")
        if a.is_meta or b.is_meta:
            raise ValueError(f"the LoRA of {path} must have values, found it on the meta device")
        own.append(Lora(a.detach().cpu().double(), b.detach().cpu().double() * layer.scaling[adapter]))
    return Lora(torch.cat([lora.a for lora in own]), torch.cat([lora.b for lora in own], dim=1))


def _no_lora(layer: Any) -> Lora:
    zeros = torch.zeros(0, dtype=torch.float64, device="cpu")
    return Lora(zeros.view(0, layer.in_features), zeros.view(layer.out_features, 0))
