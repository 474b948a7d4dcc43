"""What a run's figures depend on."""

import contextlib
import importlib.metadata
import platform
import re
from pathlib import Path

import cupy

import qdequant
from benchmarks.ggml import version_in
from benchmarks.record import Record
from benchmarks.report import Options

_PACKAGES = ("cuda-bindings", "numpy", "gguf", "torch", "diffusers")


def new_record(options: Options) -> Record:
    """Today's record, with no tables yet."""
    return Record.of_today(hardware(), versions(options))


def hardware() -> dict[str, str]:
    properties = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
    return {"gpu": properties["name"].decode(), "cpu": _cpu_name()}


def versions(options: Options) -> dict[str, str]:
    found = {
        "qdequant": qdequant.__version__,
        "Python": platform.python_version(),
        "CUDA": _cuda_version(cupy.cuda.runtime.runtimeGetVersion()),
        "driver for CUDA": _cuda_version(cupy.cuda.runtime.driverGetVersion()),
        "CuPy": cupy.__version__,
    }
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    if options.ggml:
        found["ggml"] = version_in(options.ggml)
    return found


def _cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor()
