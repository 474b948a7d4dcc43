"""A model on disk, in one file or in shards: mapped, checked and indexed by tensor name."""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import numpy as np

from qdequant.device.host_bytes import Bytes, copy_bytes
from qdequant.files import shards
from qdequant.files.cursor import DIMENSIONS, bad_file
from qdequant.files.header import Entry, Header, UnknownType, is_within_limit, read_header
from qdequant.files.mapped_file import MappedFile
from qdequant.files.metadata import Metadata
from qdequant.tensor import Tensor

SLICE_VALUES = 2**22
"""What `Stored.slices` gives at a time: a multiple of every block size."""

_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."


class UnknownTensor(Tensor):
    """A tensor of a type that is not known. It describes itself, and any use of its bytes raises."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._name = entry.name

    @property
    def _packed(self) -> NoReturn:  # type: ignore[override]
        raise self._entry.unsupported()

    @property
    def qtype(self) -> UnknownType:  # type: ignore[override]
        return UnknownType(self._entry.type_id)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._entry.shape

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.qtype.name}, shape={self.shape}, in host memory)"


class Stored(NamedTuple):
    """A tensor's entry, and the tensor data of the file that holds it."""

    entry: Entry
    file_data: Bytes

    @property
    def data(self) -> Bytes:
        return self.file_data[self.entry.offset : self.entry.offset + self.entry.nbytes]

    def as_tensor(self) -> Tensor:
        entry = self.entry
        return (
            Tensor(self.data, entry.format.qtype, entry.shape, entry.name) if entry.is_known else UnknownTensor(entry)
        )

    def slices(self) -> Iterator[Bytes]:
        """Copies of consecutive runs of whole blocks, so that a pass over a model needs little memory."""
        format, data = self.entry.format, self.data
        step = format.bytes_of(SLICE_VALUES)
        for start in range(0, data.size, step):
            view = data[start : start + step]
            copy = np.empty_like(view)
            copy_bytes(view, copy)
            yield copy


@dataclass(frozen=True)
class StoredModel:
    path: str
    headers: list[Header]
    tensors: dict[str, Stored]

    @property
    def metadata(self) -> Metadata:
        return self.headers[0].metadata

    def find(self, name: str) -> Stored:
        if name not in self.tensors:
            raise KeyError(f"{self.path} has no tensor named {name!r}")
        return self.tensors[name]


def read_model(path: str | os.PathLike[str]) -> StoredModel:
    path = os.fsdecode(path)
    headers = shards.gather(_read_file(path), _read_file)
    first = headers[0]
    tensors: dict[str, Stored] = {}
    for header in headers:
        start = header.locate_data(header.alignment(first.alignment()))
        file_data = np.frombuffer(header.buffer, np.uint8)[start:]
        for entry in header.entries:
            if entry.name in tensors:
                raise bad_file(
                    header.path, f"tensor {entry.name!r} has a duplicate name: an earlier shard holds it too"
                )
            tensors[entry.name] = Stored(_with_original_shape(entry, header, first), file_data)
    return StoredModel(path, headers, tensors)


def _read_file(path: str) -> Header:
    with open(path, "rb", buffering=0, opener=_open_without_waiting) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise bad_file(path, "not a regular file: a pipe or a device cannot be memory-mapped")
        if not status.st_size:
            raise bad_file(path, "the file is empty")
        return read_header(path, MappedFile(path, file.fileno()))


def _open_without_waiting(path: str, flags: int) -> int:
    """Opening a named pipe would wait for a writer."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _with_original_shape(entry: Entry, own: Header, first: Header) -> Entry:
    """ComfyUI stores a tensor whose rows are not whole blocks as other rows that are, and notes the real shape."""
    key = _ORIGINAL_SHAPE + entry.name
    for header in (own, first):
        if key in header.metadata:
            shape = tuple(header.metadata.integers(key, DIMENSIONS.most))
            restored = entry._replace(shape=shape)
            if restored.values != entry.values or min(shape, default=0) < 0 or not is_within_limit(shape):
                raise bad_file(header.path, f"{key!r} must be a shape of {entry.values} values, found {shape}")
            return restored
    return entry
