"""The header of one GGUF file: its metadata, and where each tensor lies."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from gguf import GGUF_DEFAULT_ALIGNMENT, Keys

from qdequant.errors import UnsupportedTypeError
from qdequant.files.cursor import DIMENSIONS, KEYS, TENSORS, U32, U64, VALUES, Buffer, Cursor, bad_file
from qdequant.files.metadata import Metadata
from qdequant.files.signatures import SIGNATURE_BYTES, identify
from qdequant.formats import FORMATS_BY_ID, Format
from qdequant.sizes import round_up

MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_LARGEST_FILE = 2**63 - 1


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
    """In NumPy order."""
    offset: int
    """From the start of the file's tensor data."""
    nbytes: int
    """0 for an unknown type."""

    @property
    def is_known(self) -> bool:
        return self.type_id in FORMATS_BY_ID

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
        return UnsupportedTypeError(f"tensor {self.name!r} has the unknown ggml type id {self.type_id}")


@dataclass
class Header:
    path: str
    buffer: Buffer
    version: int
    metadata: Metadata
    entries: list[Entry]
    end: int

    @property
    def file_bytes(self) -> int:
        return len(self.buffer)

    @functools.cached_property
    def data_bytes(self) -> int:
        return max((entry.offset + entry.nbytes for entry in self.entries), default=0)

    def alignment(self, of_first_shard: int = GGUF_DEFAULT_ALIGNMENT) -> int:
        stated = self.metadata.integer(Keys.General.ALIGNMENT)
        if stated is None:
            # Later shards state none. llama.cpp then pads them by default, but gguf-py as it does the first.
            by_default = round_up(self.end, GGUF_DEFAULT_ALIGNMENT) + round_up(self.data_bytes, GGUF_DEFAULT_ALIGNMENT)
            return GGUF_DEFAULT_ALIGNMENT if by_default == self.file_bytes else of_first_shard
        if stated <= 0 or stated.bit_count() != 1:
            raise bad_file(self.path, f"{Keys.General.ALIGNMENT} must be a power of two, found {stated}")
        return stated

    def locate_data(self, alignment: int) -> int:
        """Where tensor data starts, once every tensor is known to have its own place inside the file."""
        start = round_up(self.end, alignment)
        for entry in self.entries:
            if start + entry.offset + entry.nbytes > _LARGEST_FILE:
                raise bad_file(self.path, f"tensor {entry.name!r} has offset {entry.offset}, which wraps around")
            if entry.offset % alignment:
                raise bad_file(
                    self.path, f"tensor {entry.name!r} has offset {entry.offset}, which is not aligned to {alignment}"
                )
        self._check_overlap(entry for entry in self.entries if entry.values)
        missing = start + self.data_bytes - self.file_bytes
        if self.entries and missing > 0:
            cut = next(entry for entry in self.entries if start + entry.offset + entry.nbytes > self.file_bytes)
            raise bad_file(
                self.path,
                f"truncated: {missing} bytes are missing; expected {start + self.data_bytes}, found {self.file_bytes}, "
                f"so tensor {cut.name!r} at offset {cut.offset} passes the end of the file",
            )
        return start

    def _check_overlap(self, entries: Iterable[Entry]) -> None:
        owner, taken = "", 0
        for entry in sorted(entries, key=lambda entry: entry.offset):
            if entry.offset < taken:
                raise bad_file(self.path, f"tensors {owner!r} and {entry.name!r} overlap at offset {entry.offset}")
            owner, taken = entry.name, entry.offset + max(entry.nbytes, 1)


def read_header(path: str, buffer: Buffer) -> Header:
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
    shape = tuple(reversed(axes))
    if not is_within_limit(shape):
        raise cursor.error(f"has too many values: found dimensions {shape}, the limit is {VALUES.most} values")
    format = FORMATS_BY_ID.get(type_id)
    if format is None:
        return Entry(name, type_id, shape, offset, 0)
    if (shape[-1] if shape else 1) % format.block_values:
        raise cursor.error(f"has shape {shape}, whose rows are not whole {format.name} blocks of {format.block_values}")
    return Entry(name, type_id, shape, offset, format.bytes_of(math.prod(shape)))


def is_within_limit(shape: Iterable[int]) -> bool:
    """An empty tensor's other axes count too, since arrays have strides for them."""
    return math.prod(filter(None, shape)) <= VALUES.most
