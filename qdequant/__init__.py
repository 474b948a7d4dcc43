"""GGUF weights and a low-bit K/V cache for CuPy: bit-exact, at the speed of memory."""

from qdequant import _interrupt  # noqa: F401 (it acts on import)
from qdequant.device import array_module
from qdequant.errors import CacheFullError, Error, FormatError, NoDeviceError, UnsupportedTypeError
from qdequant.files import GGUFFile, load, open
from qdequant.kvcache import KVCache, SequenceHandle
from qdequant.ops.dequantize import dequantize
from qdequant.ops.linear import linear
from qdequant.tensor import Tensor

__version__ = "0.1.0"

__all__ = [
    "CacheFullError",
    "Error",
    "FormatError",
    "GGUFFile",
    "KVCache",
    "NoDeviceError",
    "SequenceHandle",
    "Tensor",
    "UnsupportedTypeError",
    "array_module",
    "dequantize",
    "linear",
    "load",
    "open",
]
