"""The terms in which a mix is described: a base type, and rules that give some tensors another."""

from collections.abc import Callable
from typing import NamedTuple

from qdequant.formats import Format, find_format
from qdequant.quantizer.places import Place, Role

Condition = Callable[[Place], bool]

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

    def holds(self, place: Place) -> bool:
        return self.role in (place.role, None) and all(condition(place) for condition in self._conditions)


class Mix(NamedTuple):
    name: str
    file_type: int
    """For `general.file_type`."""
    base: Format
    rules: tuple[Rule, ...]
    """The first that holds counts."""

    def choose(self, place: Place) -> Format:
        return next((rule.format for rule in self.rules if rule.holds(place)), self.base)


def fitted(format: Format, columns: int) -> Format:
    """`format`, or what takes its place where a row is not whole blocks."""
    candidates = format, find_format(_SMALL_BLOCKS.get(format.name, "F16")), find_format("F16")
    return next(candidate for candidate in candidates if columns % candidate.block_values == 0)


def first(count: int) -> Condition:
    return lambda place: place.rank < count


def first_eighth(place: Place) -> bool:
    return place.depth < place.depths // 8


def first_eighth_by_count(place: Place) -> bool:
    return place.rank < place.depths // 8


def first_sixteenth(place: Place) -> bool:
    return place.depth < place.depths // 16


def inner(place: Place) -> bool:
    """In neither the first nor the last eighth."""
    return place.depths // 8 <= place.depth < 7 * place.depths // 8


def favoured(place: Place) -> bool:
    """About half of the layers: both outer eighths, and every third between them."""
    return not inner(place) or (place.depth - place.depths // 8) % 3 == 2


def grouped(place: Place) -> bool:
    """Keys and values are then small beside the queries, so more bits cost little."""
    return place.model.group >= 4


def several_experts(place: Place) -> bool:
    return place.model.experts >= 4


def eight_experts(place: Place) -> bool:
    return place.model.experts == 8


def stacked(place: Place) -> bool:
    return len(place.entry.shape) > 2 and place.entry.shape[-3] > 1


def is_70b(place: Place) -> bool:
    return place.model.is_70b


def falcon(place: Place) -> bool:
    return place.model.architecture == "falcon"


def calibrated(place: Place) -> bool:
    return place.model.has_imatrix


def ragged(format: Format) -> Condition:
    return lambda place: place.entry.shape[-1] % format.block_values != 0


def unless(condition: Condition) -> Condition:
    return lambda place: not condition(place)
