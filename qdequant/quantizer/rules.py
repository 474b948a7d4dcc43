"""The terms in which a mix is described: a base type, and rules that give some tensors another."""

import re
from collections.abc import Callable
from typing import NamedTuple

from qdequant.formats import Format, find_format
from qdequant.quantizer.roles import Role, TensorInfo

Condition = Callable[[TensorInfo], bool]

_SMALL_BLOCKS = {
    **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS"), "IQ4_NL"),
    **dict.fromkeys(("TQ1_0", "TQ2_0", "Q2_K", "Q3_K"), "Q4_0"),
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
}


class Rule:
    """Tensors of `role`, or of any if that is None, take `type_name` where all conditions hold."""

    def __init__(self, role: Role | None, type_name: str, *conditions: Condition) -> None:
        self.role, self.format, self._conditions = role, find_format(type_name), conditions

    def holds(self, tensor: TensorInfo) -> bool:
        return self.role in (tensor.role, None) and all(condition(tensor) for condition in self._conditions)


class Mix(NamedTuple):
    name: str
    file_type: int
    """The mix's number, for `general.file_type`."""
    base: Format
    rules: tuple[Rule, ...]
    """The exceptions to `base`. The first that holds for a tensor gives its type."""

    def choose(self, tensor: TensorInfo) -> Format:
        return next((rule.format for rule in self.rules if rule.holds(tensor)), self.base)


def with_fallback(format: Format, columns: int) -> Format:
    """`format`, or what takes its place where a row is not whole blocks."""
    candidates = format, find_format(_SMALL_BLOCKS.get(format.name, "F16")), find_format("F16")
    return next(candidate for candidate in candidates if columns % candidate.block_values == 0)


def first(count: int) -> Condition:
    return lambda tensor: tensor.ordinal < count


def first_eighth(tensor: TensorInfo) -> bool:
    return tensor.layer < tensor.layers // 8


def first_eighth_by_count(tensor: TensorInfo) -> bool:
    return tensor.ordinal < tensor.layers // 8


def first_sixteenth(tensor: TensorInfo) -> bool:
    return tensor.layer < tensor.layers // 16


def inner(tensor: TensorInfo) -> bool:
    """Whether a tensor lies in neither the first nor the last eighth of the layers."""
    return tensor.layers // 8 <= tensor.layer < 7 * tensor.layers // 8


def more_bits(tensor: TensorInfo) -> bool:
    """Whether a tensor's layer is in an outer eighth, or is every third between them: about half of all."""
    return not inner(tensor) or (tensor.layer - tensor.layers // 8) % 3 == 2


def grouped(tensor: TensorInfo) -> bool:
    """Whether four or more query heads share a key head. Keys and values are then small, so more bits cost little."""
    return tensor.model.group >= 4


def several_experts(tensor: TensorInfo) -> bool:
    return tensor.model.experts >= 4


def eight_experts(tensor: TensorInfo) -> bool:
    return tensor.model.experts == 8


def named(pattern: str) -> Condition:
    return lambda tensor: bool(re.search(pattern, tensor.entry.name))


def in_architecture(architecture: str) -> Condition:
    return lambda tensor: tensor.model.architecture == architecture


def is_70b(tensor: TensorInfo) -> bool:
    return tensor.model.is_70b


falcon = in_architecture("falcon")


def calibrated(tensor: TensorInfo) -> bool:
    return tensor.model.has_imatrix


def ragged(format: Format) -> Condition:
    return lambda tensor: tensor.entry.shape[-1] % format.block_values != 0


def unless(condition: Condition) -> Condition:
    return lambda tensor: not condition(tensor)
