"""Products in 8 bits, which are off unless they are asked for."""

import pytest
import torch
from torch.nn.functional import linear

from qdequant.ops.linear.int8 import plan
from qdequant.torch import set_precision
from tests.pytorch.twins import error, random, twins

ROWS = 1100
FLOAT16_ERROR, INT8_ERROR = 2e-3, 0.025


@pytest.fixture(autouse=True)
def small_weights_are_large(monkeypatch):
    monkeypatch.setattr(plan, "_FEWEST_WEIGHTS", 0)


def is_rounded(found, expected):
    assert error(found, expected) < INT8_ERROR
    return error(found, expected) > FLOAT16_ERROR


def test_a_with_block_allows_int8_for_many_rows_until_it_ends():
    (weight, dense), x, bias = twins((16, 128), "Q4_0"), random(2, ROWS // 2, 128), random(16)
    with set_precision("int8"):
        assert is_rounded(linear(x, weight, bias), linear(x, dense, bias))
        assert not is_rounded(linear(x[0, :9], weight), linear(x[0, :9], dense))
    assert not is_rounded(linear(x, weight, bias), linear(x, dense, bias))


def test_a_call_sets_it_for_good_and_many_rows_stay_packed(decodings):
    (weight, _), (_, dense) = twins((16, 100), "Q8_0", torch.float16), twins((16, 100), "Q8_0")
    x = random(ROWS, 100, dtype=torch.float16)
    set_precision("int8")
    try:
        assert is_rounded(linear(x, weight), linear(x.float(), dense))
    finally:
        set_precision("float16")
    assert not decodings


def test_gradients_are_those_of_the_values():
    (weight, dense), x, gradient = twins((16, 128), "Q4_0"), random(ROWS, 128, requires_grad=True), random(ROWS, 16)
    with set_precision("int8"):
        assert is_rounded(found := linear(x, weight), linear(x, dense))
    assert not is_rounded(torch.autograd.grad(found, x, gradient)[0], gradient @ dense)


def test_a_compiled_function_follows_the_setting():
    (weight, dense), x = twins((16, 128), "Q4_0"), random(ROWS, 128)
    compiled = torch.compile(lambda x, weight: linear(x, weight), fullgraph=True, backend="aot_eager")
    for precision in "int8", "float16":
        with set_precision(precision):
            assert is_rounded(compiled(x, weight), linear(x, dense)) == (precision == "int8")


def test_another_precision_is_refused():
    with pytest.raises(ValueError, match="precision must be one of 'float16', 'int8', found 'auto'"):
        set_precision("auto")
