"""Packed weights as ordinary PyTorch tensors. The import registers `torch.ops.qdequant.dequantize` and `linear`."""

import importlib
import typing

from qdequant.torch import intercepts, reordered  # noqa: F401 (they act on import)
from qdequant.torch.modules import load_state_dict, pack, unpack
from qdequant.torch.packed import Packed
from qdequant.torch.precision import set_precision

if typing.TYPE_CHECKING:
    from qdequant.torch.hf.adapter import save_adapter
    from qdequant.torch.hf.loader import load_model

__all__ = ["Packed", "load_model", "load_state_dict", "pack", "save_adapter", "set_precision", "unpack"]

_LATE = {"load_model": "hf.loader", "save_adapter": "hf.adapter"}
"""The modules that would slow the import."""


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not typing.TYPE_CHECKING:  # which would take any misspelled name for valid

    def __getattr__(name: str) -> object:
        if name not in _LATE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LATE[name]}"), name)
