import math

import pytest

import qdequant
from qdequant.models.checkpoint.sampling_defaults import ALL_TOKENS, with_file_defaults
from tests.models import samples

ADVICE = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05}


def read(keys, **options):
    found = with_file_defaults(options, {f"general.sampling.{key}": value for key, value in keys.items()})
    return {name: value for name, value in found.items() if value is not None}


def test_the_file_gives_only_what_the_call_does_not():
    assert read({}) == {}
    assert read(ADVICE) == {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05}
    assert read(ADVICE, temperature=2, top_k=None, min_p=0) == {
        "temperature": 2,
        "top_k": 20,
        "top_p": 0.95,
        "min_p": 0,
    }


def test_what_llama_cpp_takes_as_off_is_neutral():
    off = {"temperature": 1, "top_k": ALL_TOKENS, "top_p": 1, "min_p": 0}
    assert read({"top_k": 0, "top_p": 1.0, "min_p": 0.0}, temperature=1) == off
    assert read({"top_k": -1, "top_p": 2, "min_p": -1.0}, temperature=1) == off
    assert read({"temp": -1.0}) == {"temperature": 0}


@pytest.mark.parametrize(("key", "value"), [("temp", math.nan), ("top_p", "high"), ("min_p", True), ("top_k", 1.5)])
def test_a_bad_value_is_named_where_it_would_count(key, value):
    with pytest.raises(qdequant.FormatError, match=f"general.sampling.{key} must be .* found {value!r}"):
        read(ADVICE | {key: value})
    assert read(ADVICE | {key: value}, temperature=0) == {"temperature": 0}


def test_a_files_suppressed_tokens_are_never_sampled_unless_they_are_given_a_bias(open_sample):
    prompt = samples.TOKENS[:2]
    second, best = samples.recorded_logits("llama")[1].argsort()[-2:].tolist()
    model = open_sample("llama", metadata={"tokenizer.ggml.suppress_tokens": [best, 10**6]})
    assert list(model.generate([prompt], max_tokens=1)) == [(0, second)]
    assert model.submit(prompt, max_tokens=1).result().tokens == [second]
    assert model.submit(prompt, max_tokens=1, logit_bias={best: 0}).result().tokens == [best]
