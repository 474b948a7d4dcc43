"""A model on disk, in one file or in shards: mapped, checked and indexed by tensor name."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import numpy as np

from qdequant.device.host_bytes import Bytes, copy_of
from qdequant.errors import FormatError
from qdequant.files import shards
from qdequant.files.alignment import alignment_of
from qdequant.files.cursor import DIMENSIONS, bad_file
from qdequant.files.extents import Section, find_misfits
from qdequant.files.header import Entry, Header, UnknownType, is_within_limit, read_header
from qdequant.files.hub import local_path
from qdequant.files.mapped_file import map_file, outlast_tick
from qdequant.files.metadata import Metadata
from qdequant.formats.description import QType
from qdequant.tensor import Tensor

SLICE_VALUES = 2**22
"""The number of values that `Stored.slices` gives at a time: a multiple of every block size."""

ORIGINAL_SHAPE = "comfy.gguf.orig_shape."


class UnreadableTensor(Tensor):
    """A tensor of an unknown type, or in a damaged file. It describes itself, and any use of its bytes raises."""

    def __init__(self, entry: Entry, damage: str | None) -> None:
        self._entry = entry
        self._damage = damage
        self._name = entry.name

    @property
    def _packed(self) -> NoReturn:  # type: ignore[override]
        raise FormatError(self._damage) if self._damage else self._entry.unsupported()

    @property
    def qtype(self) -> QType | UnknownType:  # type: ignore[override]
        return self._entry.format.qtype if self._entry.is_known else UnknownType(self._entry.type_id)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._entry.shape

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.qtype.name}, shape={self.shape}, in host memory)"


class Stored(NamedTuple):
    """A tensor's entry, and the tensor data of the file that holds it."""

    entry: Entry
    file_data: Bytes
    damage: str | None = None
    """Why nothing in that file can be trusted to lie at its offset."""
    origin: str | None = None
    """For a tensor that was made from one of the file's, that one's name."""

    @property
    def name_in_file(self) -> str:
        return self.origin or self.entry.name

    @property
    def data(self) -> Bytes:
        if self.damage:
            raise FormatError(self.damage)
        return self.file_data[self.entry.offset : self.entry.offset + self.entry.nbytes]

    def as_tensor(self) -> Tensor:
        entry = self.entry
        if self.damage or not entry.is_known:
            return UnreadableTensor(entry, self.damage)
        return Tensor(self.data, entry.format.qtype, entry.shape, entry.name)

    def slices(self) -> Iterator[Bytes]:
        """Copies of consecutive runs of whole blocks, so that a pass over a model needs little memory."""
        format, data = self.entry.format, self.data
        step = format.bytes_of(SLICE_VALUES)
        for start in range(0, data.size, step):
            yield copy_of(data[start : start + step])


@dataclass(frozen=True)
class StoredModel:
    path: str
    headers: list[Header]
    tensors: dict[str, Stored]
    damages: list[str]
    """What is wrong with each file whose tensors cannot be trusted."""

    @property
    def metadata(self) -> Metadata:
        return self.headers[0].metadata

    @property
    def listed_entries(self) -> list[Entry]:
        """The tensors' entries with the shapes that the headers list, which are all that ggml knows."""
        entries = (entry for header in self.headers for entry in header.entries)
        return [self.tensors[entry.name].entry._replace(shape=entry.shape) for entry in entries]

    def check_undamaged(self) -> None:
        if self.damages:
            raise FormatError(self.damages[0])

    def find(self, name: str) -> Stored:
        if name not in self.tensors:
            raise KeyError(f"{self.path} has no tensor named {name!r}")
        return self.tensors[name]


def read_model(path: str | os.PathLike[str]) -> StoredModel:
    path = local_path(path)
    headers = shards.gather(read_file(path), read_file)
    first = headers[0]
    alignment = alignment_of(first)
    sections = [Section(header, alignment_of(header, alignment)) for header in headers]
    misfits = find_misfits(sections)
    tensors: dict[str, Stored] = {}
    damages = []
    for section in sections:
        header = section.header
        file_data = np.frombuffer(header.buffer, np.uint8)[section.start :]
        damage = section.damage and f"{header.path}: damaged: {section.damage}"
        if damage:
            damages.append(damage)
        for entry in header.entries:
            if entry.name in tensors:
                raise bad_file(
                    header.path, f"tensor {entry.name!r} has a duplicate name: an earlier shard holds it too"
                )
            if entry.name in misfits:
                entry = entry._replace(nbytes=0, misfit=misfits[entry.name])
            tensors[entry.name] = Stored(_with_original_shape(entry, header, first), file_data, damage)
    outlast_tick(max(header.buffer.stamp.modified_ns for header in headers))
    return StoredModel(path, headers, tensors, damages)


def read_file(path: str) -> Header:
    return read_header(path, map_file(path))


def _with_original_shape(entry: Entry, own: Header, first: Header) -> Entry:
    """An entry with its real shape, which ComfyUI notes in a key when it lists a tensor as rows of whole blocks."""
    key = ORIGINAL_SHAPE + entry.name
    for header in (own, first):
        if key in header.metadata.fields:
            shape = tuple(header.metadata.integers(key, DIMENSIONS.most))
            restored = entry._replace(shape=shape)
            if restored.values != entry.values or min(shape, default=0) < 0 or not is_within_limit(shape):
                raise bad_file(header.path, f"{key!r} must be a shape of {entry.values} values, found {shape}")
            return restored
    return entry
