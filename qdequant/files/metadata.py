"""A header's keys and values: all checked when the file opens, each decoded when first asked for."""

import functools
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gguf import GGUFValueType

from qdequant.errors import FormatError
from qdequant.files.cursor import INNER_ARRAYS, METADATA_BYTES, NESTING, STRINGS, U32, U64, Buffer, Cursor, bad_file
from qdequant.files.kinds import STRUCT_CODES, marked
from qdequant.files.mapped_file import MappedFile

_INTEGERS = frozenset(kind for kind in GGUFValueType if "INT" in kind.name)


class Field(NamedTuple):
    """Where a value lies. An array's `kind` is that of its items; anything else has no `length`."""

    kind: GGUFValueType
    length: int | None
    start: int

    def __str__(self) -> str:
        return self.kind.name.lower() + ("" if self.length is None else f"[{self.length}]")


class Items(NamedTuple):
    """An array that is decoded as it is read: once, and in the file's order. An inner array is a run by itself."""

    runs: Iterator[list[Any]]


class Metadata(Mapping[str, Any]):
    def __init__(self, cursor: Cursor, count: int) -> None:
        """Moves `cursor` past `count` keys."""
        self.fields: dict[str, Field] = {}
        for _ in range(count):
            key = cursor.name("metadata key")
            if key in self.fields:
                raise cursor.error("is a duplicate")
            field = self.fields[key] = _read_field(cursor, _read_kind(cursor))
            _skip(cursor, field, depth=1)
            cursor.check(METADATA_BYTES, cursor.position)
        self._path = cursor.path
        self._buffer: Buffer = cursor.buffer
        self._end = cursor.position
        self._decoded: dict[str, Any] = {}
        self._loss: str | None = None
        """Why there were no bytes to keep when the file was closed."""

    def __getitem__(self, key: str) -> Any:
        if key not in self._decoded:
            field = self.fields[key]
            self._decoded[key] = _decode(Cursor(self._path, self._intact_bytes(), field.start), field)
        return self._decoded[key]

    def __contains__(self, key: object) -> bool:
        return key in self.fields

    def __iter__(self) -> Iterator[str]:
        return iter(self.fields)

    def __len__(self) -> int:
        return len(self.fields)

    def __getstate__(self) -> dict[str, Any]:
        """Metadata pickles as its undecoded bytes, which are smaller and quicker than their values."""
        return {**vars(self), "_buffer": self._intact_bytes()[: self._end], "_decoded": {}, "_marked": {}}

    def __repr__(self) -> str:
        texts = {key: repr(self[key]) if field.length is None else f"<{field}>" for key, field in self.fields.items()}
        return "{" + ", ".join(f"{key!r}: {text}" for key, text in texts.items()) + "}"

    @functools.cached_property
    def _marked(self) -> dict[str, Any]:
        return {}

    def with_types(self, key: str) -> Any:
        """The value as users get it, with the marks that let `save` keep its type."""
        if key not in self._marked:
            field = self.fields[key]
            self._marked[key] = _decode(Cursor(self._path, self._intact_bytes(), field.start), field, mark=True)
        return self._marked[key]

    def encoded(self, key: str) -> bytes | None:
        """The value's type and bytes as stored. None for a list that a user has taken, and may have changed."""
        field = self.fields[key]
        if field.length is not None and key in self._marked:
            return None
        cursor = Cursor(self._path, self._intact_bytes(), field.start)
        _skip(cursor, field, depth=1)
        type_bytes = U32.size if field.length is None else 2 * U32.size + U64.size
        return cursor.buffer[field.start - type_bytes : cursor.position]

    def stream(self, key: str, run: int, string_bytes: int | None = None) -> Any:
        """The value, with each array as `Items` in runs of up to `run`, and each string cut to `string_bytes`."""
        field = self.fields[key]
        return _stream(Cursor(self._path, self._intact_bytes(), field.start), field, run, string_bytes)

    def integer(self, key: str) -> int | None:
        """The value of a key that must be an integer, or None if the key is absent."""
        field = self.fields.get(key)
        if field and (field.kind not in _INTEGERS or field.length is not None):
            raise bad_file(self._path, f"metadata key {key!r} must be an integer, found {field}")
        return self.get(key)

    def integers(self, key: str, most: int) -> list[int]:
        field = self.fields[key]
        if field.kind not in _INTEGERS or field.length is None or field.length > most:
            raise bad_file(self._path, f"metadata key {key!r} must be up to {most} integers, found {field}")
        return list(self[key])

    def detach(self) -> None:
        """Lets go of the file by copying the undecoded bytes."""
        try:
            self._buffer = self._intact_bytes()[: self._end]
        except FormatError as error:
            self._buffer, self._loss = b"", str(error)

    def _intact_bytes(self) -> Buffer:
        if self._loss:
            raise FormatError(self._loss)
        if isinstance(self._buffer, MappedFile):
            self._buffer.check_intact()
        return self._buffer


def _read_kind(cursor: Cursor) -> GGUFValueType:
    number = cursor.integer(U32)
    try:
        return GGUFValueType(number)
    except ValueError:
        raise cursor.error(f"has the unknown value type {number}") from None


def _read_field(cursor: Cursor, kind: GGUFValueType) -> Field:
    if kind != GGUFValueType.ARRAY:
        return Field(kind, None, cursor.position)
    return Field(_read_kind(cursor), cursor.integer(U64), cursor.position)


def _skip(cursor: Cursor, field: Field, depth: int) -> None:
    count = 1 if field.length is None else field.length
    if field.kind == GGUFValueType.ARRAY:
        cursor.check(NESTING, depth + 1)
        cursor.spend(INNER_ARRAYS, count)
        for _ in range(count):
            _skip(cursor, _read_field(cursor, field.kind), depth + 1)
    elif field.kind == GGUFValueType.STRING:
        cursor.spend(STRINGS, field.length or 0)
        cursor.skip_strings(count)
    else:
        cursor.skip(count * struct.calcsize(f"<{STRUCT_CODES[field.kind]}"))


def _decode(cursor: Cursor, field: Field, mark: bool = False) -> Any:
    count = 1 if field.length is None else field.length
    if field.kind == GGUFValueType.ARRAY:
        items = [_decode(cursor, _read_field(cursor, field.kind), mark) for _ in range(count)]
    elif field.kind == GGUFValueType.STRING:
        items = cursor.strings(count)
    else:
        items = list(cursor.unpack(f"<{count}{STRUCT_CODES[field.kind]}"))
    value = items[0] if field.length is None else items
    return marked(value, field.kind) if mark else value


def _stream(cursor: Cursor, field: Field, run: int, string_bytes: int | None) -> Any:
    def take(count: int) -> list[Any]:
        if field.kind == GGUFValueType.ARRAY:
            return [_stream(cursor, _read_field(cursor, field.kind), run, string_bytes)]
        if field.kind == GGUFValueType.STRING and string_bytes is not None:
            return [_start_of_string(cursor, string_bytes) for _ in range(count)]
        items: list[Any] = _decode(cursor, field._replace(length=count))
        return items

    if field.length is None:
        return take(1)[0]
    length, step = field.length, 1 if field.kind == GGUFValueType.ARRAY else run
    return Items(take(min(step, length - start)) for start in range(0, length, step))


def _start_of_string(cursor: Cursor, most_bytes: int) -> str:
    length = cursor.integer(U64)
    start = cursor.skip(length)
    return cursor.buffer[start : start + min(length, most_bytes)].decode(errors="surrogateescape")
