"""Refuses a base model that is no longer its file's, since an adapter for it would not fit that file."""

from collections.abc import Iterator
from typing import Any

import torch

from qdequant.torch.read_only import ReadOnly

SAMPLES_ATTRIBUTE, SAMPLE_VALUES = "gguf_weight_samples", 256
"""A loaded model keeps so many of each matrix's first values, by the name of its layer."""

_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 2**-7, 1e-5
"""More than a change of dtype leaves, or merging and unmerging in bfloat16."""
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def unwrapped_modules(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Under the names that they have without `torch.compile` and `checkpoint_wrapper`. A wrapper comes first."""
    for name, own in module.named_modules(prefix=prefix):
        yield ".".join(part for part in name.split(".") if part not in _WRAPPERS), own


def check_unchanged(model: Any) -> None:
    if (found := len(model.get_decoder().layers)) != (expected := model.config.get_text_config().num_hidden_layers):
        raise ValueError(f"the base model must have the {expected} layers of its config, found {found}")
    layers, refusal = dict(unwrapped_modules(model)), "the base model must have the weights that load_model gave it"
    for name, sample in getattr(model, SAMPLES_ATTRIBUTE, {}).items():
        if name not in layers:
            raise ValueError(f"{refusal}, found none in {name}")
        if _differs(layers[name], torch.from_numpy(sample)):
            raise ValueError(
                f"{refusal}, found others in {name}: in place of merge_and_unload(), "
                "keep an earlier LoRA active beside the new one"
            )


def _differs(layer: Any, sample: torch.Tensor) -> bool:
    if isinstance(layer.weight, ReadOnly) or layer.weight.is_meta:  # nothing writes the first or can read the second
        return False
    merged = [layer.get_delta_weight(adapter)[0].detach().cpu() for adapter in getattr(layer, "merged_adapters", ())]
    found = (layer.weight.detach()[0].cpu().float() - sum(merged))[: len(sample)]
    return bool((found - sample).norm() > _RELATIVE_ROUNDING * sample.norm() + _ABSOLUTE_ROUNDING * len(sample) ** 0.5)
