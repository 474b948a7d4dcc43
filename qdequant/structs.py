"""C structs, each described once as a NumPy dtype. The declaration and the packing both follow from that."""

import operator
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

_NUMBERS = {  # NumPy's name: C's, and the `struct` module's
    "uint8": ("unsigned char", "B"),
    "uint16": ("unsigned short", "H"),
    "uint32": ("unsigned int", "I"),
    "uint64": ("unsigned long long", "Q"),
    "int32": ("int", "i"),
    "int64": ("long long", "q"),
    "float32": ("float", "f"),
}


def pointer(target: str = "void") -> np.dtype[Any]:
    """A field that a launch fills from a device array, or from None."""
    return np.dtype(np.uint64, metadata={"c_name": f"{target}*"})


class Enumeration:
    """A field that holds an index into `members`."""

    def __init__(self, name: str, members: Sequence[str]) -> None:
        self.dtype = np.dtype(np.int32, metadata={"c_name": name})
        self.declaration = f"enum {name} : int {{ {', '.join(member.upper() for member in members)} }};"


class Struct:
    """Fields in C's layout. One that is itself a struct takes a flat tuple of its values."""

    def __init__(self, name: str, /, **fields: "npt.DTypeLike | Enumeration | Struct") -> None:
        types = [(key, kind.dtype if isinstance(kind, Enumeration | Struct) else kind) for key, kind in fields.items()]
        self.dtype: np.dtype[Any] = np.dtype(types, align=True, metadata={"c_name": name})
        self.names = tuple(fields)
        self.size = self.dtype.itemsize
        self.offsets = [offset for _, offset, _ in _members(self.dtype)]

        leaves = list(_leaves(self.dtype))
        self.packer = _packer(leaves, self.size)
        """Takes the numbers in order, for records that are packed by the hundred."""
        self.pointers = [(at, path) for at, (path, _, kind) in enumerate(leaves) if _c_name(kind).endswith("*")]
        """The place of each among the flat values, and its name."""
        self._pick = operator.itemgetter(*self.names) if len(fields) > 1 else lambda given: [given[self.names[0]]]
        self._nested_last_first = [at for at, key in enumerate(self.names) if self.dtype[key].names][::-1]

    @property
    def declaration(self) -> str:
        name = _c_name(self.dtype)
        members = [f"    {_c_name(kind)} {key};" for key, _, kind in _members(self.dtype)]
        return "\n".join([f"struct {name} {{", *members, "};", f"static_assert(sizeof({name}) == {self.size});"])

    def flatten(self, fields: Mapping[str, Any]) -> list[Any]:
        """The values in the packer's order. `fields` may have others too."""
        values = list(self._pick(fields))
        for at in self._nested_last_first:
            values[at : at + 1] = values[at]
        return values

    def pack(self, **fields: Any) -> bytes:
        return self.packer.pack(*self.flatten(fields))


_Member = tuple[str, int, np.dtype[Any]]


def _c_name(dtype: np.dtype[Any]) -> str:
    return str(dtype.metadata["c_name"]) if dtype.metadata else _NUMBERS[dtype.name][0]


def _members(dtype: np.dtype[Any]) -> list[_Member]:
    return [(name, field[1], field[0]) for name, field in (dtype.fields or {}).items()]


def _leaves(dtype: np.dtype[Any], prefix: str = "", start: int = 0) -> Iterator[_Member]:
    for name, offset, kind in _members(dtype):
        if kind.names:
            yield from _leaves(kind, f"{prefix}{name}.", start + offset)
        else:
            yield prefix + name, start + offset, kind


def _packer(leaves: Sequence[_Member], size: int) -> struct.Struct:
    codes, end = "<", 0
    for _, offset, kind in leaves:
        codes += "x" * (offset - end) + _NUMBERS[kind.name][1]
        end = offset + kind.itemsize
    return struct.Struct(codes + "x" * (size - end))
