"""The sweep covers what it says."""

from collections import defaultdict

from benchmarks.cases import TYPES
from benchmarks.known_models import MODELS, TYPES_PER_SHAPE, swept_weights
from qdequant.formats import find_format


def test_each_shape_is_measured_once_in_a_few_types():
    types = defaultdict(list)
    for weight in swept_weights():
        types[weight.shape].append(weight.type)
    assert types.keys() == {shape for model in MODELS for shape in model.weights().values()}
    assert all(len(found) == len(set(found)) == TYPES_PER_SHAPE for found in types.values())


def test_every_type_has_its_turn_on_rows_of_whole_blocks():
    weights = swept_weights()
    assert {weight.type for weight in weights} == set(TYPES)
    assert not any(weight.shape[1] % find_format(weight.type).block_values for weight in weights)
