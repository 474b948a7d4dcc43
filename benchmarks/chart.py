"""The manual's charts: what they show, taken from the results."""

from collections.abc import Mapping
from typing import TypeVar

from benchmarks.drawing import Bars, Chart, Lines, Series
from benchmarks.record import Record, Row
from benchmarks.report import TARGETS

Key = TypeVar("Key")

_TYPES = ("Q8_0", "Q4_0", "Q4_K", "Q6_K", "IQ2_XXS", "IQ3_S")
_STEPS = ("1 x 32,768", "16 x 8,192")
_GREY, _BLUE, _ORANGE, _GREEN = "#c3c7cc", "#1f6fd0", "#e8903a", "#4aa37a"
_FLOOR, _OURS, _GGML = Series("floor", _GREY), Series("qdequant", _BLUE), Series("ggml", _ORANGE)
_CUDNN, _CUBLAS = Series("cuDNN, float16", _GREEN), Series("cuBLAS, float16", _GREEN)


def all_charts(records: Mapping[str, Record]) -> dict[str, Chart]:
    return {"linear.png": _linear(records["linear"]), "speed.png": _speed(records), "scaling.png": _scaling(records)}


def _linear(record: Record) -> Chart:
    counts = {row["rows"]: row for row in record.rows("14336x4096", type="Q4_K")}
    times = _points(counts, {_OURS: "qdequant", _GGML: "ggml", _CUBLAS: "cuBLAS"})
    speeds = {
        Series(f"against {series.label}", series.colour): {
            row["rows"]: row["measured"] for row in record.rows(TARGETS, figure=f"times {peer}")
        }
        for series, peer in ((_GGML, "ggml"), (_CUBLAS, "cuBLAS"))
    }
    return Chart(
        f"linear by number of rows, on an {record.hardware['gpu']}",
        [
            Lines("14336 x 4096 in Q4_K; lower is better", times, "rows", "µs", log_x=True, log_y=True),
            Lines("Mean of all types and shapes; above 1, qdequant is faster", speeds, "rows", "speed", log_x=True),
        ],
    )


def _speed(records: Mapping[str, Record]) -> Chart:
    dequantize = {name: records["dequantize"].row("float16", type=name) for name in _TYPES}
    linear = {name: records["linear"].row("14336x4096", type=name, rows=1) for name in _TYPES}
    steps = {
        f"{size}\n{row['bits']} bits": row
        for size in _STEPS
        for row in records["attend"].rows("decode", **{"batch x length": size})
    }
    columns = {_FLOOR: "floor", _OURS: "qdequant", _GGML: "ggml"}
    one_row = {_FLOOR: "read floor", _OURS: "qdequant", _GGML: "ggml"}
    return Chart(
        f"Microseconds on an {records['dequantize'].hardware['gpu']}; the floor only moves the bytes",
        [
            Bars("dequantize 14336 x 4096 to float16", _points(dequantize, columns)),
            Bars("linear, one row by 14336 x 4096", _points(linear, one_row)),
            Bars("attend, one decode step", _points(steps, {**columns, _CUDNN: "cuDNN"})),
        ],
    )


def _scaling(records: Mapping[str, Record]) -> Chart:
    widths = {
        row["bits"]: row
        for table in ("decode", "decode_widths")
        for row in records["attend"].rows(table, **{"batch x length": _STEPS[-1]})
    }
    steps = {_FLOOR: "floor", _OURS: "qdequant", _CUDNN: "cuDNN"}
    settings = {
        row["k_bits"]: row
        for row in records["model"].rows("settings", recent=128, rotate=True, center="default")
        if row["k_bits"] == row["v_bits"] < 16
    }
    divergences = {_OURS: "KL", Series("llama.cpp", _ORANGE): "llama.cpp KL"}
    return Chart(
        "By the cache's width; lower is better",
        [
            Lines(f"attend, one decode step of {_STEPS[-1]}", _points(widths, steps), "bits", "µs"),
            Lines("Divergence from a 16-bit cache", _points(settings, divergences), "bits", "KL, nats", log_y=True),
        ],
    )


def _points(rows: Mapping[Key, Row], columns: Mapping[Series, str]) -> dict[Series, dict[Key, float]]:
    return {
        series: {key: row[column] for key, row in rows.items() if row[column] is not None}
        for series, column in columns.items()
    }
