"""Packed weights as ordinary PyTorch tensors. The import registers `torch.ops.qdequant.dequantize` and `linear`."""

from qdequant.torch import intercepts  # noqa: F401 (it acts on import)
from qdequant.torch.modules import load_state_dict, pack, unpack
from qdequant.torch.packed import Packed
from qdequant.torch.precision import set_precision

__all__ = ["Packed", "load_state_dict", "pack", "set_precision", "unpack"]
