import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from gguf import GGUFValueType as Kind

import qdequant
from qdequant.ops.dequantize.kernel import PTX
from tests.files.builders import entry, packed, raw, write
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
def test_a_closed_stdout_is_named_before_any_work(run, model, monkeypatch, command):
    target = model.with_name("out.safetensors")
    with monkeypatch.context() as closing:
        closing.setattr(sys, "stdout", None)
        run(command, model, *[target] * (command == "convert")).assert_failed("stdout is closed")
    assert not target.exists()


def test_a_closed_stderr_stops_no_work_and_sends_no_error_to_stdout(run, model, monkeypatch):
    target = model.with_name("out.safetensors")
    with monkeypatch.context() as closing:
        closing.setattr(sys, "stderr", None)
        assert run("convert", model, target).status == 0
        assert run("inspect", target) == (1, "", "")
    assert target.exists()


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


NOISE = np.random.default_rng(0).bytes(1056)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (packed({"odd": ((4, 256), 43, NOISE), "good": ((8,), 0, NOISE[:32])}), "id 43, which as F8_E4M3 takes 1024"),
        (raw(entries=[entry("t")], data=NOISE), "takes 32 bytes, but it has 1056"),
        (raw(data=NOISE), "lists no tensor with values"),
    ],
    ids=["a fork's type", "bytes left over", "no tensors listed"],
)
def test_only_inspect_accepts_tensors_that_do_not_fit(run, tmp_path, content, cause):
    path = tmp_path / "m.gguf"
    path.write_bytes(content)
    run("verify", path).assert_failed(cause)
    run("convert", path, tmp_path / "out.safetensors").assert_failed(cause)
    assert list(tmp_path.iterdir()) == [path]
    for flags in ((), ("--json",)):
        status, out, err = run("inspect", path, *flags)
        assert (status, "tensors" in out) == (0, True)
        assert cause in err


@pytest.mark.parametrize(
    ("command", "is_quiet"), [("-m qdequant", True), ("bin/qdequant", True), ("bin/other", False), ("-m other", False)]
)
def test_ctrl_c_during_the_imports_is_quiet_only_in_the_command(tmp_path, command, is_quiet):
    for script in ("bin/qdequant", "bin/other", "other/__init__.py"):
        (tmp_path / script).parent.mkdir(exist_ok=True)
        (tmp_path / script).write_text("from qdequant.cli import main")
    (tmp_path / "numpy.py").write_text(
        "import signal, sys\nsignal.raise_signal(signal.SIGINT)\nsys.exit('the signal was lost')"
    )
    process = subprocess.run(
        [sys.executable, *command.split(), "--version"],
        capture_output=True,
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    )
    if is_quiet:
        assert (process.returncode, process.stderr) == (130, b"")
    else:
        assert b"KeyboardInterrupt" in process.stderr
