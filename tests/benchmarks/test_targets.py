"""From times to the figures that are set beside the targets."""

import pytest

from benchmarks import targets
from benchmarks.cases import ROWS
from benchmarks.record import Record


def products(ggml):
    """Ours take 10 µs with one row and 20 with more, and cuBLAS 40."""
    return [
        {"weight": weight, "type": type, "rows": rows, "qdequant": 10.0 if rows == 1 else 20.0, "ggml": theirs}
        | {"cuBLAS": 40.0, "read floor": 7.0, "with bfloat16": 22.0 if type == "A" else None}
        for (type, weight), theirs in zip(("Aa", "Ab", "Ba", "Bb"), ggml, strict=True)
        for rows in ROWS
    ]


def figure(table, rows, name):
    row = Record("", {}, {}, [table]).row(table.name, rows=rows, figure=name)
    return row["measured"], row["must met"], row["aim met"]


@pytest.mark.parametrize(
    ("rows", "name", "measured", "must", "aim"),
    [
        (1, "times ggml", 4, "yes", None),
        (1, "times ggml, worst case", 0.5, None, None),
        (1, "times ggml, worst type", 2, "yes", None),
        (1, "% of read floor", 70, None, "no"),
        (32, "times the faster peer", 2**0.25, "no", None),
        (32, "times the faster peer, worst case", 0.25, "no", None),
        (32, "time over one row's", 2, None, "no"),
        (128, "times cuBLAS", 2, "yes", "yes"),
        (1, "bfloat16's time over float16's, worst case", 2.2, "no", None),
        (512, "bfloat16's time over float16's, worst case", 1.1, "yes", None),
        (64, "host time, µs", 21, "no", None),
    ],
)
def test_a_figure_of_linear(rows, name, measured, must, aim):
    table = targets.of_linear(products([5.0, 80.0, 80.0, 80.0]), [{"rows": 64, "host": 21.0}])
    assert figure(table, rows, name) == (pytest.approx(measured), must, aim)


def test_one_slow_shape_misses_the_target():
    rows = products([19.5, 80.0, 80.0, 80.0])
    table = targets.of_shapes(rows, rows)
    assert figure(table, 32, "models: times ggml, worst case") == (0.975, "yes", None)
    assert figure(table, 32, "narrow: times ggml, worst case") == (0.975, "no", None)


@pytest.mark.parametrize(("rows", "name"), [(1, "times ggml, worst type"), (16, "times the faster peer")])
def test_no_target_is_met_against_an_absent_peer(rows, name):
    assert figure(targets.of_linear(products([None] * 4), []), rows, name) == (None, None, None)


def test_each_model_and_case_has_its_own_target():
    def speed(model, work, positions, sequences):
        case = {"model": model, "work": work, "positions": positions, "sequences": sequences}
        return case | {"qdequant": 400.0, "x llama.cpp": 1.5}

    speeds = [
        speed("llama-8b", "decode", 512, 1),
        speed("qwen3-8b", "decode", 512, 8),
        speed("qwen3-8b", "prompt", 512, 1),
        speed("qwen3-30b-a3b", "prompt", 512, 1),
        speed("qwen3.5-9b", "prompt", 512, 1),
        speed("qwen3.5-9b", "prompt", 4096, 1),
    ]
    rows = targets.of_generate(speeds).rows
    assert [(row["must"], row["must met"], row["aim"]) for row in rows] == [
        ("≥ 1.4", "yes", None),
        (None, None, "≥ 470"),
        ("≥ 1.8", "no", "≥ 3"),
        ("≥ 2", "no", "≥ 3"),
        ("≥ 1.3", "yes", "≥ 2.5"),
        (None, None, None),
        ("≥ 1.2", "yes", "≥ 2"),
    ]
