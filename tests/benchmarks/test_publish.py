"""What the manual shows is what the JSON holds."""

import shutil
from pathlib import Path

import pytest

from benchmarks.figures import MARKED, all_figures, fill_in
from benchmarks.publish import QUOTING_PAGES, RESULTS, TABLES, publish
from benchmarks.record import Record, load_suites
from tests.support import ROOT

README, PAGE = QUOTING_PAGES
LINEAR, SPEED, SCALING = (Path("docs", f"{name}.png") for name in ("linear", "speed", "scaling"))


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(ROOT / RESULTS, tmp_path / RESULTS)
    (tmp_path / "docs").mkdir()
    for path in README, PAGE, LINEAR, SPEED, SCALING:
        shutil.copy(ROOT / path, tmp_path / path)
    return tmp_path


def change(clone, suite, table, where, cells):
    record = Record.load(path := clone / RESULTS / f"{suite}.json")
    record.row(table, **where).update(cells)
    record.save(path)


def test_nothing_is_stale():
    assert publish(ROOT, write=False) == [], "run `make report`"


def test_the_page_quotes_each_figure_once_and_no_other_page_is_forgotten():
    assert sorted(MARKED.findall((ROOT / PAGE).read_text(encoding="utf-8"))) == sorted(
        all_figures(load_suites(ROOT / RESULTS))
    )
    quoting = {page for page in (ROOT / "docs").rglob("*.md") if MARKED.search(page.read_text(encoding="utf-8"))}
    assert quoting <= {ROOT / page for page in QUOTING_PAGES}


@pytest.mark.parametrize(
    ("suite", "table", "where", "cells", "stale"),
    [
        ("dequantize", "float32", {"type": "Q5_1"}, {"qdequant": 1.0}, [TABLES]),
        ("dequantize", "float16", {"type": "Q8_0"}, {"ggml": 1.0}, [TABLES, SPEED]),
        ("linear", "14336x4096", {"type": "Q4_K", "rows": 8}, {"qdequant": 1.0}, [TABLES, LINEAR]),
        ("linear", "targets", {"figure": "times ggml", "rows": 16}, {"measured": 77.0}, [TABLES, README, PAGE, LINEAR]),
        ("mma", "targets", {"figure": "times ggml", "rows": 16}, {"measured": 77.0}, [TABLES, PAGE]),
        ("experts", "products", {"type": "Q4_K", "rows": 1}, {"x ggml": 77.0}, [TABLES, README, PAGE]),
    ],
)
def test_a_new_result_makes_stale_what_shows_it(suite, table, where, cells, stale, clone):
    change(clone, suite, table, where, cells)
    assert publish(clone, write=False) == stale


def test_publishing_mends_everything(clone):
    change(clone, "attend", "decode", {"batch x length": "16 x 8,192", "bits": 4}, {"qdequant": 2.5, "x cuDNN": 69.08})
    assert publish(clone, write=False) == publish(clone) == [TABLES, README, PAGE, SPEED, SCALING]
    assert publish(clone, write=False) == []
    assert "69.1<!--attend.cudnn_4-->" in (clone / README).read_text(encoding="utf-8")
    assert "| 16 x 8,192 | 32/8 x 128 | 4 | 2.5 |" in (clone / TABLES).read_text(encoding="utf-8")


def test_a_run_without_a_peer_is_refused(clone):
    change(clone, "dequantize", "summary", {"output": "float16"}, {"times ggml": None})
    with pytest.raises(ValueError, match=r"dequantize\.json lacks a figure"):
        publish(clone)
    assert (clone / TABLES).read_bytes() == (ROOT / TABLES).read_bytes()


def test_results_of_two_gpus_are_refused():
    records = load_suites(ROOT / RESULTS)
    records["files"].hardware["gpu"] = "NVIDIA T4"
    with pytest.raises(ValueError, match=r"one GPU.*T4"):
        all_figures(records)


def test_only_the_marked_figure_is_replaced():
    page = "From 32 to (1,234.5<!--a.b-->%), <!--c-->. <!-- gpu -->"
    assert fill_in(page, {"a.b": "7", "c": "H100"}) == "From 32 to (7<!--a.b-->%), H100<!--c-->. <!-- gpu -->"
    with pytest.raises(ValueError, match="no such figure: c"):
        fill_in(page, {"a.b": "7"})
