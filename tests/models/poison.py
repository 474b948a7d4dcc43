"""Scratch that shows when a kernel reads what nothing has written."""

import math

import numpy as np

from qdequant.device.memory import scratch_from
from tests.support import to_device


def poisoned_scratch():
    """A context, or a decorator, in which scratch has all bits set. That is a NaN in every float type."""

    def allocate(shape, dtype):
        return to_device(
            np.full(math.prod(shape) * np.dtype(dtype).itemsize, 0xFF, np.uint8).view(dtype).reshape(shape)
        )

    return scratch_from(allocate)
