"""Runs PTX on the CPU, vectorized over threads with NumPy.

`parser` splits the text, `kernel` decodes an entry with the decoders in `instructions` and links it into
basic blocks, and `scheduler` runs those over each batch of thread blocks that `grid` starts.
"""

from .errors import EmulatorError
from .module import Module

__all__ = ["EmulatorError", "Module"]
