"""llama.cpp's importance matrices: for each weight, the mean square of the activations that meet each column.

That of a large mixture of experts takes gigabytes, so entries are read when they are asked for.
"""

import math
import struct
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from qdequant.device.host_bytes import Bytes, copy_of
from qdequant.files.cursor import TENSORS, U32, Cursor, bad_file
from qdequant.files.header import MAGIC
from qdequant.files.mapped_file import MappedFile, map_file
from qdequant.files.model import StoredModel, read_model
from qdequant.files.signatures import SIGNATURE_BYTES, recognize

Floats = npt.NDArray[np.float32]

_SUMS, _COUNTS = ".in_sum2", ".counts"
_I32 = struct.Struct("<i")
_FLOAT_BYTES = 4


class _Sums(NamedTuple):
    data: Bytes
    counts: Floats
    """How many activations were summed: one number, or one for each expert."""


@dataclass(frozen=True)
class Imatrix:
    path: str
    entries: dict[str, _Sums]
    dataset: str | None
    chunks: int
    is_legacy: bool

    def importance(self, name: str) -> Floats:
        """A tensor's entry, flat, with each expert's columns in turn. An expert without data weighs all alike."""
        means = self._means(name)
        means[~means.any(axis=1)] = 1
        return means.reshape(-1)

    def has_data(self, name: str) -> bool:
        """Whether a tensor has an entry, and that holds more than zeros."""
        return name in self.entries and bool(self._means(name).any())

    def experts_without_data(self, name: str, columns: int) -> int:
        """How many of a tensor's experts have only zeros, or were reached by no token."""
        means = self._means(name).reshape(-1, columns)
        are_blank = ~means.any(axis=1)
        if self.is_legacy and (means != 1).any():  # that form has no counts, and gives such an expert ones
            are_blank |= (means == 1).all(axis=1)
        return int(are_blank.sum())

    def _means(self, name: str) -> Floats:
        """A row of mean squares for each of an entry's counts, with zeros where that count is zero."""
        data, counts = self.entries[name]
        sums = _floats(data).reshape(counts.size, -1)
        for values in (sums, counts):
            if not (is_sound := np.isfinite(values) & (values >= 0)).all():
                found = values[~is_sound][0]
                raise bad_file(self.path, f"the entry for {name!r} must be finite and not negative, found {found}")
        means: Floats = np.divide(sums, counts[:, None], out=np.zeros_like(sums), where=counts[:, None] > 0)
        return means


def read_imatrix(path: str) -> Imatrix:
    """Reads an importance matrix in either form, whatever its name: llama-imatrix writes GGUF under `.dat` too."""
    buffer = map_file(path)
    return _from_gguf(read_model(path)) if buffer[: len(MAGIC)] == MAGIC else _from_legacy(path, buffer)


def _from_gguf(model: StoredModel) -> Imatrix:
    names = [name.rpartition(".")[0] for name in model.tensors if name.endswith((_SUMS, _COUNTS))]
    if not names:
        raise bad_file(model.path, f"not an importance matrix: expected tensors named *{_SUMS}, found none")
    entries = {name: _pair(model, name) for name in dict.fromkeys(names)}
    datasets = model.metadata.get("imatrix.datasets")
    dataset = str(datasets[0]) if isinstance(datasets, list) and datasets else None
    return Imatrix(model.path, entries, dataset, model.metadata.integer("imatrix.chunk_count") or 0, is_legacy=False)


def _pair(model: StoredModel, name: str) -> _Sums:
    for part in (name + _SUMS, name + _COUNTS):
        if part not in model.tensors:
            raise bad_file(model.path, f"the importance matrix lacks the tensor {part!r}")
        if (found := model.tensors[part].entry.type_name) != "F32":
            raise bad_file(model.path, f"tensor {part!r} must be F32, found {found}")
    sums, counts = model.tensors[name + _SUMS], model.tensors[name + _COUNTS]
    if not sums.entry.values or counts.entry.values != math.prod(sums.entry.shape[:-1]):
        found = f"{counts.entry.values} for the shape {sums.entry.shape}"
        raise bad_file(model.path, f"the entry for {name!r} must have a count for each row of sums, found {found}")
    return _Sums(sums.data, _floats(counts.data))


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
        entries[name] = _Sums(content[start : cursor.position], np.array([max(calls, 1)], np.float32))
    if cursor.position == len(buffer):
        return Imatrix(path, entries, None, 0, is_legacy=True)
    cursor.subject = "the name of the dataset"
    chunks = cursor.integer(_I32)
    return Imatrix(path, entries, _text(cursor), chunks, is_legacy=True)


def _text(cursor: Cursor) -> str:
    return cursor.take(cursor.integer(U32)).decode(errors="replace")


def _floats(data: Bytes) -> Floats:
    return copy_of(data).view(np.float32)
