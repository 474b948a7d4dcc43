"""Without NVIDIA's packages, macOS skips what needs them and Linux fails."""

import os
import re
import subprocess
import sys

import pytest

from qdequant.device import DEVICE_VARIABLE
from tests.macos import REASON
from tests.support import ROOT

PYTEST_WITHOUT_CUDA = """
import platform, sys, pytest
platform.system = lambda: sys.argv[1]
sys.modules["cuda"] = None
pytest.main(["-p", "tests.conftest", "-p", "no:cacheprovider", "-v", "--continue-on-collection-errors", sys.argv[2]])
"""
CASES = """
import subprocess, sys
import numpy as np
import qdequant
from tests.ptxas import assemble

def test_nvrtc():
    cache = qdequant.KVCache(1, 1, 32, capacity=256)
    cache.plan({cache.new_sequence(): 1})
    cache.append(0, *np.ones((2, 1, 1, 32), np.float16))

def test_ptxas(tmp_path):
    assemble("", "sm_80", tmp_path)

def test_neither():
    assert qdequant.dequantize(np.ones(4, np.float32), "F32").tolist() == [1] * 4

def test_child():
    subprocess.check_call([sys.executable, "-I", "-S", "-c", "import cuda"])

def test_another_childs_fault():
    subprocess.check_call([sys.executable, "-c", "import no_such_module"])

def test_another_fault():
    import no_such_module
"""


@pytest.mark.parametrize(("system", "outcome"), [("Darwin", "SKIPPED"), ("Linux", "FAILED")])
def test_only_macos_skips(system, outcome, tmp_path):
    (tmp_path / "test_cases.py").write_text(CASES)
    (tmp_path / "test_import.py").write_text("import cuda.pathfinder")
    environment = {**os.environ, DEVICE_VARIABLE: "emulator", "XDG_CACHE_HOME": str(tmp_path), "COLUMNS": "500"}
    command = [sys.executable, "-c", PYTEST_WITHOUT_CUDA, system, tmp_path]
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    outcomes = dict(re.findall(r"::test_(\w+) ([A-Z]+)", output))
    unaffected = {"neither": "PASSED", "another_fault": "FAILED", "another_childs_fault": "FAILED"}
    assert outcomes == {"nvrtc": outcome, "ptxas": outcome, "child": outcome, **unaffected}
    assert (REASON in output) == (system == "Darwin")
    assert ("ERROR collecting" in output) == (system == "Linux")
