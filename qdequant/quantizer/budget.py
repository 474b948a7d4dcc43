"""Chooses each tensor's type so that the file fits a size, and its model's output moves least."""

import collections
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from gguf import Keys

from qdequant.byte_counts import parse_size
from qdequant.files.diffusion import DiffusionModel
from qdequant.files.encoding import encode_value
from qdequant.formats import Format, find_format
from qdequant.quantizer import knapsack
from qdequant.quantizer.cautions import SLOW_IN_COMFYUI
from qdequant.quantizer.choices import Override
from qdequant.quantizer.mixes import MIXES
from qdequant.quantizer.plan import Plan, TensorPlan
from qdequant.quantizer.roles import Role, role_of
from qdequant.quantizer.rules import Mix
from qdequant.quantizer.sensitivity import Divergences, sensitivities
from qdequant.quantizer.trials import try_types
from qdequant.sizes import round_up

OPEN_MIX = Mix("a size", 0, find_format("IQ2_XXS"), ())
"""A plan of this mix says which tensors have a type to choose, and gives them their importance."""

_SLACK = 0.01
"""How much of a budget may stay unused, where the types allow."""
_FEW_BITS = "IQ2_XXS", "IQ2_XS", "IQ2_S", "Q2_K", "IQ3_XXS", "IQ3_S", "Q3_K"
_LARGE_BLOCKS = *_FEW_BITS, "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "F16"
_SMALL_BLOCKS = "IQ4_NL", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "F16"
"""For rows that are not whole blocks of 256. Beside MXFP4, llama.cpp may round the activations to 4 bits."""
_SEPARATE_EXPERT = re.compile(r"ffn_(gate|up|down)\.\d+\.weight")


class Budget(NamedTuple):
    amount: float
    is_per_weight: bool
    """Whether the amount is the tensors' bits for each weight. Otherwise it is the whole file's bytes."""

    @classmethod
    def parse(cls, text: str) -> "Budget":
        if bits := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) ?bpw", text, re.IGNORECASE):
            return cls(float(bits[1]), is_per_weight=True)
        if not text.upper().endswith("B"):
            raise ValueError(f"a size must have a unit such as MB, GB, GiB or bpw, found {text!r:.80}")
        return cls(parse_size(text), is_per_weight=False)


class Fitting:
    """The choices that a budget leaves in a plan of `OPEN_MIX`. One that no choice fits is refused at once."""

    def __init__(self, plan: Plan, budget: Budget, overrides: Sequence[Override]) -> None:
        self._plan, header = plan, plan.header()
        self._alignment = 1 if budget.is_per_weight else header.alignment
        self._options = {
            tensor.name: _options_of(tensor, isinstance(plan.kind, DiffusionModel))
            for tensor in plan.tensors
            if tensor.wanted
            and tensor.source.values
            and not any(pattern.search(tensor.name) for pattern, _ in overrides)
        }
        self._open = [tensor for tensor in plan.tensors if tensor.name in self._options]
        if separate := next(filter(_SEPARATE_EXPERT.search, self._options), None):  # which must share a type
            raise NotImplementedError(f"a size needs each layer's experts in one tensor, found {separate}: name a mix")
        weights = sum(tensor.source.values for tensor in plan.tensors)
        fixed = sum(self._size(tensor, tensor.format) for tensor in plan.tensors if tensor.name not in self._options)
        fixed += 0 if budget.is_per_weight else len(header.header())
        least = fixed + sum(min(self._sizes(tensor)) for tensor in self._open)
        total = int(budget.amount * weights / 8 if budget.is_per_weight else budget.amount)
        if total < least and budget.is_per_weight:
            bits = math.ceil(800 * least / weights) / 100
            raise ValueError(f"the size must be at least {bits:.2f}bpw for this model, found {budget.amount:g}bpw")
        if total < least:
            raise ValueError(f"the size must be at least {least:,} bytes for this model, found {total:,}")
        self.least_bytes = least
        self._bytes, self._slack = total - fixed, _SLACK * total

    @property
    def open_names(self) -> list[str]:
        return list(self._options)

    def solve(self, divergences: Divergences, progress: bool) -> Plan:
        errors = try_types(self._open, self._options, progress)
        is_tied = all(role_of(tensor.name) is not Role.OUTPUT for tensor in self._plan.tensors)
        chosen = self._choose(errors, sensitivities(self._open, errors, divergences, is_tied)) if self._open else {}
        tensors = [
            tensor._replace(format=chosen[tensor.name], wanted=chosen[tensor.name]) if tensor.name in chosen else tensor
            for tensor in self._plan.tensors
        ]
        label = encode_value(Keys.General.FILE_TYPE, _nearest_mix(tensors).file_type)
        return self._plan._replace(tensors=tensors, keys=self._plan.keys | {Keys.General.FILE_TYPE: label})

    def _choose(self, errors: Mapping[str, Mapping[Format, float]], weights: Sequence[float]) -> dict[str, Format]:
        shape = len(self._open), max(map(len, self._options.values()))
        sizes, losses = np.zeros(shape, np.int64), np.full(shape, np.inf)
        for row, (tensor, weight) in enumerate(zip(self._open, weights, strict=True)):
            own = [weight * errors[tensor.name][format] for format in self._options[tensor.name]]
            sizes[row, : len(own)], losses[row, : len(own)] = self._sizes(tensor), own
        choices = knapsack.choose(sizes, losses, self._bytes, self._slack)
        return {name: options[at] for (name, options), at in zip(self._options.items(), choices, strict=True)}

    def _sizes(self, tensor: TensorPlan) -> list[int]:
        return [self._size(tensor, format) for format in self._options[tensor.name]]

    def _size(self, tensor: TensorPlan, format: Format) -> int:
        return round_up(format.bytes_of(tensor.source.values), self._alignment)


def _options_of(tensor: TensorPlan, is_for_comfyui: bool) -> list[Format]:
    """The source's own type, and those that are smaller."""
    source, columns = tensor.source.format, tensor.source.shape[-1]
    names = _SMALL_BLOCKS if columns % find_format(_LARGE_BLOCKS[0]).block_values else _LARGE_BLOCKS
    formats = (find_format(name) for name in names if not (is_for_comfyui and name.startswith(SLOW_IN_COMFYUI)))
    fitting = [format for format in formats if columns % format.block_values == 0]
    kept = find_format("F32") if source.name == "F64" else source
    return [*(format for format in fitting if format.bits_per_weight < kept.bits_per_weight), kept]


def _nearest_mix(tensors: Sequence[TensorPlan]) -> Mix:
    """For `general.file_type`, which only labels a file: the mix whose base has the most weights here."""
    weights = collections.Counter[Format]()
    for tensor in tensors:
        weights[tensor.format] += tensor.source.values if tensor.wanted else 0
    return max(MIXES.values(), key=lambda mix: (weights[mix.base], mix.name.endswith("_M"), mix.name == mix.base.name))
