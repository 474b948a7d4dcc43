"""GGUF models on NVIDIA GPUs: bit-exact dequantizing for CuPy, packed products, a low-bit K/V cache and an engine."""

import importlib
import typing

from qdequant import _interrupt  # noqa: F401 (it acts on import)
from qdequant.device import array_module
from qdequant.errors import CacheFullError, Error, FormatError, NoDeviceError, PromptTooLongError, UnsupportedTypeError
from qdequant.files import GGUFFile, load, open
from qdequant.ops.dequantize import dequantize
from qdequant.ops.linear import linear
from qdequant.tensor import Tensor

if typing.TYPE_CHECKING:
    from qdequant.files.saving import save
    from qdequant.kvcache import KVCache, SequenceHandle
    from qdequant.models.completion import Completion, Delta
    from qdequant.models.model import Model
    from qdequant.models.request import Request
    from qdequant.ops.quantize import quantize

__version__ = "0.1.0"

__all__ = [
    "CacheFullError",
    "Completion",
    "Delta",
    "Error",
    "FormatError",
    "GGUFFile",
    "KVCache",
    "Model",
    "NoDeviceError",
    "PromptTooLongError",
    "Request",
    "SequenceHandle",
    "Tensor",
    "UnsupportedTypeError",
    "array_module",
    "dequantize",
    "linear",
    "load",
    "open",
    "quantize",
    "save",
]

_LATE = {
    "Completion": "models.completion",
    "Delta": "models.completion",
    "KVCache": "kvcache",
    "Model": "models.model",
    "Request": "models.request",
    "SequenceHandle": "kvcache",
    "quantize": "ops.quantize",
    "save": "files.saving",
}
"""The modules of what would slow the import, and what many programs never use."""


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not typing.TYPE_CHECKING:  # which would take any misspelled name for valid

    def __getattr__(name: str) -> object:
        if name not in _LATE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"qdequant.{_LATE[name]}"), name)
