"""Draws the README's chart from the JSON that the benchmarks saved."""

import json
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

SUITES = ("dequantize", "linear", "attend")
_TYPES = ("Q8_0", "Q4_0", "Q4_K", "Q6_K", "IQ2_XXS", "IQ3_S")
_COLOURS = {"floor": "#c3c7cc", "qdequant": "#1f6fd0", "ggml": "#e8903a", "cuDNN, float16": "#4aa37a"}
_GROUP_HEIGHT = 0.82


def draw(folder: Path) -> None:
    """Writes speed.png beside the JSON files."""
    results = {suite: json.loads((folder / f"{suite}.json").read_text()) for suite in SUITES}

    def rows(suite: str, table: str) -> list[dict[str, Any]]:
        return list(next(found["rows"] for found in results[suite]["tables"] if found["name"] == table))

    def by_type(suite: str, table: str) -> dict[str, dict[str, Any]]:
        found = {row["type"]: row for row in rows(suite, table)}
        return {name: found[name] for name in _TYPES}

    figure = Figure(figsize=(12, 4.6), layout="constrained")
    dequantize, linear, attend = figure.subplots(1, 3)
    same = {name: name for name in ("floor", "qdequant", "ggml")}
    _panel(dequantize, "dequantize 14336 x 4096 to float16", by_type("dequantize", "float16"), same)
    one_row = {"floor": "read floor", "qdequant": "qdequant 1", "ggml": "ggml 1"}
    _panel(linear, "linear, one row by 14336 x 4096", by_type("linear", "14336x4096"), one_row)
    steps = {f"{row['batch x length']}\n{row['bits']} bits": row for row in rows("attend", "decode")[2:6]}
    _panel(attend, "attend, one decode step", steps, {**same, "cuDNN, float16": "cuDNN"})
    figure.legend(*attend.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(f"Microseconds on an {results['dequantize']['gpu']}; the floor only moves the bytes")
    figure.savefig(folder / "speed.png", dpi=110)


def _panel(axes: Axes, title: str, cases: dict[str, dict[str, Any]], columns: dict[str, str]) -> None:
    height = _GROUP_HEIGHT / len(columns)
    for number, (label, column) in enumerate(columns.items()):
        times = {place: row[column] for place, row in enumerate(cases.values()) if row[column] is not None}
        places = [place + (number - (len(columns) - 1) / 2) * height for place in times]
        bars = axes.barh(places, list(times.values()), height, color=_COLOURS[label], label=label)
        axes.bar_label(bars, fmt="%.0f", padding=2, fontsize=8)
    axes.set_yticks(range(len(cases)), list(cases))
    axes.set_title(title, fontsize=11)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.xaxis.set_visible(False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
