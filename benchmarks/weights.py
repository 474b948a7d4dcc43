"""Random packed weights on the device."""

import functools
import math

import cupy

import qdequant
from benchmarks.timing import copies_past_l2, random_bytes
from qdequant.formats import Format

_ALIGNMENT = 512  # of an allocation of CuPy's
_NOISE_BYTES = 32 << 20


def packed_bytes(format: Format, shape: tuple[int, ...]) -> int:
    return format.bytes_of(math.prod(shape))


def rotated_bytes(format: Format, shape: tuple[int, ...], finite: bool = True) -> list[cupy.ndarray]:
    """Enough different tensors' bytes that taking them in turn defeats the L2."""
    nbytes = packed_bytes(format, shape)
    return [random_bytes(nbytes, finite) for _ in range(copies_past_l2(nbytes))]


def many_copies(nbytes: int, copies: int) -> list[cupy.ndarray]:
    """Cut from one array that repeats some noise, since drawing thousands one by one takes seconds."""
    stride = math.ceil(nbytes / _ALIGNMENT) * _ALIGNMENT
    whole = cupy.tile(_noise(), math.ceil(copies * stride / _NOISE_BYTES)).view(cupy.uint8)
    return [whole[start : start + nbytes] for start in range(0, copies * stride, stride)]


@functools.cache
def _noise() -> cupy.ndarray:
    return random_bytes(_NOISE_BYTES).view(cupy.uint64)


def as_tensors(sources: list[cupy.ndarray], format: Format, shape: tuple[int, ...]) -> list[qdequant.Tensor]:
    return [qdequant.Tensor(source, format.qtype, shape) for source in sources]
