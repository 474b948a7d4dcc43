"""Bounds-checked reading of a header that nobody vouches for."""

import collections
import itertools
import mmap
import struct
from typing import Any, NamedTuple, TypeAlias

from qdequant.errors import FormatError

Buffer: TypeAlias = bytes | mmap.mmap

U32 = struct.Struct("<I")
U64 = struct.Struct("<Q")


class Limit(NamedTuple):
    what: str
    most: int


# Far above any real model, and low enough that a hostile header is refused quickly and in little memory.
TENSORS = Limit("tensors", 2**16)
KEYS = Limit("metadata keys", 2**16)
STRINGS = Limit("strings in metadata arrays", 2**23)
INNER_ARRAYS = Limit("arrays inside metadata arrays", 2**16)
NESTING = Limit("levels of nested arrays", 8)
METADATA_BYTES = Limit("bytes of metadata", 2**30)
NAME_BYTES = Limit("bytes in a name", 2**16 - 1)
ALL_NAME_BYTES = Limit("bytes in all names", 2**24)
DIMENSIONS = Limit("dimensions", 8)
VALUES = Limit("values", 2**48)


def bad_file(path: str, cause: str) -> FormatError:
    return FormatError(f"{path}: {cause}")


class Cursor:
    """A position in a file's bytes. Every read either stays inside them or raises `FormatError`."""

    def __init__(self, path: str, buffer: Buffer, position: int = 0) -> None:
        self.path = path
        self.buffer = buffer
        self.position = position
        self._size = len(buffer)
        self.subject = "the header"
        """What is being read, for error messages."""
        self._spent: dict[Limit, int] = collections.defaultdict(int)

    def error(self, cause: str) -> FormatError:
        return bad_file(self.path, f"{self.subject} {cause}")

    def check(self, limit: Limit, count: int) -> int:
        if count > limit.most:
            raise self.error(f"has too many {limit.what}: found {count}, the limit is {limit.most}")
        return count

    def spend(self, limit: Limit, count: int) -> None:
        """Adds `count` to the whole file's total for `limit`, and raises if that passes it."""
        self._spent[limit] = self.check(limit, self._spent[limit] + count)

    def require(self, nbytes: int) -> None:
        missing = self.position + nbytes - len(self.buffer)
        if missing > 0:
            raise bad_file(
                self.path,
                f"truncated: at least {missing} bytes are missing; "
                f"the file ends after {len(self.buffer)}, inside {self.subject}",
            )

    def skip(self, nbytes: int) -> int:
        """Moves past `nbytes`, and returns the position at which they start."""
        start = self.position
        if start + nbytes > self._size:
            self.require(nbytes)
        self.position = start + nbytes
        return start

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from(layout, self.buffer, self.skip(struct.calcsize(layout)))

    def integer(self, layout: struct.Struct) -> int:
        value: int = layout.unpack_from(self.buffer, self.skip(layout.size))[0]
        return value

    def take(self, nbytes: int) -> bytes:
        start = self.skip(nbytes)
        return self.buffer[start : self.position]

    def name(self, kind: str) -> str:
        """Reads the name of a key or a tensor, which becomes the subject."""
        self.subject = f"the {kind} at byte {self.position}"
        length = self.check(NAME_BYTES, self.integer(U64))
        self.spend(ALL_NAME_BYTES, length)
        try:
            name = self.take(length).decode()
        except UnicodeDecodeError:
            raise self.error("has a name that is not UTF-8") from None
        self.subject = f"{kind} {name!r}"
        return name

    def strings(self, count: int) -> list[str]:
        """Some vocabularies hold pieces of characters, whose bytes stay recoverable."""
        buffer, stop, unpack, prefix, found = self.buffer, self.position, U64.unpack_from, U64.size, []
        self.skip_strings(count)  # which checks the bounds for all
        for _ in itertools.repeat(None, count):
            start = stop + prefix
            stop = start + unpack(buffer, stop)[0]
            found.append(buffer[start:stop].decode("utf-8", "surrogateescape"))
        return found

    def skip_strings(self, count: int) -> None:
        """Moves past `count` strings. Opening a model is mostly this loop, so it checks bounds once, at the end."""
        self.require(count * U64.size)
        buffer, position, unpack, prefix = self.buffer, self.position, U64.unpack_from, U64.size
        try:
            for _ in itertools.repeat(None, count):
                position += prefix + unpack(buffer, position)[0]
        except (struct.error, OverflowError):  # the next length lies outside the file
            position += prefix
        self.skip(position - self.position)
