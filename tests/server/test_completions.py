"""/v1/completions. test_sampling.py checks its log-probabilities, on real kernels."""

import pytest

from tests.server.scripted import FOREVER

PATH = "/v1/completions"


def test_it_takes_llama_servers_other_names(server):
    choices = server.call(PATH, {"prompt": FOREVER, "max_completion_tokens": 2, "n_predict": 3, "n_cmpl": 2}).json[
        "choices"
    ]
    assert [choice["text"] for choice in choices] == ["xx", "xx"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 2}, "best_of"),
        ({"add_special_tokens": False}, "add_special_tokens"),
        ({"n_probs": 3}, "n_probs"),
        ({"prompt": ["Hi", ""], "n": 3}, "prompt 1 must"),
        ({"prompt": [9] * 30_000, "n": 7, "echo": True, "logprobs": 20, "max_tokens": 0}, "found 4,410,000"),
    ],
)
def test_refusals_name_their_cause(server, fields, named):
    response = server.call(PATH, {"prompt": "Hi"} | fields)
    assert (response.status, named in response.text) == (400, True)
