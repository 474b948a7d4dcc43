import math

import pytest

import qdequant
from qdequant.models.sampling_defaults import ALL_TOKENS, SamplingDefaults, sampling_defaults


def read(**keys):
    return sampling_defaults({f"general.sampling.{key}": value for key, value in keys.items()})


def test_each_key_gives_its_field():
    assert set(read()) == {None}
    assert read(temp=0.6, top_k=20, top_p=0.95, min_p=0.05, penalty_repeat=1.1, penalty_last_n=64) == SamplingDefaults(
        temperature=0.6, top_k=20, top_p=0.95, min_p=0.05, repeat_penalty=1.1, repeat_last_n=64
    )


def test_what_llama_cpp_takes_as_off_is_neutral():
    off = SamplingDefaults(0, ALL_TOKENS, 1, 0, 1, 0)
    assert read(temp=0.0, top_k=0, top_p=1.0, min_p=0.0, penalty_repeat=1.0, penalty_last_n=0) == off
    assert read(temp=-1.0, top_k=-1, top_p=2, min_p=-1.0, penalty_repeat=1, penalty_last_n=0) == off
    assert read(penalty_last_n=-1).repeat_last_n == ALL_TOKENS


@pytest.mark.parametrize(
    ("key", "value"), [("temp", math.nan), ("top_p", "high"), ("min_p", True), ("top_k", 1.5), ("penalty_repeat", 0.0)]
)
def test_a_bad_value_is_named(key, value):
    with pytest.raises(qdequant.FormatError, match=f"general.sampling.{key} must be .* found {value!r}"):
        read(**{key: value})
