import importlib
import os
import subprocess
import sys

import numpy as np
import pytest

import qdequant
from qdequant.formats import FORMATS
from tests.files.builders import with_unknown_type
from tests.support import ROOT, each_real_file


def test_without_a_file_every_type_is_sampled(run, backend):
    status, out, err = run("verify")
    assert (status, err) == (0, "")
    assert out.startswith(f"device: {backend.driver.properties().name}\n")
    passed = [line.split()[1] for line in out.splitlines() if line.split()[-3:] == ["ok"] * 3]
    assert passed == [format.name for format in FORMATS]


@each_real_file
def test_real_weights(run, real_file):
    status, out, _ = run("verify", real_file)
    assert status == 0
    assert out.count(" ok\n") == len(qdequant.open(real_file))


def test_one_wrong_bit_in_each_slice_is_counted(run, model, monkeypatch):
    def faulty(data, qtype, dtype):
        values = qdequant.dequantize(data, qtype, dtype=dtype)
        if qtype.name == "Q4_K":
            values.view(np.uint32)[-1] ^= 1
        return values

    monkeypatch.setattr(importlib.import_module("qdequant.cli.verify"), "dequantize", faulty)
    monkeypatch.setattr("qdequant.files.model.SLICE_VALUES", 512)
    result = run("verify", model)
    result.assert_failed("1 of 5 tensors failed, first 'Q4_K.weight'")
    assert "MISMATCH in 3 values" in result.out
    assert result.out.count(" ok\n") == 4


def test_an_unknown_type_fails_after_the_rest_is_checked(run, tmp_path):
    path = tmp_path / "odd.gguf"
    path.write_bytes(with_unknown_type())
    result = run("verify", path)
    result.assert_failed("unknown ggml type id 99")
    assert result.out.count(" ok\n") == 2


@pytest.mark.parametrize(("device", "status"), [("", 0), ("cuda", 1)])
def test_without_a_gpu_the_emulator_is_used_unless_the_gpu_was_asked_for(model, device, status):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "QDEQUANT_DEVICE": device}
    command = [sys.executable, "-m", "qdequant", "verify", model]
    process = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)
    assert process.returncode == status
    assert process.stdout.startswith("device: emulator") == (status == 0)
    assert len(process.stderr.splitlines()) == status
