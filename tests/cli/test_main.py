import os
import subprocess
import sys

import pytest
from gguf import GGUFValueType as Kind

import qdequant
from qdequant.ops.dequantize.kernel import PTX
from tests.files.builders import write
from tests.support import ROOT


def test_version_and_help(run):
    assert run("--version") == (0, f"qdequant {qdequant.__version__}\n", "")
    for command in ("verify", "inspect", "convert", "ptx"):
        assert command in run("--help").out
        assert run(command, "--help").out.startswith(f"usage: qdequant {command}")


@pytest.mark.parametrize("line", ["", "dance", "inspect", "convert a", "convert a b --dtype int8", "ptx Q9_K", "ptx 4"])
def test_bad_usage(run, line):
    status, out, err = run(*line.split())
    assert (status, out) == (2, "")
    assert err.startswith("usage: qdequant")


@pytest.mark.parametrize("qtype", ["Q4_K", "q4_k", "12"])
def test_ptx_needs_no_device(run, monkeypatch, qtype):
    monkeypatch.setenv("QDEQUANT_DEVICE", "none at all")
    assert run("ptx", qtype) == (0, PTX["Q4_K"], "")


@pytest.mark.parametrize("command", ["verify", "inspect", "convert"])
def test_a_bad_file_gives_one_line(run, tmp_path, command):
    path, rest = tmp_path / "two\nlines.gguf", [tmp_path / "out.safetensors"] if command == "convert" else []
    run(command, path, *rest).assert_failed("two\\nlines.gguf: No such file or directory")
    run(command, tmp_path, *rest).assert_failed("Is a directory")
    path.write_bytes(b"<html>")
    run(command, path, *rest).assert_failed("HTML page")
    assert list(tmp_path.iterdir()) == [path]


def test_python_m_with_an_ascii_terminal_and_a_reader_that_leaves(tmp_path):
    (path,) = write(tmp_path / "long.gguf", {}, [(f"键 {i}", "x" * 90, Kind.STRING) for i in range(3000)])
    with subprocess.Popen(
        [sys.executable, "-m", "qdequant", "inspect", path],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        cwd=ROOT,
        env={**os.environ, "PYTHONIOENCODING": "ascii", "PYTHONUNBUFFERED": ""},
    ) as process:
        assert b"\\u952e 0" in process.stdout.read(1000)
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141
