"""CUDA C++ to PTX for the emulator, with neither CuPy nor a driver."""

import functools
from typing import Any

from qdequant.device import disk_cache
from qdequant.errors import NoDeviceError

OPTIONS = ("--std=c++17", "-ftz=true")
"""Shared with the GPU's build, so that both run the same arithmetic."""

_EMULATED_ARCHITECTURE = "--gpu-architecture=compute_80"


@functools.cache
def compile_to_ptx(source: str, *extra_options: str) -> str:
    try:
        from cuda.bindings import nvrtc

        version = nvrtc.nvrtcVersion()[1:]
    except (ImportError, RuntimeError) as error:
        raise NoDeviceError(
            f"emulating CUDA C++ kernels needs NVRTC ({error}): pip install 'qdequant[emulator]'"
        ) from error
    options = [option.encode() for option in (*OPTIONS, _EMULATED_ARCHITECTURE, *extra_options)]
    return disk_cache.remembered(f"{version} {options} {source}", lambda: _compile(nvrtc, source, options)).decode()


def _compile(nvrtc: Any, source: str, options: list[bytes]) -> bytes:
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])

    def fetch(get_size: Any, get_text: Any) -> bytes:
        buffer = bytes(get_size(program)[1])
        get_text(program, buffer)
        return buffer.rstrip(b"\0")

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise RuntimeError(f"NVRTC failed:\n{log.decode()}")
        return fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
