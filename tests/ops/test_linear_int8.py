"""`linear` in 8 bits, against float64 and against the same rounding in NumPy."""

import contextlib
from unittest import mock

import numpy as np
import pytest

import qdequant
from qdequant.formats import FORMATS, BlockFormat
from qdequant.ops.linear.int8 import plan
from tests.ops.products import activations, in_float64, weight_of
from tests.support import ON_GPU, planning_anew, poisoned, relative_error, to_device, to_host

BLOCK_FORMATS = [format for format in FORMATS if isinstance(format, BlockFormat)]
PROMISED_ERROR = 0.025
ALIKE = {"smallest": 0.25, "largest": 1}


@contextlib.contextmanager
def in_int8(pick=0):
    """Takes tiling number `pick` for any number of rows, and checks that it did."""
    usual, taken = plan.ranked_tilings, []

    def ranked_tilings(problem, gpu):
        tilings = usual(problem, gpu)
        taken.append(tilings[pick % len(tilings)])
        return taken[-1:]

    with planning_anew(), mock.patch.multiple(plan, fewest_rows=lambda gpu: 0, ranked_tilings=ranked_tilings):
        yield taken
    assert taken


def rounded(rows):
    """Each row, rotated by 128 columns and rounded to 255 levels."""
    index = np.arange(128)
    parity = np.vectorize(lambda bits: (-1) ** int(bits).bit_count())
    rotation = parity(index & index >> 1)[:, None] * parity(index[:, None] & index) / np.sqrt(128)
    padded = np.pad(rows.astype(np.float64), ((0, 0), (0, -rows.shape[1] % 128)))
    turned = (padded.reshape(len(rows), -1, 128) @ rotation).reshape(padded.shape)
    scales = np.abs(turned).max(axis=1, keepdims=True) / 127
    return np.rint(turned / scales) * scales


def product(x, weight, **options):
    arrays = {name: to_device(own) if isinstance(own, np.ndarray) else own for name, own in options.items()}
    return to_host(qdequant.linear(to_device(x), weight, precision="int8", **arrays))


@pytest.mark.parametrize("format", BLOCK_FORMATS, ids=str)
def test_every_block_type_errs_as_its_rounding_must(format):
    k = 4352 if ON_GPU else 512 + format.block_values % 128
    x, (weight, values) = activations((19, k), "float32"), weight_of(format.name, (21, k), **ALIKE)
    with in_int8():
        found = product(x, weight, out=poisoned((19, 21), np.float32))
    exact, ideal = in_float64(x, values), rounded(x) @ rounded(values).T
    assert relative_error(found, exact) < 1.15 * relative_error(ideal, exact) < PROMISED_ERROR
    assert relative_error(found, ideal) < 0.6 * relative_error(ideal, exact)
