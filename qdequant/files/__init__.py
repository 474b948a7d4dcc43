"""GGUF files: reading them, putting them on the device, and writing them, as GGUF or as safetensors."""

from qdequant.files.gguf_file import GGUFFile, open
from qdequant.files.loading import load

__all__ = ["GGUFFile", "load", "open"]
