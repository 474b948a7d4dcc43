"""What was released stays. Additions pass; a removal or a change fails."""

import argparse
import pickle
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import qdequant
from tests.released.facts import broken_facts, class_facts, command_facts, core_facts, function_facts, torch_facts
from tests.support import ROOT, to_host

HERE = Path(__file__).parent


def released_facts(of_torch):
    facts = (HERE / "interface.txt").read_text(encoding="utf-8").splitlines()
    chosen = [fact for fact in facts if fact.startswith("torch.") == of_torch]
    assert chosen
    return chosen


def test_every_released_fact_of_the_core_still_holds():
    assert broken_facts(released_facts(of_torch=False), core_facts()) == []


def test_every_released_fact_of_the_torch_package_still_holds():
    pytest.importorskip("torch")
    assert broken_facts(released_facts(of_torch=True), torch_facts()) == []


def test_a_tensor_pickled_by_the_release_opens():
    tensor = pickle.loads((HERE / "tensor.pickle").read_bytes())
    assert type(tensor) is qdequant.Tensor
    assert (tensor.name, tensor.qtype.name, tensor.shape, tensor.nbytes) == ("blk.0.weight", "Q8_0", (2, 32), 68)
    np.testing.assert_array_equal(to_host(qdequant.dequantize(tensor)), np.arange(64).reshape(2, 32) * [[0.5], [-2]])


def test_the_released_extras_and_both_ways_to_run_remain():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert project["optional-dependencies"].keys() >= {"cuda12", "cuda13", "emulator", "text", "torch", "dev"}
    module, function = project["scripts"]["qdequant"].split(":")
    for way in ["-m", "qdequant"], ["-c", f"import {module}; {module}.{function}()"]:
        output = subprocess.check_output([sys.executable, *way, "--version"], cwd=ROOT, text=True)
        assert output == f"qdequant {qdequant.__version__}\n"


@pytest.mark.parametrize(
    ("later", "passes"),
    [
        (lambda a, b=1, new=0, *, c=2: None, True),
        (lambda a, b=1, *, new=0, c=2, **more: None, True),
        (lambda a=0, b=1, *, c=2: None, True),
        (lambda a, b, *, c=2: None, False),
        (lambda a, new=0, b=1, *, c=2: None, False),
        (lambda a, b=1, *, c=2, new: None, False),
        (lambda renamed, b=1, *, c=2: None, False),
        (lambda a, b=1.0, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda a, b=1: None, False),
    ],
)
def test_which_signatures_pass(later, passes):
    assert (not broken_facts(function_facts("f", lambda a, b=1, *, c=2: None), function_facts("f", later))) == passes


@pytest.mark.parametrize(
    ("base", "members", "passes"),
    [
        (qdequant.Tensor, {"new": property()}, True),
        (qdequant.Tensor, {"shape": lambda self: ()}, False),
        (qdequant.Tensor, {"to_device": lambda self, device: self}, False),
        (qdequant.Tensor, {"__getitem__": None}, False),
        (object, {}, False),
    ],
)
def test_which_classes_pass(base, members, passes):
    later = type("Later", (base,), members)
    assert (set(class_facts("Tensor", qdequant.Tensor)) <= set(class_facts("Tensor", later))) == passes


@pytest.mark.parametrize(
    ("flags", "passes"),
    [
        ({"--dtype": {"choices": "abc"}, "--new": {}, "new": {"nargs": "?"}}, True),
        ({"--dtype": {"choices": "ab"}, "--new": {"required": True}}, False),
        ({"--dtype": {"choices": "ab"}, "new": {}}, False),
        ({"--dtype": {"choices": "a"}}, False),
        ({"--dtype": {"choices": "ab", "default": "a"}}, False),
        ({"--type": {"choices": "ab"}}, False),
    ],
)
def test_which_command_lines_pass(flags, passes):
    def facts(flags):
        parser = argparse.ArgumentParser()
        for flag, options in flags.items():
            parser.add_argument(flag, **options)
        return set(command_facts("command", parser))

    assert (facts({"--dtype": {"choices": "ab"}}) <= facts(flags)) == passes
