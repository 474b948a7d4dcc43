"""Tells llama.cpp's models from ComfyUI's, and gives each tensor a type in which that program can run it."""

from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from gguf import Keys

from qdequant.files.diffusion import FAMILIES, DiffusionModel, find_diffusion_model
from qdequant.files.llama_cpp import LlamaCppModel, is_for_llama_cpp
from qdequant.formats import Format

INTEGER_TYPES = ("I8", "I16", "I32", "I64")

ModelKind: TypeAlias = LlamaCppModel | DiffusionModel | None
"""The program that a file is meant for, or None for neither."""


def architecture_of(metadata: Mapping[str, Any]) -> str:
    return str(metadata.get(Keys.General.ARCHITECTURE, ""))


def kind_of(metadata: Mapping[str, Any], names: Collection[str]) -> ModelKind:
    architecture = architecture_of(metadata)
    if architecture not in FAMILIES and is_for_llama_cpp(metadata, architecture):
        return LlamaCppModel(architecture)
    return find_diffusion_model(architecture, names)


def runnable_format(
    kind: ModelKind, name: str, shape: tuple[int, ...], format: Format, *, is_array: bool = False
) -> Format:
    """The type to store a tensor of `format` in. `is_array` says that `format` is only an array's dtype."""
    if kind is None or format.name in INTEGER_TYPES:
        return format
    if is_array and isinstance(kind, LlamaCppModel):
        return kind.array_format(name, shape, format)
    return kind.runnable_format(name, shape, format)
