"""The header of one GGUF file: its metadata, and where each tensor lies."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from gguf import GGMLQuantizationType

from qdequant.errors import UnsupportedTypeError
from qdequant.files.cursor import DIMENSIONS, KEYS, TENSORS, U32, U64, VALUES, Cursor, bad_file
from qdequant.files.mapped_file import MappedFile
from qdequant.files.metadata import Metadata
from qdequant.files.signatures import SIGNATURE_BYTES, identify
from qdequant.formats import FORMATS_BY_ID, Format
from qdequant.formats.description import ForkType

MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_PROBE_BYTES = 2**16
_REDEFINED_IDS = (ForkType.MXFP4_OLLAMA, GGMLQuantizationType.Q8_1)  # gguf-py still has an older Q8_1


class UnknownType(int):
    """A type's id, which has a `name` as the known ones do."""

    @property
    def name(self) -> str:
        return f"unknown({self})"


class Entry(NamedTuple):
    """One tensor, as the header describes it."""

    name: str
    type_id: int
    shape: tuple[int, ...]
    """The tensor's shape in NumPy's order, the reverse of GGUF's."""
    offset: int
    """The tensor's position, in bytes from the start of the file's tensor data."""
    nbytes: int
    """The tensor's size, or 0 if its type is unknown."""
    misfit: str | None = None
    """Why the tensor is not of the type that its id stands for, which makes its type unknown."""

    @property
    def is_known(self) -> bool:
        return self.misfit is None and self.type_id in FORMATS_BY_ID

    @property
    def format(self) -> Format:
        if not self.is_known:
            raise self.unsupported()
        return FORMATS_BY_ID[self.type_id]

    @property
    def type_name(self) -> str:
        return self.format.name if self.is_known else UnknownType(self.type_id).name

    @property
    def values(self) -> int:
        return math.prod(self.shape)

    def unsupported(self) -> UnsupportedTypeError:
        return UnsupportedTypeError(self.misfit or f"tensor {self.name!r} has the unknown ggml type id {self.type_id}")


@dataclass
class Header:
    path: str
    buffer: MappedFile
    version: int
    metadata: Metadata
    entries: list[Entry]
    end: int

    @property
    def file_bytes(self) -> int:
        return len(self.buffer)

    def is_blank(self, start: int, stop: int) -> bool:
        """Whether these bytes are zero, as padding is. Of a long run only the ends are read."""
        ends = self.buffer[start : min(stop, start + _PROBE_BYTES)], self.buffer[max(start, stop - _PROBE_BYTES) : stop]
        return all(end.count(0) == len(end) for end in ends)


def may_be_reused(type_id: int) -> bool:
    """Whether a fork may mean another type by this id: forks take the ids that are retired, or free at the time."""
    return type_id > GGMLQuantizationType.BF16 or type_id in _REDEFINED_IDS


def read_header(path: str, buffer: MappedFile) -> Header:
    if not MAGIC.startswith(buffer[: len(MAGIC)]):
        raise bad_file(path, f"not a readable GGUF file: {identify(buffer[:SIGNATURE_BYTES])}")
    cursor = Cursor(path, buffer)
    cursor.skip(len(MAGIC))
    version = _read_version(cursor)
    tensor_count = cursor.check(TENSORS, cursor.integer(U64))
    metadata = Metadata(cursor, cursor.check(KEYS, cursor.integer(U64)))
    entries: dict[str, Entry] = {}
    for _ in range(tensor_count):
        name = cursor.name("tensor")
        if name in entries:
            raise cursor.error("has a duplicate name")
        entries[name] = _read_entry(cursor, name)
    return Header(path, buffer, version, metadata, list(entries.values()), cursor.position)


def _read_version(cursor: Cursor) -> int:
    version = cursor.integer(U32)
    if version and version % 2**24 == 0:
        raise bad_file(cursor.path, "the file is big-endian, and only little-endian files can be read")
    if version not in _VERSIONS:
        raise bad_file(cursor.path, f"expected GGUF version 2 or 3, found version {version}")
    return version


def _read_entry(cursor: Cursor, name: str) -> Entry:
    rank = cursor.check(DIMENSIONS, cursor.integer(U32))
    *axes, type_id, offset = cursor.unpack(f"<{rank}QIQ")
    shape = tuple(axes[::-1])
    if not is_within_limit(shape):
        raise cursor.error(f"has too many values: found dimensions {shape}, the limit is {VALUES.most} values")
    format = FORMATS_BY_ID.get(type_id)
    if format is None:
        return Entry(name, type_id, shape, offset, 0)
    if (shape[-1] if shape else 1) % format.block_values:
        cause = f"has shape {shape}, whose rows are not whole {format.name} blocks of {format.block_values}"
        if not may_be_reused(type_id):
            raise cursor.error(cause)
        return Entry(name, type_id, shape, offset, 0, f"tensor {name!r} of the ggml type id {type_id} {cause}")
    return Entry(name, type_id, shape, offset, format.bytes_of(math.prod(shape)))


def is_within_limit(shape: Iterable[int]) -> bool:
    """Whether a shape has few enough values. An empty tensor's other axes count, since arrays have strides for them."""
    return math.prod(filter(None, shape)) <= VALUES.most
