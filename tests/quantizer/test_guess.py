import numpy as np
import pytest

from qdequant.quantizer.guess import guess_importance
from tests.support import to_device, to_host


def guess(backend, values):
    return to_host(guess_importance(backend, to_device(values)))


@pytest.mark.parametrize("shape", [(70, 64), (3, 5, 32), (1, 32)])
def test_each_column_weighs_as_its_kurtosis(backend, shape):
    values = np.random.default_rng(0).standard_t(3, shape) / 50
    expected = (values**4).mean(axis=-2) / (values**2).mean(axis=-2) ** 2
    np.testing.assert_allclose(guess(backend, values.astype(np.float32)), expected, rtol=1e-5)


def test_odd_columns_still_get_a_weight(backend):
    values = np.random.default_rng(0).normal(size=(20, 32)).astype(np.float32)
    values[:, :5] *= np.float32([0, 1e-30, 1e12, 1e30, np.nan])
    found = guess(backend, values)
    assert ((found >= 1) & (found <= 20)).all()
