import gguf
import numpy as np
import pytest

import qdequant
from qdequant.formats import find_format
from qdequant.models.calibration import moments
from qdequant.ops.quantize.faults import TensorPart
from qdequant.quantizer.feedback import Feedback
from tests.support import relative_error, to_host

ROWS = 8


def inputs(count, columns, seed):
    """Their columns share a few directions and differ in size. One is always zero."""
    shared, random = np.random.default_rng(0), np.random.default_rng(seed)
    x = random.normal(size=(count, 6)) @ shared.normal(size=(6, columns)) + random.normal(size=(count, columns))
    return (x * shared.lognormal(0, 0.5, columns) * (np.arange(columns) != 5)).astype(np.float32)


def feedback_for(backend, x):
    return Feedback(backend, moments._products_of_columns(backend, backend.memory.upload(x)), len(x))


def with_feedback(backend, weights, type_name, x):
    values, part = backend.memory.upload(weights), TensorPart("w", weights.shape)
    return feedback_for(backend, x).start_quantize(values, find_format(type_name), part).result()


def output_error(tensor, weights, x):
    values = gguf.quants.dequantize(to_host(tensor.data).reshape(ROWS, -1), tensor.qtype)
    return relative_error(x @ values.T, x @ weights.T)


@pytest.mark.parametrize(
    ("type_name", "columns", "most_columns", "bound"),
    [("Q3_K", 1024, 8192, 0.75), ("IQ2_S", 1024, 512, 0.87), ("Q4_0", 416, 8192, 0.6)],
)
def test_it_lowers_the_error_on_inputs_that_it_has_not_seen(
    type_name, columns, most_columns, bound, backend, monkeypatch
):
    monkeypatch.setattr(moments, "_MOST_COLUMNS", most_columns)
    weights = np.random.default_rng(1).normal(size=(ROWS, columns)).astype(np.float32)
    seen, unseen = inputs(4000, columns, 2), inputs(1000, columns, 3)
    plain = qdequant.quantize(weights, type_name, importance=(seen**2).mean(axis=0))
    found = with_feedback(backend, weights, type_name, seen)
    assert output_error(found, weights, unseen) < bound * output_error(plain, weights, unseen)


def test_a_few_rows_of_unrelated_inputs_do_no_harm(backend):
    weights, seen, unseen = np.split(np.random.default_rng(0).normal(size=(1100, 1024)).astype(np.float32), [ROWS, 72])
    found, plain = with_feedback(backend, weights, "Q4_K", seen), qdequant.quantize(weights, "Q4_K")
    assert output_error(found, weights, unseen) < 1.05 * output_error(plain, weights, unseen)


def test_each_row_of_input_counts_alike(backend):
    x = inputs(50, 96, 1) * np.float32(10) ** np.arange(-5, 5, 0.2, np.float32)[:, None]
    x[7] = 0
    [found] = moments._products_of_columns(backend, backend.memory.upload(x))
    unit = np.delete(x, 7, axis=0) / np.linalg.norm(np.delete(x, 7, axis=0), axis=1, keepdims=True)
    assert relative_error(to_host(found), unit.T @ unit) < 2e-3


def test_a_value_that_no_block_can_hold_is_placed(backend):
    weights = np.random.default_rng(1).normal(size=(ROWS, 96)).astype(np.float32)
    weights[3, 70] = 1e30
    with pytest.raises(ValueError, match=r"w from column 64 on.*\[3, 0:32\]"):
        with_feedback(backend, weights, "Q4_0", inputs(50, 96, 1))
