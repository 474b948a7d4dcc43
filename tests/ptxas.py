"""Makes cubins for GPUs that are not here, from PTX and from CUDA C++. None may call into the driver."""

import functools
import importlib.metadata
import os
import re
import subprocess
from pathlib import Path

import pytest

from qdequant.device import compiler

ALL_PLANS = "QDEQUANT_ALL_PLANS" in os.environ
"""Whether the tests take every kernel to every GPU, and not only a sample."""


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
        _give_up(f"this ptxas does not know {architecture}; take the dev extra's")
    source = Path(folder, "module.ptx")
    source.write_text(text)
    command = [ptxas, "-v", "-arch", architecture, source, "-o", source.with_suffix(".cubin")]
    result = subprocess.run(command, capture_output=True, text=True)
    if "Unsupported .version" in result.stderr:
        return _assemble_in_nvjitlink(text, architecture)
    assert result.returncode == 0, result.stderr
    _assert_no_system_call(source.with_suffix(".cubin").read_bytes())
    return result.stderr


def _assemble_in_nvjitlink(text, architecture):
    """For a newer NVRTC's PTX: the nvJitLink that comes with it has that version's ptxas inside.

    CUDA 13's own ptxas is no choice, since its wheel brings headers that CuPy for CUDA 12 would pick up.
    """
    from cuda.bindings import nvjitlink

    def fetch(get_size, get_bytes):
        buffer = bytearray(get_size(linker))
        get_bytes(linker, buffer)
        return buffer

    def log(get_size, get_text):
        return fetch(get_size, get_text).rstrip(b"\0").decode()

    options, source = [f"-arch={architecture}", "-Xptxas=-v", "-no-cache"], text.encode() + b"\0"
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "module.ptx")
        nvjitlink.complete(linker)
        _assert_no_system_call(fetch(nvjitlink.get_linked_cubin_size, nvjitlink.get_linked_cubin))
        return log(nvjitlink.get_info_log_size, nvjitlink.get_info_log)
    except nvjitlink.nvJitLinkError as error:
        raise AssertionError(log(nvjitlink.get_error_log_size, nvjitlink.get_error_log)) from error
    finally:
        nvjitlink.destroy(linker)


def compile_cuda(source, capability):
    """ptxas's report on the cubin that NVRTC makes for a GPU of that compute capability."""
    from cuda.bindings import nvrtc

    if capability not in nvrtc.nvrtcGetSupportedArchs()[1]:
        _give_up(f"this NVRTC does not know sm_{capability}")
    options = [*compiler._OPTIONS, f"--gpu-architecture={compiler.cubin_target(capability)}", "--ptxas-options=-v"]
    if nvrtc.nvrtcVersion()[1:] >= (12, 9):
        options.append("--no-cache")  # a cubin from NVRTC's own cache comes without a report
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"generated.cu", 0, [], [])

    def fetch(get_size, get_bytes):
        get_bytes(program, buffer := bytes(get_size(program)[1]))
        return buffer

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        report = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, report
        _assert_no_system_call(fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN))
        return report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def local_bytes(report):
    """The most local memory that a thread of any function takes, for spills and for arrays alike."""
    return max(map(int, re.findall(r"(\d+) bytes stack frame", report)))


def assert_no_spills(report):
    assert local_bytes(report) == 0, report


def _assert_no_system_call(cubin):
    """For a kernel with such a call, the driver reserves a stack for every thread that the GPU can hold."""
    assert cubin.startswith(b"\x7fELF")
    calls = set(re.findall(rb"__cuda_syscall\w*", bytes(cubin)))
    assert not calls, f"the cubin calls into the driver: {calls}"


def _give_up(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
