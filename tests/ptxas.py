"""Assembles PTX for GPUs that are not here."""

import functools
import re
import subprocess
from pathlib import Path

import pytest
from cuda.pathfinder import find_nvidia_binary_utility


@functools.cache
def find_ptxas():
    """Its path and help text. The `dev` extra has CUDA 12's, the last to know sm_70."""
    path = find_nvidia_binary_utility("ptxas")
    assert path, "ptxas comes with the dev extra"
    return path, subprocess.check_output([path, "--help"], text=True)


def assemble(text, architecture, folder):
    """ptxas's report."""
    ptxas, help_text = find_ptxas()
    if architecture not in help_text:
        pytest.skip(f"this ptxas does not know {architecture}")
    source = Path(folder, "module.ptx")
    source.write_text(text)
    command = [ptxas, "-v", "-arch", architecture, source, "-o", source.with_suffix(".cubin")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


def assert_no_spills(report):
    figures = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report)
    assert figures
    assert set(figures) == {"0"}, report
