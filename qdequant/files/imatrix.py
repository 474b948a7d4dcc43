"""llama.cpp's importance matrices: for each weight, the mean square of the activations that meet each column.

That of a large mixture of experts takes gigabytes, so entries are read when they are asked for.
"""

import math
import os
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from qdequant.device.host_bytes import Bytes, copy_of
from qdequant.files.cursor import TENSORS, U32, Cursor, bad_file
from qdequant.files.header import MAGIC
from qdequant.files.mapped_file import MappedFile, map_file
from qdequant.files.model import StoredModel, read_model
from qdequant.files.saving import save
from qdequant.files.signatures import SIGNATURE_BYTES, recognize

Floats = npt.NDArray[np.float32]

_SUMS, _COUNTS = ".in_sum2", ".counts"
_DATASETS, _CHUNKS = "imatrix.datasets", "imatrix.chunk_count"
_I32 = struct.Struct("<i")
_FLOAT_BYTES = 4


@dataclass(frozen=True)
class Sums:
    """A tensor's entry."""

    data: Bytes
    counts: Floats
    """How many activations were summed: one number, or one for each expert."""

    @classmethod
    def of(cls, squares: Floats, counts: npt.NDArray[Any]) -> "Sums":
        return cls(squares.reshape(-1).view(np.uint8), counts.astype(np.float32))

    @property
    def squares(self) -> Floats:
        """A row for each count."""
        return _floats(self.data).reshape(self.counts.size, -1)

    def __add__(self, other: "Sums") -> "Sums":
        return Sums.of(self.squares + other.squares, self.counts + other.counts)

    def means(self) -> Floats:
        """With zeros where a count is zero."""
        squares, counts = self.squares, self.counts[:, None]
        means: Floats = np.divide(squares, counts, out=np.zeros_like(squares), where=counts > 0)
        return means

    def importance(self) -> Floats:
        """An expert without data weighs all columns alike."""
        means = self.means()
        means[~means.any(axis=1)] = 1
        return means


@dataclass(frozen=True)
class Imatrix:
    path: str
    entries: dict[str, Sums]
    dataset: str | None
    chunks: int
    is_legacy: bool = False

    def importance(self, name: str) -> Floats:
        """A tensor's entry, flat, with each expert's columns in turn."""
        return self._checked(name).importance().reshape(-1)

    def has_data(self, name: str) -> bool:
        """Whether a tensor has an entry, and that holds more than zeros."""
        return name in self.entries and bool(self._checked(name).means().any())

    def experts_without_data(self, name: str, columns: int) -> int:
        """How many of a tensor's experts have only zeros, or were reached by no token."""
        means = self._checked(name).means().reshape(-1, columns)
        are_blank = ~means.any(axis=1)
        if self.is_legacy and (means != 1).any():  # that form has no counts, and gives such an expert ones
            are_blank |= (means == 1).all(axis=1)
        return int(are_blank.sum())

    def _checked(self, name: str) -> Sums:
        squares, counts = self.entries[name].squares, self.entries[name].counts
        for values in (squares, counts):
            if not (is_sound := np.isfinite(values) & (values >= 0)).all():
                found = values[~is_sound][0]
                raise bad_file(self.path, f"the entry for {name!r} must be finite and not negative, found {found}")
        return Sums.of(squares, counts)


def write_imatrix(path: str, imatrix: Imatrix, context: int) -> None:
    """In the GGUF form."""
    tensors: dict[str, Floats] = {}
    for name, sums in sorted(imatrix.entries.items()):
        stack = () if sums.counts.size == 1 else sums.counts.shape
        tensors[name + _SUMS] = sums.squares.reshape(*stack, -1)
        tensors[name + _COUNTS] = sums.counts.reshape(*stack, 1)
    keys = {_DATASETS: [os.fsencode(imatrix.dataset or "")], _CHUNKS: imatrix.chunks, "imatrix.chunk_size": context}
    save(path, tensors, {"general.type": "imatrix", **keys})


def read_imatrix(path: str) -> Imatrix:
    """Reads an importance matrix in either form, whatever its name: llama-imatrix writes GGUF under `.dat` too."""
    buffer = map_file(path)
    return _from_gguf(read_model(path)) if buffer[: len(MAGIC)] == MAGIC else _from_legacy(path, buffer)


def _from_gguf(model: StoredModel) -> Imatrix:
    names = [name.rpartition(".")[0] for name in model.tensors if name.endswith((_SUMS, _COUNTS))]
    if not names:
        raise bad_file(model.path, f"not an importance matrix: expected tensors named *{_SUMS}, found none")
    entries = {name: _pair(model, name) for name in dict.fromkeys(names)}
    datasets = model.metadata.get(_DATASETS)
    dataset = str(datasets[0]) if isinstance(datasets, list) and datasets else None
    return Imatrix(model.path, entries, dataset, model.metadata.integer(_CHUNKS) or 0)


def _pair(model: StoredModel, name: str) -> Sums:
    for part in (name + _SUMS, name + _COUNTS):
        if part not in model.tensors:
            raise bad_file(model.path, f"the importance matrix lacks the tensor {part!r}")
        if (found := model.tensors[part].entry.type_name) != "F32":
            raise bad_file(model.path, f"tensor {part!r} must be F32, found {found}")
    sums, counts = model.tensors[name + _SUMS], model.tensors[name + _COUNTS]
    if not sums.entry.values or counts.entry.values != math.prod(sums.entry.shape[:-1]):
        found = f"{counts.entry.values} for the shape {sums.entry.shape}"
        raise bad_file(model.path, f"the entry for {name!r} must have a count for each row of sums, found {found}")
    return Sums(sums.data, _floats(counts.data))


def _from_legacy(path: str, buffer: MappedFile) -> Imatrix:
    """Reads the `.dat` form: a count; each entry's name, calls and floats; and mostly the chunks and the dataset."""
    cursor, content, entries = Cursor(path, buffer), np.frombuffer(buffer, np.uint8), {}
    if not 0 < (count := cursor.integer(U32)) <= TENSORS.most:
        cause = recognize(buffer[:SIGNATURE_BYTES]) or f"expected GGUF or a count of entries, found {buffer[:4]!r}"
        raise bad_file(path, f"not an importance matrix: {cause}")
    for number in range(1, count + 1):
        cursor.subject = f"entry {number} of {count}"
        name, calls = _text(cursor), cursor.integer(_I32)
        start = cursor.skip(_FLOAT_BYTES * cursor.integer(U32))
        if start == cursor.position:
            raise cursor.error("has no values")
        entries[name] = Sums(content[start : cursor.position], np.array([max(calls, 1)], np.float32))
    if cursor.position == len(buffer):
        return Imatrix(path, entries, None, 0, is_legacy=True)
    cursor.subject = "the name of the dataset"
    chunks = cursor.integer(_I32)
    return Imatrix(path, entries, _text(cursor), chunks, is_legacy=True)


def _text(cursor: Cursor) -> str:
    return cursor.take(cursor.integer(U32)).decode(errors="replace")


def _floats(data: Bytes) -> Floats:
    return copy_of(data).view(np.float32)
