"""Cuts a tensor into runs of whole rows, so that memory does not grow with it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from qdequant.device.host_bytes import Bytes
from qdequant.files import writer
from qdequant.files.imatrix import Floats
from qdequant.ops.quantize.faults import TensorPart
from qdequant.quantizer.plan import TensorPlan

_MOST_VALUES = 2**25
"""The most values in a slab. The device holds them in float32 twice: as they were, and as they are quantized."""


class Slab(NamedTuple):
    tensor: TensorPlan
    first_value: int
    shape: tuple[int, ...]
    importance: Floats | None

    @property
    def data(self) -> Bytes:
        bytes_of = self.tensor.source.format.bytes_of
        return self.tensor.data[bytes_of(self.first_value) : bytes_of(self.first_value + math.prod(self.shape))]

    @property
    def part(self) -> TensorPart:
        return TensorPart(repr(self.tensor.name), self.tensor.source.shape, self.first_value)


def slabs_of(tensor: TensorPlan) -> Iterator[Slab]:
    values, formats = tensor.source.values, (tensor.source.format, tensor.format)
    most = min(_MOST_VALUES, *(writer.SLAB_BYTES // format.block_bytes * format.block_values for format in formats))
    if tensor.is_copy or not tensor.wanted:
        yield from (Slab(tensor, start, (min(most, values - start),), None) for start in range(0, values, most))
    elif values:
        yield from _matrix_slabs(tensor, most)


def _matrix_slabs(tensor: TensorPlan, most_values: int) -> Iterator[Slab]:
    """Cuts a stack into slabs of whole matrices, or of rows of one matrix, since each has its own importance."""
    *stack, rows, columns = tensor.source.shape
    matrices, importance = math.prod(stack), tensor.importance()
    if importance is not None:
        importance = importance.take(range(matrices), axis=0, mode="wrap")  # a fourth axis repeats it
    step = max(most_values // columns, 1)
    if stack and step >= rows:
        for first in range(0, matrices, step // rows):
            count = min(step // rows, matrices - first)
            share = None if importance is None else importance[first : first + count]
            yield Slab(tensor, first * rows * columns, (count, rows, columns), share)
        return
    for matrix in range(matrices):
        share = None if importance is None else importance[matrix]
        for row in range(0, rows, step):
            yield Slab(tensor, (matrix * rows + row) * columns, (min(step, rows - row), columns), share)
