"""Random packed weights on the device."""

import math

import cupy

import qdequant
from benchmarks.timing import copies_past_l2, random_bytes
from qdequant.formats import Format


def packed_bytes(format: Format, shape: tuple[int, ...]) -> int:
    return format.bytes_of(math.prod(shape))


def rotated_bytes(format: Format, shape: tuple[int, ...], finite: bool = True) -> list[cupy.ndarray]:
    """Enough different tensors' bytes that taking them in turn defeats the L2."""
    nbytes = packed_bytes(format, shape)
    return [random_bytes(nbytes, finite) for _ in range(copies_past_l2(nbytes))]


def as_tensors(sources: list[cupy.ndarray], format: Format, shape: tuple[int, ...]) -> list[qdequant.Tensor]:
    return [qdequant.Tensor(source, format.qtype, shape) for source in sources]
