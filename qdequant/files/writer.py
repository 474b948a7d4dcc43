"""The layout of a GGUF file that is being written."""

import math
import struct
from collections.abc import Iterable
from typing import BinaryIO

from gguf import GGUF_DEFAULT_ALIGNMENT, GGUF_VERSION, Keys

from qdequant.files.cursor import DIMENSIONS, KEYS, NAME_BYTES, TENSORS, U32, Cursor
from qdequant.files.encoding import check_name, encode_string
from qdequant.files.header import MAGIC, Entry
from qdequant.files.metadata import Metadata
from qdequant.formats import Format
from qdequant.sizes import round_up

SPLIT_KEYS = (Keys.Split.LLM_KV_SPLIT_NO, Keys.Split.LLM_KV_SPLIT_COUNT, Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT)
SLAB_BYTES = 2**26
"""The most bytes of a tensor that are moved at a time."""


class HeaderBuilder:
    """A header that grows by a tensor at a time. As ggml demands, each follows the last with only padding between."""

    def __init__(self, path: str, keys: dict[str, bytes], names: Iterable[str]) -> None:
        """Starts a header from `keys`, whose values are encoded. Refuses what could not be opened again."""
        self.keys = keys
        self.entries: list[Entry] = []
        self.data_bytes = 0
        self._cursor = Cursor(path, b"".join(encode_string(key) + value for key, value in keys.items()))
        self.metadata = Metadata(self._cursor, self._cursor.check(KEYS, len(keys)))
        self.alignment = _alignment(self.metadata)
        self._cursor.subject = "the header"
        for count, name in enumerate(names, 1):
            self._cursor.check(TENSORS, count)
            check_name(name, "a tensor's name")
            self._cursor.check(NAME_BYTES, len(name.encode()))

    def add(self, name: str, format: Format, shape: tuple[int, ...]) -> Entry:
        self._cursor.subject = f"tensor {name!r}"
        self._cursor.check(DIMENSIONS, len(shape))
        self.entries.append(entry := Entry(name, format.id, shape, self.data_bytes, format.bytes_of(math.prod(shape))))
        self.data_bytes += round_up(entry.nbytes, self.alignment)
        return entry

    def header(self) -> bytes:
        """The header's bytes with their padding, so the data starts at their length."""
        parts = [MAGIC, struct.pack("<IQQ", GGUF_VERSION, len(self.entries), len(self.keys))]
        for key, value in self.keys.items():
            parts += encode_string(key), value
        for name, type_id, shape, offset, *_ in self.entries:
            parts += encode_string(name), U32.pack(len(shape))
            parts.append(struct.pack(f"<{len(shape)}QIQ", *reversed(shape), type_id, offset))
        return b"".join([*parts, bytes(-sum(map(len, parts)) % self.alignment)])


def _alignment(metadata: Metadata) -> int:
    alignment = metadata.get(Keys.General.ALIGNMENT, GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or not 0 < alignment < 2**32 or alignment.bit_count() != 1:
        raise ValueError(f"{Keys.General.ALIGNMENT} must be a power of two below 2^32, found {alignment!r}")
    return alignment


def move(file: BinaryIO, source: int, target: int, nbytes: int) -> None:
    """Moves bytes inside a file. The two places may overlap."""
    starts = range(0, nbytes if source != target else 0, SLAB_BYTES)
    for start in starts if target < source else reversed(starts):
        file.seek(source + start)
        data = file.read(min(SLAB_BYTES, nbytes - start))
        file.seek(target + start)
        file.write(data)
