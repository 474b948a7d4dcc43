"""Brings the tables, the charts and the manual's figures in line with benchmarks/results. Needs no GPU."""

import sys
from collections.abc import Mapping
from pathlib import Path

from benchmarks.chart import all_charts
from benchmarks.figures import all_figures, fill_in
from benchmarks.record import Record, load_suites
from benchmarks.report import TARGETS

ROOT = Path(__file__).parent.parent
RESULTS = Path("benchmarks", "results")
TABLES = RESULTS / "README.md"
QUOTING_PAGES = (Path("README.md"), Path("docs", "benchmarks.md"))

_PREFACE = """\
# Results

`make report` writes this page from the JSON beside it. [Benchmarks](../../docs/benchmarks.md) has the method, and says
what the figures mean. An empty cell is a case that the peer cannot do, or that was not run."""


def publish(root: Path, write: bool = True) -> list[Path]:
    """The files that were stale, relative to the clone at `root`."""
    records = load_suites(root / RESULTS)
    figures = all_figures(records)
    texts = {TABLES: _tables(records)} | {page: fill_in(_read(root / page), figures) for page in QUOTING_PAGES}
    charts = {Path("docs", name): chart for name, chart in all_charts(records).items()}
    texts = {path: text for path, text in texts.items() if not (root / path).exists() or _read(root / path) != text}
    charts = {path: chart for path, chart in charts.items() if not chart.is_saved(root / path)}
    if write:
        for path, text in texts.items():
            (root / path).write_text(text, encoding="utf-8")
        for path, chart in charts.items():
            chart.save(root / path)
    return [*texts, *charts]


def _tables(records: Mapping[str, Record]) -> str:
    parts = [_PREFACE]
    for suite, record in records.items():
        hardware = " and ".join(record.hardware.values())
        versions = ", ".join(f"{name} {version}" for name, version in record.versions.items())
        parts += [f"## {suite}", f"Measured on {record.date}, on {hardware}, with {versions}."]
        parts += [table.markdown() for table in sorted(record.tables, key=lambda table: table.name != TARGETS)]
    return "\n\n".join(parts) + "\n"


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


if __name__ == "__main__":
    try:
        for changed in publish(ROOT):
            print(f"Wrote {changed}")
    except (OSError, ValueError) as error:
        sys.exit(str(error))
