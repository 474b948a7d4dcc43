"""Every loaded copy of a module has a constant bank of its own."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.gpu

SOURCE = '__constant__ int bank[4]; extern "C" __global__ void read(int* out) { *out = bank[0]; }'


def never_compiled():
    return f"{SOURCE} // {uuid.uuid4()}"


def count_banks(modules):
    return len({module.address_of("bank") for module in modules})


def test_sources_that_give_the_same_code(backend):
    assert count_banks([backend.driver.load_cuda(never_compiled()) for _ in range(2)]) == 2


def test_threads_that_compile_the_same_source(backend):
    with ThreadPoolExecutor(4) as threads:
        assert count_banks(list(threads.map(backend.driver.load_cuda, [never_compiled()] * 4))) == 4
