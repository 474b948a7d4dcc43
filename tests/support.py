"""What tests need to treat the GPU and the emulator alike."""

import contextlib
import dataclasses
import hashlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from qdequant.device import DEVICE_VARIABLE, get_backend
from qdequant.ops import linear
from qdequant.ops.dequantize import launch

ON_GPU = os.environ[DEVICE_VARIABLE] == "cuda"
ROOT = Path(__file__).parent.parent
POISON = 0xA5

RARE_TYPES = ROOT / "tests" / "data" / "rare-types.gguf"
ALL_TYPES = Path(os.environ.get("QDEQUANT_VECTORS", ""), "all-types.gguf")
needs_all_types = pytest.mark.skipif("QDEQUANT_VECTORS" not in os.environ, reason="QDEQUANT_VECTORS is not set")
each_real_file = pytest.mark.parametrize(
    "real_file", [RARE_TYPES, pytest.param(ALL_TYPES, marks=needs_all_types)], ids=lambda path: path.stem
)


def assert_recorded_hashes(real_file, values_by_name):
    recorded = json.loads(real_file.with_suffix(".json").read_text())["tensors"]
    found = {name: (list(values.shape), hashlib.sha256(values).hexdigest()) for name, values in values_by_name.items()}
    assert found == {name: (facts["shape"], facts["sha256"]) for name, facts in recorded.items()}


def to_device(array):
    return get_backend().memory.upload(np.asarray(array))


def to_host(array):
    return get_backend().memory.download(array)


def poisoned(shape, dtype):
    """A device array of NaN, so that a value that was never written fails any comparison."""
    return to_device(np.full(shape, np.nan, dtype))


def relative_error(found, expected):
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def assert_same_bits(found, expected, any_nan=False):
    """With `any_nan`, a NaN matches a NaN of any sign and payload."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    with np.errstate(invalid="ignore"):
        compared = ~(np.isnan(found) & np.isnan(expected) & any_nan)
    bits = f"u{found.itemsize}"
    np.testing.assert_array_equal(found.view(bits)[compared], expected.view(bits)[compared])


@contextlib.contextmanager
def planning_anew():
    """For a test that changes what plans depend on."""
    caches = [linear._product, launch.loaded_launches, launch._entry]
    if compute := sys.modules.get("qdequant.torch.compute"):
        caches += [compute._plan_linear, compute._plan_dequantize]
    for cache in caches:
        cache.cache_clear()
    try:
        yield
    finally:
        for cache in caches:
            cache.cache_clear()


@contextlib.contextmanager
def pretending(**properties):
    """Plans as for another GPU."""
    driver = get_backend().driver
    other = dataclasses.replace(driver.properties(), **properties)
    with planning_anew(), mock.patch.object(driver, "properties", return_value=other):
        yield


def stall():
    """Keeps the GPU's current stream busy for some tenths of a second."""
    source = 'extern "C" __global__ void stall() { for (auto t = clock64(); clock64() - t < 500000000;) {} }'
    get_backend().xp.RawKernel(source, "stall")((1,), (1,), ())


class Foreign:
    """Another library's device array, known only through DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()
