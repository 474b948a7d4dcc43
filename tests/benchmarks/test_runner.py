"""From a suite's tables to its file, with stand-ins for the suites and the GPU."""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

import benchmarks
from benchmarks import __main__ as runner
from benchmarks.record import Record
from benchmarks.report import Table

DATE = "2026-01-02"
ROWS = [{"type": "Q4_K", "rows": 123456, "µs": 1.23456789, "ggml": None}, {"type": 'a "b"', "rotate": True}]


@pytest.fixture
def run(monkeypatch, tmp_path):
    def fails(options):
        yield Table("first", "Before the fault.", ROWS)
        raise RuntimeError("fault")

    machine = SimpleNamespace(new_record=lambda options: Record(DATE, {"gpu": "G1"}, {"ggml": str(options.ggml)}, []))
    monkeypatch.setattr(benchmarks, "machine", machine, raising=False)
    monkeypatch.setattr(runner, "array_module", lambda: mock.Mock(__name__="cupy"))
    tables = [Table("times", "In µs.", ROWS), Table("empty", "")]
    monkeypatch.setitem(sys.modules, "benchmarks.linear", SimpleNamespace(run=lambda options: iter(tables)))
    monkeypatch.setitem(sys.modules, "benchmarks.attend", SimpleNamespace(run=fails))
    return lambda *arguments: runner.main([*arguments, "--out", str(tmp_path / "new")])


def test_a_suite_is_saved_with_its_setup(run, tmp_path):
    run("linear", "--ggml", "folder")
    saved = json.loads((tmp_path / "new" / "linear.json").read_bytes())
    rows = [{**ROWS[0], "µs": 1.2346}, ROWS[1]]
    assert saved == {
        "date": DATE,
        "hardware": {"gpu": "G1"},
        "versions": {"ggml": "folder"},
        "tables": [{"name": "times", "caption": "In µs.", "rows": rows}, {"name": "empty", "caption": "", "rows": []}],
    }
    assert Record.load(tmp_path / "new" / "linear.json").rows("times") == rows


def test_a_fault_keeps_earlier_suites_and_shows_earlier_tables(run, tmp_path, capsys):
    with pytest.raises(RuntimeError, match="fault"):
        run("linear", "attend")
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["linear.json"]
    assert "Before the fault." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("liner", "no such suite: liner"),
        ("model", "needs --model"),
        ("speculation --shapes qwen3.5-27b", "needs --vectors"),
    ],
)
def test_bad_usage_runs_nothing(words, message, run, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run("linear", *words.split())
    assert message in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(("cells", "message"), [({}, "several rows"), ({"type": "Q8_0"}, "no row")])
def test_a_row_must_be_the_only_match(cells, message):
    with pytest.raises(LookupError, match=message):
        Record("", {}, {}, [Table("times", "", ROWS)]).row("times", **cells)
