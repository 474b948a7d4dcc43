"""Brings a model's matrices to the GPU as its products meet them, while the GPU still works on the stage before.

host   launch stage 1 │ upload, launch stage 2 │ wait │ upload, launch stage 3 │ wait │
GPU        stage 1                                    │ stage 2                       │ stage 3
"""

import collections
from collections.abc import Callable, Mapping
from typing import NamedTuple

from qdequant.device import Array, Backend
from qdequant.files.loading import upload
from qdequant.files.model import StoredModel
from qdequant.models.checkpoint.weights import Matrix, Resident, Weights
from qdequant.tensor.layout import Layout, layout_of


class Location(NamedTuple):
    """Where a tensor lies on the GPU. Several may be stacked in one array."""

    resident: Resident
    offset: int
    layout: Layout


class StreamedMatrices:
    def __init__(self, backend: Backend, stored: StoredModel, weights: Weights) -> None:
        """It takes the matrices out of `weights`, which then uploads only the rest."""
        self._backend, self._stored, self._on_host = backend, stored, weights.withhold_matrices()
        self._stream = backend.driver.new_stream()
        self.loaded: dict[str, Location] = {}
        self._in_use: list[Array] = []
        """The last stage's arrays. Our stream knows nothing of its kernels, and would write over them if freed."""
        self._wait_for_last_stage: Callable[[], None] = lambda: None

    def most_bytes(self, joined_share: float) -> int:
        """What a whole layer's take, or that share of all layers', and one more matrix such as a probe's copy."""
        layers = collections.Counter[str]()
        for name, tensor in self._stored.tensors.items():
            if name.startswith("blk."):
                layers[name.split(".")[1]] += tensor.entry.nbytes
        largest = max(sum(piece.size for piece in pieces) for pieces in self._on_host.values())
        return largest + max(largest, max(layers.values()) + int(joined_share * layers.total()))

    def load(self, matrix: Matrix, parts: Mapping[str, int]) -> None:
        """`parts` has the tensors in that matrix, with their rows."""
        if matrix.data.array is not None:
            return
        with self._backend.driver.scope(self._stream):
            [matrix.data.array] = upload(self._backend, self._stored, [self._on_host[matrix.data]], progress=False)
            self._backend.driver.synchronize()
        (*stack, all_rows, columns), offset = matrix.layout.shape, 0
        for name, rows in parts.items():
            layout = layout_of(matrix.layout.format, (*stack, rows, columns), matrix.layout.nbytes // all_rows * rows)
            self.loaded[name] = Location(matrix.data, offset, layout)
            offset += layout.nbytes

    def end_stage(self) -> None:
        """Waits for the stage before this one, and frees its matrices."""
        self._wait_for_last_stage()
        self._in_use = [location.resident.array for location in self.loaded.values()]
        self._wait_for_last_stage = self._backend.driver.record()
        for location in self.loaded.values():
            location.resident.array = None
        self.loaded.clear()

    def free_all(self) -> None:
        """Waits until the GPU is done with them."""
        self.end_stage()
        self.end_stage()
