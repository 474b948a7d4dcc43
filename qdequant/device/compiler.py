"""CUDA C++ to machine code or PTX, by NVRTC. Needs neither CuPy nor a driver."""

import functools
from typing import Any

from qdequant.device import disk_cache
from qdequant.device.driver import HOPPER
from qdequant.errors import NoDeviceError

_OPTIONS = ("--std=c++20", "-ftz=true", "-default-device")
_LAST_HEADER_LINE = ".address_size 64"


@functools.cache
def compile_for_gpu(source: str, compute_capability: int) -> bytes:
    """A cubin; or, for a GPU that is newer than NVRTC, PTX that the driver finishes."""
    known = max(number for number in _nvrtc().nvrtcGetSupportedArchs()[1] if number <= compute_capability)
    if known < compute_capability:
        return compile_to_ptx(source, known).encode()
    return _compile(source, "CUBIN", f"--gpu-architecture={cubin_target(known)}")


def cubin_target(compute_capability: int) -> str:
    suffix = "a" if compute_capability == HOPPER else ""  # for `wgmma`
    return f"sm_{compute_capability}{suffix}"


def assemble_for_gpu(ptx: str, compute_capability: int) -> bytes:
    """As `compile_for_gpu`, for a module of PTX, which gets two empty kernels beside its own.

    The driver assembles one module at a time, and nvJitLink drops `setmaxnreg`, which our widest kernels need. NVRTC
    does neither, but takes only C++. So the PTX goes in as inline assembly, which closes one kernel and opens another.
    """
    _, declarations = ptx.split(_LAST_HEADER_LINE)
    assembly = f"}} {declarations} .entry after_the_module() {{"
    source = f'extern "C" __global__ void before_the_module() {{ asm volatile(R"ptx({assembly})ptx"); }}'
    return compile_for_gpu(source, compute_capability)


@functools.cache
def compile_to_ptx(source: str, compute_capability: int, *options: str) -> str:
    return _compile(source, "PTX", f"--gpu-architecture=compute_{compute_capability}", *options).decode().rstrip("\0")


def version() -> tuple[int, ...]:
    return tuple(_nvrtc().nvrtcVersion()[1:])


def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # loads the library
    except (ImportError, RuntimeError) as error:
        raise NoDeviceError(
            f"compiling CUDA C++ kernels needs cuda-bindings and NVRTC ({error}): "
            "pip install 'qdequant[cuda13]', or [cuda12], or without a GPU [emulator]"
        ) from error
    return nvrtc


def _compile(source: str, product: str, *options: str) -> bytes:
    nvrtc, encoded = _nvrtc(), [option.encode() for option in (*_OPTIONS, *options)]
    key = f"{version()} {encoded} {source}"
    return disk_cache.remembered(key, lambda: _run(nvrtc, source, product, encoded))


def _run(nvrtc: Any, source: str, product: str, options: list[bytes]) -> bytes:
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"generated.cu", 0, [], [])

    def fetch(what: str) -> bytes:
        buffer = bytes(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError("NVRTC failed:\n" + fetch("ProgramLog").decode().rstrip("\0"))
        return fetch(product)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
