"""How chunks of one length are dealt out to steps."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from qdequant.models.engine.shapes import MAX_HEAD_ROWS, Int8Steps, Shapes, StepShape, padded
from qdequant.sizes import ceil_div

Chunks = npt.NDArray[np.int32]
"""Token ids, as (chunks, context)."""


class ChunkStep(NamedTuple):
    """The same positions of all chunks of a batch."""

    num_chunks: int
    positions: range

    @property
    def rows(self) -> int:
        return self.num_chunks * len(self.positions)


def even_parts(total: int, most: int) -> Iterator[range]:
    """As few parts of at most that length as cover `range(total)`. They differ by one at most, so none is short."""
    count = ceil_div(total, most)
    return itertools.starmap(range, itertools.pairwise(total * part // count for part in range(count + 1)))


def spread(chunks: Chunks, most: int) -> Chunks:
    """At most so many, from all through the text."""
    count = min(most, len(chunks))
    return chunks[np.arange(count) * len(chunks) // count]


class ChunkSteps(Shapes):
    """The steps of a text. It lists only their shapes, so that no other kernels are compiled ahead.

    A pass has at most `most_chunks`, a batch `num_slots` of those, and a step `stride` positions of each.
    """

    def __init__(
        self, chunks: Chunks, most_chunks: int, num_slots: int, stride: int, has_experts: bool, int8: Int8Steps | None
    ) -> None:
        passes = even_parts(len(chunks), most_chunks)
        batch_sizes = {len(batch) for part in passes for batch in even_parts(len(part), num_slots)}
        self.batch_chunks, self.context, self._stride = max(batch_sizes), chunks.shape[1], stride
        super().__init__(self.batch_chunks, self.batch_chunks * stride, has_experts, int8=int8)
        self.shapes = {self.shape_of(step) for size in batch_sizes for step in self.of_batch(size)}
        self.row_sizes = sorted({shape.rows for shape in self.shapes})
        self.head_rows = padded(min(chunks.size // 2, MAX_HEAD_ROWS))
        self.head_sizes = [self.head_rows]

    def of_batch(self, num_chunks: int) -> list[ChunkStep]:
        return [ChunkStep(num_chunks, positions) for positions in even_parts(self.context, self._stride)]

    def shape_of(self, step: ChunkStep) -> StepShape:
        """Only its rows are padded. A graph's would have room for decoding rows too, which keep to float16."""
        shape = self.of_step(step.rows, 0, step.num_chunks, step.positions.start)
        allows_int8 = self._int8 is not None and step.rows >= self._int8.fewest_rows
        return shape._replace(decodes=0, prefills=step.num_chunks, allows_int8=allows_int8)

    def int8_steps(self) -> list[tuple[int, int | None]]:
        return sorted({(shape.rows, shape.exact_rows) for shape in self.shapes if shape.allows_int8})
