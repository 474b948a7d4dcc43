"""Metadata as the bytes of a header."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gguf import GGUFValueType as Kind

from qdequant.files.cursor import NESTING, U32, U64
from qdequant.files.gguf_file import stored_metadata
from qdequant.files.kinds import STRUCT_CODES, Marked, integer_kind

_NUMPY_KINDS = {np.dtype(code).name: kind for kind, code in STRUCT_CODES.items()}
_PLAIN_TYPES = {bool: Kind.BOOL, str: Kind.STRING, bytes: Kind.STRING, list: Kind.ARRAY, tuple: Kind.ARRAY}
_NUMBERS = STRUCT_CODES.keys() - {Kind.BOOL}


def encode_metadata(metadata: Mapping[str, Any]) -> dict[str, bytes]:
    """Encodes each key's type and value. A file's own are copied as stored, so a vocabulary is never decoded."""
    stored, encoded = stored_metadata(metadata), {}
    if stored is None and "GGUF.tensor_count" in metadata:
        raise ValueError(
            "metadata from gguf-py's reader has made-up keys, and its values lose their types: "
            "pass qdequant.open(path).metadata"
        )
    for key in metadata:
        check_name(key, "a metadata key")
        encoded[key] = (stored and stored.encoded(key)) or encode_value(key, metadata[key])
    return encoded


def encode_value(key: str, value: Any) -> bytes:
    try:
        kind = _common_kind([value := _unwrapped(value)])
        return U32.pack(kind) + _payload([value], kind, depth=0)
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"metadata key {key!r} {error}") from None


def encode_shape(shape: tuple[int, ...]) -> bytes:
    """Encodes a tensor's original shape as an array of int32, which ComfyUI demands."""
    return encode_value("shape", np.array(shape, np.int32))


def encode_string(text: str | bytes) -> bytes:
    data = text.encode(errors="surrogateescape") if isinstance(text, str) else text
    return U64.pack(len(data)) + data


def check_name(name: object, what: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a string, found {name!r}")
    try:
        name.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{what} must be valid Unicode, found {name!r}") from None


def _unwrapped(value: Any) -> Any:
    return value[()] if isinstance(value, np.ndarray) and not value.ndim else value


def _payload(items: Any, kind: Kind, depth: int) -> bytes:
    if kind == Kind.ARRAY:
        if depth == NESTING.most:
            raise ValueError(f"has too many {NESTING.what}: the limit is {NESTING.most}")
        return b"".join(_array(item, depth + 1) for item in items)
    try:
        if kind == Kind.STRING:
            return b"".join(map(encode_string, items))
        if isinstance(items, np.ndarray):
            return items.astype(f"<{STRUCT_CODES[kind]}").tobytes()
        return struct.pack(f"<{len(items)}{STRUCT_CODES[kind]}", *items)
    except UnicodeEncodeError as error:
        raise ValueError(f"must be valid Unicode, found {error.object[error.start : error.end]!r} in it") from None
    except (struct.error, OverflowError):
        found = next(item for item in items if not _fits(item, kind))
        raise ValueError(f"must fit {kind.name.lower()}, found {found!r}") from None


def _fits(number: Any, kind: Kind) -> bool:
    try:
        return bool(struct.pack(f"<{STRUCT_CODES[kind]}", number))
    except (struct.error, OverflowError):
        return False


def _array(items: Any, depth: int) -> bytes:
    if isinstance(items, np.ndarray) and items.dtype.kind != "O":
        kind = Kind.ARRAY if items.ndim > 1 else _kind_of_dtype(items.dtype)
    elif isinstance(items, Marked) and not items:
        kind = items.kind
    else:
        kind = _common_kind(items := list(items))
    return U32.pack(kind) + U64.pack(len(items)) + _payload(items, kind, depth)


def _common_kind(items: Sequence[Any]) -> Kind:
    """The one GGUF type of an array's items. Plain numbers take that of the typed ones among them."""
    types = set(map(type, items))
    kinds = {kind for cls in types if (kind := _kind_of_type(cls)) is not None}
    plain = {cls for cls in types if _kind_of_type(cls) is None}
    if len(kinds) > 1 or (plain and not kinds <= _NUMBERS):
        names = {kind.name.lower() for kind in kinds} | {cls.__name__ for cls in plain}
        raise TypeError(f"must have items of one type, found {' and '.join(sorted(names))}")
    if kinds:
        return kinds.pop()
    if any(issubclass(cls, float) for cls in plain):
        return Kind.FLOAT32
    least, most = min(items, default=0), max(items, default=0)
    if (kind := integer_kind(least, most)) is None:
        raise ValueError(f"must fit 64 bits, found {least if least == most else f'{least} to {most}'}")
    return kind


def _kind_of_type(cls: type) -> Kind | None:
    """The GGUF type of a Python class, or None for plain numbers, whose values decide."""
    if issubclass(cls, np.generic):
        return _kind_of_dtype(np.dtype(cls))
    if issubclass(cls, np.ndarray):
        return Kind.ARRAY
    for plain, kind in _PLAIN_TYPES.items():
        if issubclass(cls, plain):
            return kind
    if issubclass(cls, int | float):
        return cls.kind if issubclass(cls, Marked) else None
    raise TypeError(f"must be a number, a bool, a string, or a list or NumPy array of those, found {cls.__name__}")


def _kind_of_dtype(dtype: np.dtype[Any]) -> Kind:
    if dtype.kind in "UST":
        return Kind.STRING
    if dtype.name not in _NUMPY_KINDS:
        raise TypeError(f"must have one of the types {', '.join(_NUMPY_KINDS)} or str, found {dtype}")
    return _NUMPY_KINDS[dtype.name]
