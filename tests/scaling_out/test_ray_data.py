"""The manual's recipe for Ray Data, on a local Ray with two emulated workers."""

import ast
import collections
import contextlib
import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from qdequant.device import DEVICE_VARIABLE
from tests.models import bigram
from tests.support import ROOT

HERE = Path(__file__).parent
PROMPTS = [None, "A" * 200, *"ABCPxyzcfQ"]
BAD_ROWS, FATAL_ROW = 2, 5

PAGE = (ROOT / "docs" / "scaling-out.md").read_text(encoding="utf-8")
SCRIPT = re.search(r"^```py\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)[1]

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs ray[data]")
TABLE = pa.table({"id": range(len(PROMPTS)), "prompt": PROMPTS})


def confined_environment(home):
    """In which Ray keeps to the loopback."""
    # Without this file Ray asks the clouds' metadata addresses for its provider, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "CUDA_VISIBLE"))}
    return inherited | {
        "HOME": str(home),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),  # for compiled kernels
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes the node's address 127.0.0.1
        "PYTHONPATH": os.pathsep.join([str(HERE / "confinement"), str(ROOT)]),
        "REFUSED_HOSTS": str(home / "refused"),
        "no_proxy": "*",
    }


def run_confined(arguments, variables):
    with tempfile.TemporaryDirectory() as home:  # `tmp_path` is too long for Ray's sockets
        environment = confined_environment(Path(home)) | variables
        with subprocess.Popen([sys.executable, *arguments], env=environment, start_new_session=True) as driver:
            try:
                assert driver.wait(timeout=1200) == 0
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(driver.pid, signal.SIGKILL)
        refused = Path(environment["REFUSED_HOSTS"])
        assert not refused.exists(), refused.read_text()


def expected_reply(prompt):
    token = bigram.TABLE[bigram.TEXTS.index(prompt)].argmax()
    return ("", "stop") if token == bigram.TURN_END else (bigram.TEXTS[token], "length")


def assert_each_row_has_its_reply(table):
    rows = table.sort_by("id").to_pylist()
    assert [(row["id"], row["prompt"]) for row in rows] == list(enumerate(PROMPTS))
    assert [bool(row["error"]) for row in rows] == [index < BAD_ROWS for index in range(len(PROMPTS))]
    found = [(row["reply"], row["finish_reason"]) for row in rows]
    assert found == [(None, None)] * BAD_ROWS + [expected_reply(prompt) for prompt in PROMPTS[BAD_ROWS:]]


def test_an_actor_answers_its_good_rows_and_marks_its_bad_ones(tmp_path):
    """This runs the script's class alone, and starts no Ray."""
    (definition,) = (node for node in ast.parse(SCRIPT).body if isinstance(node, ast.ClassDef))
    with bigram.open_bigram(tmp_path / "m.gguf", capacity=128, max_sequences=2) as model:
        namespace = {"pa": pa, "Model": lambda path: model}
        exec(ast.unparse(definition), namespace)
        assert_each_row_has_its_reply(namespace["Completer"]("m.gguf", 1)(TABLE))


@pytest.mark.slow
@pytest.mark.emulator
def test_every_row_comes_out_once_though_a_worker_is_killed(tmp_path):
    script, model, prompts, replies = (tmp_path / name for name in ("complete.py", "m.gguf", "in.parquet", "out"))
    script.write_text(SCRIPT)
    with mock.patch("qdequant.Model"):  # for the file alone
        bigram.open_bigram(model)
    pq.write_table(TABLE, prompts)

    options = ["--gpus", "2", "--batch-size", "2", "--max-tokens", "1"]
    variables = {DEVICE_VARIABLE: "emulator", "NOTES": str(tmp_path), "FATAL_SEED": str(FATAL_ROW)}
    run_confined([HERE / "driver.py", script, model, prompts, replies, *options], variables)

    assert_each_row_has_its_reply(pq.read_table(replies))
    attempts = collections.Counter(int(row) for file in tmp_path.glob("*.rows") for row in file.read_text().split())
    assert attempts[FATAL_ROW - 1] == attempts[FATAL_ROW] == 2  # the first was in the same batch
