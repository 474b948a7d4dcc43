"""Random weights with the values that the CPU reference gives them."""

import math

import numpy as np
from hypothesis import strategies as st

from qdequant.dtypes import FLOAT_NAMES, float_type
from qdequant.formats import FORMATS, reference
from tests.support import POISON, assert_same_bits, to_device, to_host

GRID_FORMATS = [format for format in FORMATS if format.name.startswith(("IQ1", "IQ2", "IQ3"))]
dtypes = st.sampled_from(FLOAT_NAMES).map(float_type)
seeds = st.integers(0, 2**32 - 1)


def random_weights(format, shape, seed=0):
    """Any bytes, and their values. Rows that do not fill their last block are padded."""
    blocks = -(-shape[-1] // format.block_values)
    data = reference.random_blocks(format, math.prod(shape[:-1]) * blocks, np.random.default_rng(seed))
    values = reference.dequantize(data, format).reshape(*shape[:-1], blocks * format.block_values)
    return data, values[..., : shape[-1]]


def tame_weights(format, shape, seed=0, smallest=2**-8, largest=2**8):
    """Like `random_weights`, from blocks whose largest value lies between the bounds."""
    rng = np.random.default_rng(seed)
    pool = reference.random_blocks(format, 2**18 // format.block_bytes, rng).reshape(-1, format.block_bytes)
    if format.name in ("I32", "I64"):
        pool[:, 1:] = 0
    peaks = np.abs(reference.dequantize(pool, format)).reshape(len(pool), -1).max(axis=1)
    pool = pool[(peaks >= smallest) & (peaks <= largest)]
    blocks = -(-shape[-1] // format.block_values)
    data = pool[rng.integers(0, len(pool), math.prod(shape[:-1]) * blocks)].reshape(-1)
    values = reference.dequantize(data, format).reshape(*shape[:-1], blocks * format.block_values)
    return data, values[..., : shape[-1]].astype(np.float64)


def at_offset(data, offset):
    """A device copy that starts `offset` bytes past an aligned address, and ends with its allocation."""
    return to_device(np.concatenate([np.full(offset, POISON, np.uint8), data]))[offset:]


class FencedOutput:
    """A poisoned output, `offset` values past an aligned address, between bytes that must stay as they are."""

    FENCE = 64

    def __init__(self, shape, dtype, offset=0):
        itemsize = np.dtype(dtype).itemsize
        self._start = self.FENCE + offset * itemsize
        self._stop = self._start + math.prod(shape) * itemsize
        self._bytes = to_device(np.full(self._stop + self.FENCE, POISON, np.uint8))
        self.array = self._bytes[self._start : self._stop].view(dtype).reshape(shape)

    def read(self):
        everything = to_host(self._bytes)
        assert (everything[: self._start] == POISON).all()
        assert (everything[self._stop :] == POISON).all()
        return to_host(self.array)


def assert_exact(found, reference):
    """What `dequantize` promises: the float32 `reference`, rounded once to the dtype of `found`."""
    with np.errstate(all="ignore"):
        rounded = np.array(reference).astype(found.dtype)
    assert_same_bits(found, rounded, any_nan=True)
