"""Assembles PTX for GPUs that are not here."""

import functools
import importlib.metadata
import os
import re
import subprocess
from pathlib import Path

import pytest


@functools.cache
def find_ptxas():
    """Its path and help text. The `dev` extra's comes before any other: CUDA 12's is the last to know sm_60 and 70."""
    from cuda.pathfinder import find_nvidia_binary_utility  # here, since macOS has none

    try:
        files = importlib.metadata.files("nvidia-cuda-nvcc-cu12")
        path = next(file.locate() for file in files if file.stem == "ptxas")
    except importlib.metadata.PackageNotFoundError:
        path = find_nvidia_binary_utility("ptxas")
    assert path, "ptxas comes with the dev extra"
    return path, subprocess.check_output([path, "--help"], text=True)


def assemble(text, architecture, folder):
    """ptxas's report."""
    ptxas, help_text = find_ptxas()
    if f"'{architecture}'" not in help_text:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"this ptxas does not know {architecture}; take the dev extra's")
    source = Path(folder, "module.ptx")
    source.write_text(text)
    command = [ptxas, "-v", "-arch", architecture, source, "-o", source.with_suffix(".cubin")]
    result = subprocess.run(command, capture_output=True, text=True)
    if "Unsupported .version" in result.stderr:
        return _assemble_in_nvjitlink(text, architecture)
    assert result.returncode == 0, result.stderr
    return result.stderr


def _assemble_in_nvjitlink(text, architecture):
    """For a newer NVRTC's PTX: the nvJitLink that comes with it has that version's ptxas inside.

    CUDA 13's own ptxas is no choice, since its wheel brings headers that CuPy for CUDA 12 would pick up.
    """
    from cuda.bindings import nvjitlink

    def log(get_size, get_text):
        buffer = bytearray(get_size(linker))
        get_text(linker, buffer)
        return buffer.rstrip(b"\0").decode()

    options, source = [f"-arch={architecture}", "-Xptxas=-v", "-no-cache"], text.encode() + b"\0"
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "module.ptx")
        nvjitlink.complete(linker)
        return log(nvjitlink.get_info_log_size, nvjitlink.get_info_log)
    except nvjitlink.nvJitLinkError as error:
        raise AssertionError(log(nvjitlink.get_error_log_size, nvjitlink.get_error_log)) from error
    finally:
        nvjitlink.destroy(linker)


def assert_no_spills(report):
    figures = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report)
    assert figures
    assert set(figures) == {"0"}, report
