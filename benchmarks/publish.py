"""Brings the manual's tables and charts in line with benchmarks/results. Needs no GPU."""

import sys
import textwrap
from dataclasses import replace
from pathlib import Path

from benchmarks.chart import all_charts
from benchmarks.headlines import headlines
from benchmarks.record import Record, load_suites
from benchmarks.report import TARGETS
from benchmarks.tables import TABLES, MakeTable, Results

ROOT = Path(__file__).parent.parent
RESULTS = Path("benchmarks", "results")
README, BENCHMARKS, ALL_RESULTS = Path("README.md"), Path("docs", "benchmarks.md"), RESULTS / "README.md"

_OTHER_RECORDS = "serve", "endurance", "harness", "file_quality", "prompt_accuracy", "sass", "expert_policies"

BEGIN, END = "<!-- Written by `make report`, from here to the next comment. -->", "<!-- End of `make report`. -->"

_PREFACE = """\
# Results

`make report` writes this page from the JSON beside it. [Benchmarks](../../docs/benchmarks.md) has the method, and says
what the figures mean. An empty cell is a case that the peer cannot do, or that was not run."""


def publish(root: Path, write: bool = True) -> list[Path]:
    """Returns the files that were stale, relative to the clone at `root`."""
    results = _load(root / RESULTS)
    hardware = f"Times are from an {_gpu(results)}."
    texts = {
        ALL_RESULTS: _all_results(results),
        README: _between_markers(root / README, _sections(results, headlines, heading="##")),
        BENCHMARKS: _between_markers(root / BENCHMARKS, f"{hardware}\n\n{_sections(results, *TABLES, heading='###')}"),
    }
    charts = {Path("docs", name): chart for name, chart in all_charts(results).items()}
    texts = {path: text for path, text in texts.items() if not (root / path).exists() or _read(root / path) != text}
    charts = {path: chart for path, chart in charts.items() if not chart.is_saved(root / path)}
    if write:
        for path, text in texts.items():
            (root / path).write_text(text, encoding="utf-8")
        for path, chart in charts.items():
            chart.save(root / path)
    return [*texts, *charts]


def _load(folder: Path) -> Results:
    """Every suite's record, the server's, and those that were made without a GPU."""
    return load_suites(folder) | {name: Record.load(folder / f"{name}.json") for name in _OTHER_RECORDS}


def _gpu(results: Results) -> str:
    gpus = {record.hardware["gpu"]: name for name, record in results.items() if "gpu" in record.hardware}
    if len(gpus) != 1:
        found = " and ".join(f"{gpu} ({name}.json)" for gpu, name in gpus.items())
        raise ValueError(f"the manual speaks of one GPU, and the results are from {found}")
    return next(iter(gpus))


def _sections(results: Results, *makers: MakeTable, heading: str) -> str:
    sections = []
    for make in makers:
        try:
            table = make(results)
        except (LookupError, TypeError) as error:
            raise ValueError(f"the table `{make.__name__}` lacks a figure; did every peer run? {error}") from error
        caption = textwrap.fill(table.caption, 120, break_on_hyphens=False)
        sections.append(f"{heading} {table.name}\n\n{replace(table, caption=caption).markdown()}")
    return "\n\n".join(sections)


def _between_markers(page: Path, generated: str) -> str:
    """The page's text, with `generated` in place of what lies between its markers."""
    text = _read(page)
    before, _, rest = text.partition(BEGIN)
    if (text.count(BEGIN), text.count(END)) != (1, 1) or END not in rest:
        raise ValueError(f"{page} must have {BEGIN} and then {END}, once each")
    return f"{before}{BEGIN}\n\n{generated}\n\n{rest[rest.index(END) :]}"


def _all_results(results: Results) -> str:
    parts = [_PREFACE]
    for suite, record in results.items():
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
