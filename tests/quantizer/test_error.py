import numpy as np
import pytest

from qdequant import Tensor, dequantize
from qdequant.quantizer import error


@pytest.mark.parametrize("count", [1, 1023, 9001])
def test_the_sums_of_squares(backend, monkeypatch, count):
    monkeypatch.setattr(error, "_MOST_BLOCKS", 3)
    original, result = np.random.default_rng(0).normal(size=(2, count)).astype(np.float16)
    found = error.compare_later(backend, dequantize(original, "F16"), Tensor(result, "F16"))()
    exact = original.astype(np.float64)
    assert (found.errors, found.originals) == pytest.approx((np.sum((result - exact) ** 2), np.sum(exact**2)), rel=1e-5)
