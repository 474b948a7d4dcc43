"""What the manual shows is what the JSON holds."""

import re
import shutil
from pathlib import Path

import pytest

from benchmarks.publish import ALL_RESULTS, BEGIN, BENCHMARKS, END, README, RESULTS, publish
from benchmarks.record import Record
from tests.support import ROOT

LINEAR, SPEED, SCALING = (Path("docs", f"{name}.png") for name in ("linear", "speed", "scaling"))


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(ROOT / RESULTS, tmp_path / RESULTS)
    (tmp_path / "docs").mkdir()
    for path in README, BENCHMARKS, LINEAR, SPEED, SCALING:
        shutil.copy(ROOT / path, tmp_path / path)
    return tmp_path


def read(path):
    return path.read_text(encoding="utf-8")


def edit(path, old, new):
    assert old in read(path)
    path.write_text(read(path).replace(old, new), encoding="utf-8")


def change(clone, suite, table, where, cells):
    record = Record.load(path := clone / RESULTS / f"{suite}.json")
    record.row(table, **where).update(cells)
    record.save(path)


def test_nothing_is_stale():
    assert publish(ROOT, write=False) == [], "run `make report`"


def test_links_into_the_benchmarks_page_find_their_headings():
    """Its tables' names are headings, so a change in Python can break a link."""
    page = read(ROOT / BENCHMARKS)
    headings = re.findall(r"^#+ (.+)", page, re.MULTILINE)
    anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    assert len(set(anchors)) == len(anchors)
    pages = "".join(map(read, [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]))
    linked = {*re.findall(r"benchmarks\.md#([\w-]+)", pages), *re.findall(r"\]\(#([\w-]+)", page)}
    assert "choosing-widths" in linked
    assert linked <= set(anchors)


@pytest.mark.parametrize(
    ("suite", "table", "where", "cells", "stale"),
    [
        ("dequantize", "float32", {"type": "Q5_1"}, {"qdequant": 1.0}, []),
        ("dequantize", "float16", {"type": "Q8_0"}, {"ggml": 1.0}, [SPEED]),
        ("linear", "14336x4096", {"type": "Q4_K", "rows": 8}, {"qdequant": 1.0}, [LINEAR]),
        ("linear", "targets", {"figure": "times ggml", "rows": 1}, {"measured": 77.0}, [README, BENCHMARKS, LINEAR]),
        ("experts", "products", {"type": "Q4_K", "rows": 1}, {"x ggml": 77.0}, [BENCHMARKS]),
        ("file_quality", "quality", {"mix": "IQ3_M", "imatrix": "yes"}, {"qdequant": 0.5}, [BENCHMARKS]),
    ],
)
def test_a_new_result_makes_stale_what_shows_it(suite, table, where, cells, stale, clone):
    change(clone, suite, table, where, cells)
    assert publish(clone, write=False) == [ALL_RESULTS, *stale]


def test_publishing_mends_everything(clone):
    cells = {"qdequant": 2.5, "cuDNN": 172.7, "ggml": 500.0, "x cuDNN": 69.08, "% of floor": 50.0}
    change(clone, "attend", "decode", {"batch x length": "16 x 8,192", "bits": 4}, cells)
    assert publish(clone, write=False) == publish(clone) == [ALL_RESULTS, README, BENCHMARKS, SPEED, SCALING]
    assert publish(clone, write=False) == []
    assert "| cuDNN on a float16 cache | 69.08 |" in read(clone / README)
    assert "| 16 x 8,192 | 32/8 x 128 | 4 | 2.5 | 50 | 69.1 | 200.0 |" in read(clone / BENCHMARKS)
    assert "| 16 x 8,192 | 32/8 x 128 | 4 | 2.5 |" in read(clone / ALL_RESULTS)


@pytest.mark.parametrize("page", [README, BENCHMARKS], ids=str)
def test_an_edit_by_hand_stays_only_outside_the_markers(page, clone):
    edit(clone / page, BEGIN, f"Before.\n{BEGIN}\nInside.")
    edit(clone / page, END, f"{END}\nAfter.")
    expected = read(clone / page).replace("\nInside.", "")
    assert publish(clone) == [page]
    assert read(clone / page) == expected


@pytest.mark.parametrize("markers", ["", BEGIN, END + BEGIN, 2 * (BEGIN + END)], ids=["none", "open", "swapped", "two"])
def test_a_page_without_one_pair_of_markers_is_refused(markers, clone):
    (clone / README).write_text(text := f"Before. {markers} After.", encoding="utf-8")
    with pytest.raises(ValueError, match=r"README\.md must have .* once each"):
        publish(clone)
    assert read(clone / README) == text


def test_a_run_without_a_peer_is_refused(clone):
    change(clone, "dequantize", "summary", {"output": "float32"}, {"times ggml": None})
    with pytest.raises(ValueError, match="table `dequantize` lacks a figure"):
        publish(clone)
    assert read(clone / ALL_RESULTS) == read(ROOT / ALL_RESULTS)


def test_results_of_two_gpus_are_refused(clone):
    record = Record.load(path := clone / RESULTS / "files.json")
    record.hardware["gpu"] = "NVIDIA T4"
    record.save(path)
    with pytest.raises(ValueError, match=r"one GPU.*T4"):
        publish(clone)
