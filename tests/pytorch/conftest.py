"""These need PyTorch and the libraries on top of it, which `make test` installs."""

import importlib.util
import os
from unittest import mock

import pytest

from tests.support import planning_anew

if importlib.util.find_spec("torch") is None:
    collect_ignore_glob = ["test_*.py"]
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # or Inductor compiles a C++ program for each of the CPU's extensions


@pytest.fixture(autouse=True)
def fresh_torch(monkeypatch):
    import torch

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.set_num_threads(1)  # each core has a test process of its own
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture
def decodings():
    """The shapes of all that the kernels have dequantized."""
    from qdequant.torch import launches

    shapes, load_decode = [], launches.load_decode

    def load_watched(device, weight, dtype):
        decode = load_decode(device, weight, dtype)
        return lambda data: shapes.append(weight.layout.shape) or decode(data)

    with planning_anew(), mock.patch.object(launches, "load_decode", load_watched):
        yield shapes
