"""A caller's allocator serves all the memory that a call uses only for itself."""

import contextlib

import numpy as np
import pytest

import qdequant
from qdequant.device.memory import scratch_from
from qdequant.formats import find_format
from tests.kvcache.model import Mirror
from tests.kvcache.variants import USUAL
from tests.oracle import tame_weights
from tests.support import ON_GPU, POISON, poisoned, relative_error, to_device, to_host

DATA, VALUES = tame_weights(find_format("Q4_0"), (20, 64))
HOST_WEIGHT = qdequant.Tensor(DATA, "Q4_0", VALUES.shape)


@pytest.fixture
def borrowing(backend, monkeypatch):
    """Within it, scratch starts poisoned, and any other allocation fails."""

    @contextlib.contextmanager
    def context():
        lent = []

        def lend(shape, dtype):
            lent.append(backend.xp.empty(shape, dtype))
            lent[-1].reshape(-1).view(np.uint8).fill(POISON)
            return lent[-1]

        with monkeypatch.context() as patch, scratch_from(lend):
            patch.setattr(backend.memory, "allocate", None)
            yield lent

    return context


@pytest.mark.parametrize(("rows", "arrays"), [(1, 1), (60, 2)], ids=["one row", "tiles"])
def test_linear(rows, arrays, borrowing):
    x = (np.random.default_rng(0).standard_normal((rows, 128)) / 64).astype(np.float16)
    strided, out = to_device(x)[:, ::2], poisoned((rows, 20), np.float16)
    with borrowing() as lent:
        qdequant.linear(strided, HOST_WEIGHT, out=out)
    assert len(lent) == arrays + ON_GPU  # the emulator needs no copy of a host weight
    assert relative_error(to_host(out), x[:, ::2] @ VALUES.T) < 2e-3


def test_dequantize(borrowing):
    out, weight = poisoned((2, 64), np.float32), HOST_WEIGHT.to_device()
    with borrowing() as lent:
        qdequant.dequantize(weight, rows=[3, 1], out=out)
    assert len(lent) == 1
    assert np.array_equal(to_host(out), VALUES[[3, 1]])


def test_attend(borrowing):
    mirror = Mirror(**USUAL)
    mirror.new(2)
    q = mirror.queries(2)
    mirror.check_attend(q)  # which makes the cache's own workspace
    strided, out = to_device(np.repeat(q, 2, -1))[..., ::2], poisoned(q.shape, q.dtype)
    with borrowing() as lent:
        mirror.cache.attend(0, strided, out=out)
    assert len(lent) == 1
    mirror.check_output(q, to_host(out))


def test_results_are_never_scratch():
    weight = HOST_WEIGHT.to_device()
    with scratch_from(lambda shape, dtype: pytest.fail("asked for scratch")):
        assert np.array_equal(to_host(qdequant.dequantize(weight)), VALUES)
        assert np.array_equal(to_host(qdequant.dequantize(HOST_WEIGHT.to_device())), VALUES)


@pytest.mark.gpu
def test_a_tensors_copy_of_strided_data_is_not_scratch():
    strided = to_device(np.repeat(DATA, 2))[::2]
    with scratch_from(lambda shape, dtype: pytest.fail("asked for scratch")):
        tensor = qdequant.Tensor(strided, "Q4_0", VALUES.shape)
    assert np.array_equal(to_host(qdequant.dequantize(tensor)), VALUES)
