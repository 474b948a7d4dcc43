"""Takes a model's tensors from its file: checks each, and then uploads all at once."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from qdequant.device import Array, Backend
from qdequant.device.host_bytes import Bytes, copy_of
from qdequant.dtypes import FLOAT_QTYPES, float_name
from qdequant.errors import FormatError
from qdequant.files.adapter import Adapter
from qdequant.files.loading import upload
from qdequant.files.model import StoredModel
from qdequant.formats import find_format, reference
from qdequant.models.checkpoint.adaptation import Adaptation
from qdequant.tensor.layout import Layout, layout_of
from qdequant.tensor.packed import BYTE, PackedData

Floats = npt.NDArray[np.float32]
Shape = tuple[int | None, ...]
"""None stands for any size."""


@dataclass(eq=False)
class Resident:
    """An array on the device, once the weights are uploaded."""

    array: Array = None


@dataclass(eq=False)
class Matrix:
    layout: Layout
    data: Resident

    @property
    def packed(self) -> PackedData:
        return PackedData(self.data.array, self.layout)


_Pending = tuple[Resident, list[Bytes], np.dtype[Any]]


class Weights:
    def __init__(self, model: StoredModel, adapter: Adapter | None = None) -> None:
        """The `adapter` must be `fitted` to the model."""
        model.check_undamaged()
        self.adaptation, self.taken = Adaptation(adapter), set[str]()
        self._model, self._untaken = model, dict.fromkeys(model.tensors)
        self._pending: list[_Pending] = []
        self._tables: dict[str, Resident] = {}
        self._matrices: set[Resident] = set()
        self._for_host: list[_Pending] = []

    def __contains__(self, name: str) -> bool:
        return name in self._model.tensors

    def take(self, name: str, shape: Shape) -> PackedData:
        """The tensor's packed bytes on the host. Leading axes of one count for nothing, as in ggml."""
        if name not in self:
            raise FormatError(f"the model lacks the tensor {name}")
        stored = self._model.tensors[name]
        found = (1,) * len(shape) + stored.entry.shape
        extra, found = found[: -len(shape)], found[-len(shape) :]
        if math.prod(extra) != 1 or 0 in found or any(n not in (None, m) for n, m in zip(shape, found, strict=True)):
            expected = " x ".join("any" if size is None else str(size) for size in shape)
            raise FormatError(f"{name} must have the shape {expected}, found {stored.entry.shape}")
        layout = layout_of(stored.entry.format, found, stored.entry.nbytes)
        if layout.is_flat:
            raise NotImplementedError(f"the rows of {name} must be whole {layout.format.name} blocks, found {found}")
        self._untaken.pop(name, None)
        self.taken.add(name)
        return PackedData(stored.data, layout)

    def values(self, name: str, shape: Shape) -> Floats:
        data, layout = self.take(name, shape)
        return self.adaptation.of_vector(name, reference.dequantize(copy_of(data), layout.format).reshape(layout.shape))

    def matrix(self, name: str, shape: Shape) -> Matrix:
        return self.stacked([self.take(name, shape)])

    def table(self, name: str, shape: Shape) -> Matrix:
        """A matrix whose rows are only looked up, so that it may stay on the host."""
        self._tables[name] = (table := self.matrix(name, shape)).data
        return table

    def stacked(self, parts: Sequence[PackedData]) -> Matrix:
        """Matrices of one type and width as one, with their rows in turn."""
        first = parts[0].layout
        shape = (sum(part.layout.shape[0] for part in parts), *first.shape[1:])
        layout = layout_of(first.format, shape, sum(part.layout.nbytes for part in parts))
        self._matrices.add(resident := self._keep([part.data for part in parts], BYTE))
        return Matrix(layout, resident)

    def vector(self, name: str, shape: Shape) -> Resident:
        """The tensor as flat float32."""
        return self.keep(self.values(name, shape))

    def keep(self, values: npt.NDArray[Any]) -> Resident:
        return self._keep([values.reshape(-1).view(BYTE)], values.dtype)

    def matrix_of(self, values: npt.NDArray[Any]) -> Matrix:
        """Floats that are not the file's."""
        layout = layout_of(find_format(FLOAT_QTYPES[float_name(values.dtype)]), values.shape, values.nbytes)
        return Matrix(layout, self._keep([np.ravel(values).view(BYTE)], BYTE))

    def lengthened(self, matrix: Matrix, rows: int) -> Matrix:
        """A matrix of these weights with its last row repeated, up to so many rows. The two share their memory."""
        layout, (_, pieces, _) = matrix.layout, self._pending_of(matrix.data)
        own_rows, columns = layout.shape
        row_bytes = layout.nbytes // own_rows
        pieces.append(np.tile(copy_of(pieces[-1][-row_bytes:]), rows - own_rows))
        return Matrix(layout_of(layout.format, (rows, columns), rows * row_bytes), matrix.data)

    def leave(self, prefix: str) -> None:
        """Lets the tensors whose names begin so go unused."""
        self._untaken = {name: None for name in self._untaken if not name.startswith(prefix)}

    def refuse_untaken(self, architecture: str, ignored: tuple[str, ...]) -> None:
        """`ignored` has the beginnings of the names that may be left."""
        for name in self._untaken:
            if not name.startswith(ignored):
                raise NotImplementedError(f"the tensor {name} has no part in {architecture} as it is implemented")

    @property
    def nbytes(self) -> int:
        """What the upload will take on the device."""
        return _bytes_of(self._pending)

    @property
    def table_bytes(self) -> dict[str, int]:
        """The size of each table, by its name. Ask before any is kept on the host."""
        return {name: _bytes_of([self._pending_of(table)]) for name, table in self._tables.items()}

    def keep_on_host(self, tables: Container[str]) -> None:
        self._for_host += [self._withdraw(table) for name, table in self._tables.items() if name in tables]

    def withhold_matrices(self) -> dict[Resident, list[Bytes]]:
        """Leaves those that would go to the GPU out of the upload, and gives each one's pieces."""
        withheld = {resident: pieces for resident, pieces, _ in self._pending if resident in self._matrices}
        self._pending = [pending for pending in self._pending if pending[0] not in withheld]
        return withheld

    def interleave_on_host(self, stacks: Sequence[Matrix], sizes: Sequence[int]) -> Resident:
        """Keeps those stacks in one array on the host instead: the first matrix of each, then the second, and so on.

        Each matrix is padded to its one of `sizes`.
        """
        by_stack = [np.split(self._withdraw(stack.data)[1][0], stack.layout.shape[0]) for stack in stacks]
        paddings = [np.zeros(size - matrices[0].size, BYTE) for matrices, size in zip(by_stack, sizes, strict=True)]
        pairs = (pair for matrices in zip(*by_stack, strict=True) for pair in zip(matrices, paddings, strict=True))
        self._for_host.append((resident := Resident(), [piece for pair in pairs for piece in pair if piece.size], BYTE))
        return resident

    @property
    def host_bytes(self) -> int:
        """What the upload will pin."""
        return _bytes_of(self._for_host)

    def upload(self, backend: Backend, progress: bool) -> None:
        for pending, to_host in (self._for_host, True), (self._pending, False):
            arrays = (
                upload(backend, self._model, [pieces for _, pieces, _ in pending], progress, to_host) if pending else []
            )
            for (resident, _, dtype), array in zip(pending, arrays, strict=True):
                resident.array = array.view(dtype)
            pending.clear()

    def _pending_of(self, resident: Resident) -> _Pending:
        return next(pending for pending in reversed(self._pending) if pending[0] is resident)

    def _withdraw(self, resident: Resident) -> _Pending:
        found = self._pending_of(resident)
        self._pending = [pending for pending in self._pending if pending is not found]
        return found

    def _keep(self, pieces: list[Bytes], dtype: np.dtype[Any]) -> Resident:
        self._pending.append((resident := Resident(), pieces, dtype))
        return resident


def _bytes_of(pending: Sequence[_Pending]) -> int:
    return sum(piece.size for _, pieces, _ in pending for piece in pieces)
