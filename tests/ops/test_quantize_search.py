"""The searched types: less error than ggml's, the same bytes everywhere, and sensible blocks from odd values."""

import json
import re

import numpy as np
import pytest

from benchmarks.quantize_errors import cases, errors
from qdequant.device import AMPERE
from qdequant.device.compiler import compile_to_ptx
from qdequant.formats import find_format, reference
from qdequant.ops.quantize import SEARCHED_TYPES
from qdequant.ops.quantize.source import source_for
from tests.ops.quantized import RECORD, case_name, digest, packed, round_trip, trained

RECORDED = json.loads(RECORD.read_text())
LEVEL_DIVISORS = {"IQ2_XXS": 8, "IQ2_XS": 8, "IQ2_S": 8, "IQ3_XXS": 4, "IQ3_S": 1}
UNROUNDED = re.compile(r"\b(?:add|sub|mul|mad|fma|div|rcp|sqrt)\.(?!rn\.)[\w.]*f(?:16|32|64)|\S*approx\S*")


def relative_errors(found, x):
    """Of each row, squared."""
    x = x.astype(np.float64)
    return ((found - x) ** 2).sum(axis=-1) / (x**2).sum(axis=-1)


def least_error_of_a_lone_peak(format):
    """A book has no zero, so the rest of the peak's group gets its lowest level."""
    rest = (format.scale_values - 1) * float(format.code_book.min()) ** 2
    return rest / (rest + float(format.code_book.max()) ** 2)


def check_entries_are_the_best(format, sample, data):
    """Tries every entry of the book, at the scales and with the signs that the blocks have."""
    book, x = format.code_book.astype(np.float64), sample.weights.astype(np.float64)
    weights = np.broadcast_to(sample.importance[:, None], x.shape)
    runs = format.scale_values // book.shape[1]
    x, weights, found = (a.reshape(-1, runs, book.shape[1]) for a in (x, weights, reference.dequantize(data, format)))
    d = data.reshape(-1, format.block_bytes)[:, :2].copy().view(np.float16).repeat(256 // format.scale_values)
    scales = d[:, None].astype(np.float64) * np.arange(1, 32, 2) / LEVEL_DIVISORS[format.name]
    fits = np.isin(np.abs(found)[:, None] / scales[..., None, None], book).all(axis=(2, 3))
    is_clear = fits.sum(axis=1) == 1
    assert is_clear.mean() > 0.9
    scale, targets = scales[np.arange(len(d)), fits.argmax(axis=1)][:, None, None], x * np.sign(found)
    costs = scale**2 * (weights @ (book**2).T) - 2 * scale * ((weights * targets) @ book.T)
    least = costs.min(axis=-1) + (weights * x**2).sum(axis=-1)
    excess = (weights * (found - x) ** 2).sum(axis=-1) - least
    assert (excess <= 1e-3 * (weights * x**2).sum(axis=-1) + 1e-2 * least)[is_clear].all()
    assert excess[is_clear].sum() < 1e-3 * least.sum()


@pytest.mark.parametrize("name", SEARCHED_TYPES)
class TestEachType:
    def test_trained_weights(self, name):
        for format, sample in cases(trained()):
            if format.name != name:
                continue
            recorded = RECORDED[case_name(format, sample)]
            data = packed(sample.weights, name, importance=sample.importance)
            shares = errors(sample, format, data) / recorded["ggml's errors"]
            assert shares.mean() < 0.96
            assert shares.max() < 1.001
            if name in LEVEL_DIVISORS and sample.importance is not None:
                check_entries_are_the_best(format, sample, data)
            assert digest(data) == recorded["our bytes"], "if the search has changed, see tests/ops/quantized.py"

    def test_odd_values_and_importance(self, name):
        rng, format = np.random.default_rng(0), find_format(name)
        noise, ones = rng.standard_normal(1024), np.ones(1024)
        columns = np.arange(1024)
        is_outlier, is_heeded = columns % 256 == 77, rng.random(1024) < 0.5
        rows = {
            "usual": (noise, ones),
            "zeros": (0 * ones, ones),
            "subnormal": (noise * 1e-40, ones),
            "small": (noise * 1e-5, ones),
            "huge": (noise * 1.5e4, ones),
            "constant": (0.37 * ones, ones),
            "negative": (-1 + noise / 10, ones),
            "positive": (1 + noise / 10, ones),
            "outlier": (np.where(is_outlier, 1000, noise), ones),
            "alone": (-3.0 * is_outlier, ones),
            "zero groups": (noise * (columns // 32 % 2), ones),
            "none heeded": (noise, 0 * ones),
            "half heeded": (noise, is_heeded),
            "one heeded": (noise, is_outlier),
            "groups heeded": (noise, columns // 32 % 2),
            "huge importance": (noise, 2.0**127 * ones),
            "subnormal importance": (noise, 2.0**-140 * ones),
        }
        x, importance = (np.array(side, np.float32) for side in zip(*rows.values(), strict=True))
        values = round_trip(x[:, None], name, importance=importance)[:, 0]
        assert np.isfinite(values).all()
        found = dict(zip(rows, values, strict=True))
        assert not found["zeros"].any()
        assert np.abs(found["subnormal"]).max() < 1e-37
        with np.errstate(invalid="ignore"):
            error = dict(zip(rows, relative_errors(values, x), strict=True))
        usual = error["usual"]
        assert usual < 3.3 * 4.0 ** -(8 * format.block_bytes / format.block_values - 0.6)
        for row in "huge", "none heeded", "huge importance", "subnormal importance":
            assert error[row] < 1.1 * usual, row
        for row in "constant", "negative", "positive", "zero groups", "groups heeded":
            assert error[row] < 1.5 * usual, row
        for row in "outlier", "alone":
            assert error[row] < (1.25 * least_error_of_a_lone_peak(format) if name in LEVEL_DIVISORS else usual), row
        assert error["small"] < max(2 * usual, 0.03)
        assert error["half heeded"] < 7 * usual
        assert error["one heeded"] < max(3 * usual, 0.2)
        assert relative_errors(found["half heeded"][is_heeded], noise[is_heeded]) < relative_errors(
            found["usual"][is_heeded], noise[is_heeded]
        )

    @pytest.mark.emulator
    def test_every_rounding_is_stated(self, name):
        """Or else ptxas may fuse a product into a sum, and a GPU's bytes differ from the emulator's."""
        assert not UNROUNDED.findall(compile_to_ptx(source_for(find_format(name), True).text, AMPERE))


@pytest.mark.parametrize("name", ["Q4_0", "Q5_1", "MXFP4"])
def test_no_block_is_worse_than_plain_rounding(name):
    x = trained().weights.reshape(-1, 32)
    plain, searched = (relative_errors(round_trip(x, name, importance=given), x) for given in (None, np.ones(32)))
    assert (searched <= plain * 1.001).all()
    assert searched.sum() < 0.97 * plain.sum()


@pytest.mark.gpu
@pytest.mark.parametrize("name", SEARCHED_TYPES)
def test_a_block_does_not_depend_on_its_place(name):
    weights, importance = trained()
    once = packed(weights, name, importance=importance)
    assert digest(once) == RECORDED[f"{name} weighted"]["our bytes"]
    many = packed(np.tile(weights, (1501, 1, 1)), name, importance=np.tile(importance, (1501, 1)))
    assert (many.reshape(1501, -1) == once).all()
