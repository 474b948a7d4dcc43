"""The types that need no search give the bytes of gguf-py."""

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qdequant.dtypes import bfloat16
from qdequant.formats import find_format, reference
from qdequant.ops.quantize import WRITABLE_TYPES
from qdequant.ops.quantize.recipes import is_searched
from tests.ops.quantized import packed, round_trip, trained
from tests.oracle import dtypes, seeds
from tests.support import ON_GPU

DIRECT_TYPES = [name for name in WRITABLE_TYPES if not is_searched(name, has_importance=False)]
ROWS = 4001 if ON_GPU else 41
SMALLEST_MXFP4_PEAK = 2.0**-125


def by_gguf(x, name):
    with np.errstate(all="ignore"):
        return gguf.quants.quantize(x.astype(np.float32), gguf.GGMLQuantizationType[name]).view(np.uint8).reshape(-1)


def hard_rows(rng):
    noise = rng.standard_normal((ROWS, 256))
    powers = np.exp2(rng.integers(-100, 15, (ROWS, 8))).astype(np.float32)
    under_powers = (powers.view(np.uint32) - rng.integers(0, 40, powers.shape, np.uint32)).view(np.float32)
    ties = rng.integers(-254, 255, (ROWS, 256)) / 2
    ties[:, 3::32] = 127
    return [
        np.zeros((1, 256)),
        trained().weights.reshape(-1, 256),
        noise * np.exp2(rng.integers(-120, 13, (ROWS, 1))),
        noise / 1000 + rng.standard_normal((ROWS, 1)),
        np.where(rng.random(noise.shape) < 0.02, 1000 * noise, noise),
        rng.integers(-16, 17, (ROWS, 256)) / 4,  # peaks of both signs, and values halfway between levels
        ties,
        np.nextafter(ties.astype(np.float32), np.where(ties == 127, 127, 0).astype(np.float32)),
        np.repeat(under_powers, 32, axis=1),
    ]


def test_ten_types_need_no_search():
    assert set(DIRECT_TYPES) == {"F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4", "TQ1_0", "TQ2_0"}


@pytest.mark.parametrize("name", DIRECT_TYPES)
def test_same_bytes_as_gguf(name):
    rng = np.random.default_rng(0)
    rows = hard_rows(rng)
    if name != "MXFP4":
        rows.append(rng.standard_normal((ROWS, 256)) * np.exp2(rng.integers(-148, -120, (ROWS, 1))))
    x = np.concatenate(rows).astype(np.float32)
    np.testing.assert_array_equal(packed(x, name), by_gguf(x, name))


@settings(max_examples=100 if ON_GPU else 12)
@given(st.sampled_from(["F16", "BF16", "Q8_0"]), st.lists(st.integers(1, 9), min_size=1, max_size=3), dtypes, seeds)
def test_any_shape_and_float_type(name, sizes, dtype, seed):
    shape = (*sizes[:-1], sizes[-1] * find_format(name).block_values)
    x = np.random.default_rng(seed).standard_normal(shape).astype(dtype)
    np.testing.assert_array_equal(packed(x, name), by_gguf(x, name))


@pytest.mark.parametrize("name", ["BF16", "MXFP4"])
def test_types_without_float16_scales_take_huge_values(name):
    rng = np.random.default_rng(0)
    x = (rng.uniform(-1.99, 1.99, (128, 32)) * np.exp2(np.arange(128))[:, None]).astype(np.float32)
    np.testing.assert_array_equal(packed(x, name), by_gguf(x, name))


@pytest.mark.parametrize("importance", [None, np.ones(32)], ids=["plain", "weighted"])
def test_mxfp4_keeps_its_smallest_scale_where_that_of_gguf_wraps_around(importance):
    x = np.random.default_rng(0).uniform(-1, 1, (4, 32)).astype(np.float32) * np.float32(0.99 * SMALLEST_MXFP4_PEAK)
    x[0] = np.array(1, np.uint32).view(np.float32)
    data = packed(x, "MXFP4", importance=importance)
    assert not data.reshape(4, -1)[:, 0].any()
    assert np.abs(reference.dequantize(data, find_format("MXFP4")) - x.reshape(-1)).max() <= SMALLEST_MXFP4_PEAK / 8


def test_every_bfloat16_within_range_becomes_its_nearest_float16():
    x = np.arange(2**16, dtype=np.uint16).view(bfloat16())
    x = x[np.abs(x.astype(np.float32)) < 65520]
    np.testing.assert_array_equal(round_trip(x, "F16"), x.astype(np.float32).astype(np.float16))


def test_importance_leaves_the_other_types_alone():
    weights, importance = trained()
    np.testing.assert_array_equal(packed(weights, "Q8_0", importance=importance), by_gguf(weights, "Q8_0"))
