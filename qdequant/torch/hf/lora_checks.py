"""Refuses the PEFT models that compute anything but their base model's result plus low-rank products."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

import torch

_KEEP_THE_BASE = (True, False, "gaussian", "eva", "mica", "nora", "orthogonal")
"""Values of `init_lora_weights`. The others, such as PiSSA's, take the adapter's first values out of the weights."""

_CHANGE_THE_BASE = {"kasa_config": "KaSA", "layer_replication": "repeated layers"}
_NOT_LOW_RANK = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "alora_invocation_tokens": "aLoRA",
    "lora_bias": "biases",
    "modules_to_save": "whole modules",
    "trainable_token_indices": "trainable tokens",
    "target_parameters": "adapted parameters",
}
_ONLY_CHANGE_TRAINING = ("velora_config",)


def check_configs(configs: Mapping[str, Any]) -> None:
    """For all of a model's adapters, since one that is not in use has still left its mark on the base."""
    for adapter, config in configs.items():
        if config.peft_type != "LORA":
            raise NotImplementedError(
                f"the adapter {adapter!r} must be of the kind LORA, found {config.peft_type.value}"
            )
        init = config.init_lora_weights
        if (init.lower() if isinstance(init, str) else init) not in _KEEP_THE_BASE:
            _refuse(adapter, config, "init_lora_weights", "changes to the base model's weights")
        if config.bias != "none":
            _refuse(adapter, config, "bias", "biases")
        _refuse_any(adapter, config, _CHANGE_THE_BASE)


def check_in_use(configs: Mapping[str, Any], adapters: Collection[str]) -> None:
    for adapter in adapters:
        fields = dataclasses.fields(config := configs[adapter])
        variants = {field.name for field in fields if field.metadata.get("is_lora_variant")} - {*_ONLY_CHANGE_TRAINING}
        _refuse_any(adapter, config, dict.fromkeys(sorted(variants), "this variant of LoRA") | _NOT_LOW_RANK)


def check_frozen(model: torch.nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and ".lora_" not in name:
            raise NotImplementedError(f"all but the LoRA must be frozen, found the trainable parameter {name}")


def _refuse_any(adapter: str, config: Any, options: Mapping[str, str]) -> None:
    for option, what in options.items():
        if getattr(config, option, None):
            _refuse(adapter, config, option, what)


def _refuse(adapter: str, config: Any, option: str, what: str) -> NoReturn:
    found = f"{option}={getattr(config, option)!r:.80}"
    raise NotImplementedError(
        f"a GGUF adapter holds plain LoRA and not {what}, found {found} in the adapter {adapter!r}"
    )
