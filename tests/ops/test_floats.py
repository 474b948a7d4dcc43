"""Rounding that the products' tolerance is too wide to see."""

import numpy as np

import qdequant
from tests.support import poisoned, to_device, to_host


def test_operands_are_rounded_to_float16_and_not_cut():
    just_under = np.float32(1 + 2**-10 - 2**-20)  # cut to ten bits it is 1, and rounded 1 + 2**-10
    ones, nearly = np.ones((4, 64), np.float32), np.full((4, 64), just_under)
    for x, weights in (ones, nearly), (nearly, ones):
        found = qdequant.linear(to_device(x), qdequant.Tensor(weights, "F32"), out=poisoned((4, 4), np.float32))
        np.testing.assert_allclose(to_host(found), 64 * just_under, rtol=1e-5)
