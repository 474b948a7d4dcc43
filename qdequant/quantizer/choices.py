"""Chooses a type for each tensor that is quantized: by the user's patterns, or by the mix for that kind of model."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from qdequant.files.diffusion import DiffusionModel
from qdequant.files.header import Entry
from qdequant.files.llama_cpp import LlamaCppModel
from qdequant.files.model_kinds import INTEGER_TYPES, architecture_of, kind_of
from qdequant.formats import Format
from qdequant.quantizer import diffusion
from qdequant.quantizer.roles import model_info, tensor_infos
from qdequant.quantizer.rules import Mix, with_fallback


class Override(NamedTuple):
    pattern: re.Pattern[str]
    format: Format


class Choice(NamedTuple):
    wanted: Format
    format: Format
    """`wanted`, or its fallback if the tensor's rows are not whole blocks."""


def choose_types(
    metadata: Mapping[str, Any], entries: Sequence[Entry], mix: Mix, overrides: Sequence[Override], has_imatrix: bool
) -> dict[str, Choice]:
    """The type of each tensor that is quantized, by its name."""
    kind, llama_cpp = kind_of(metadata, [entry.name for entry in entries]), LlamaCppModel(architecture_of(metadata))
    matrices = [
        entry
        for entry in entries
        if entry.type_name not in INTEGER_TYPES
        and not llama_cpp.keeps(entry.name, entry.shape)
        and (not isinstance(kind, DiffusionModel) or diffusion.is_quantizable(kind, entry))
    ]
    wanted = {entry.name: format for entry in matrices if (format := _overridden(entry.name, overrides))}
    free = [entry for entry in matrices if entry.name not in wanted]
    if isinstance(kind, DiffusionModel):
        wanted.update(diffusion.choose_formats(free, mix))
        fallback = diffusion.with_fallback
    else:
        infos = tensor_infos(model_info(metadata, entries, has_imatrix), entries, free)
        wanted.update((info.entry.name, mix.choose(info)) for info in infos)
        fallback = with_fallback
    return {name: Choice(wanted[name], fallback(wanted[name], shape[-1])) for name, _, shape, *_ in matrices}


def _overridden(name: str, overrides: Sequence[Override]) -> Format | None:
    return next((format for pattern, format in overrides if pattern.search(name)), None)
