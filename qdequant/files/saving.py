"""`save`: tensors and metadata as one GGUF file."""

import collections
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGUFValueType, Keys

from qdequant.device import get_backend
from qdequant.device.host_bytes import Bytes, copy_of
from qdequant.files import writer
from qdequant.files.cursor import DIMENSIONS
from qdequant.files.encoding import encode_metadata, encode_shape
from qdequant.files.gguf_file import GGUFFile, model_of
from qdequant.files.header import Entry
from qdequant.files.model import ORIGINAL_SHAPE, read_file
from qdequant.files.model_kinds import ModelKind, kind_of, runnable_format
from qdequant.files.progress import progress_bar
from qdequant.files.replacing import atomic_write
from qdequant.files.shards import SHARD_NAME, shard_path
from qdequant.files.storable import as_tensor, converted, describe, is_array, listed_shape
from qdequant.files.writer import SPLIT_KEYS, HeaderBuilder
from qdequant.formats import find_format
from qdequant.tensor import Tensor

_HOLD_THEIR_VALUES = (dict, collections.OrderedDict, GGUFFile)
_GGML_NAME_BYTES, _GGML_DIMENSIONS = 63, 4


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    metadata: Mapping[str, Any] | None = None,
    *,
    progress: bool = False,
) -> None:
    """Writes a GGUF file, which takes the place of `path` only when it is complete.

    Args:
        path: It may be a file that is open, and that `tensors` come from.
        tensors: Names to `Tensor`s or to float and integer arrays, on the host or the device. A mapping that makes its
            values is asked for each just once, when its turn comes. In a model for llama.cpp or ComfyUI, those that
            must be float32 there, such as norms, are stored so.
        metadata: Values from a `GGUFFile.metadata` keep their stored types, and so do NumPy's. Otherwise an `int` is
            the first of uint32, int32, uint64 and int64 that fits, and a `float` is float32.
        progress: Whether to show a progress bar on stderr.
    """
    path, metadata = os.fsdecode(path), {} if metadata is None else metadata
    for argument, value in ("tensors", tensors), ("metadata", metadata):
        if not isinstance(value, Mapping):
            raise TypeError(f"{argument} must be a mapping, found {type(value).__name__}")
    names, keys = list(tensors), encode_metadata(metadata)
    if _has_stale_split_keys(path, metadata, names):
        keys = {key: value for key, value in keys.items() if key not in SPLIT_KEYS}
    builder, foreseen = HeaderBuilder(path, keys, names), type(tensors) in _HOLD_THEIR_VALUES
    kind = None if isinstance(tensors, GGUFFile) else kind_of(builder.metadata, names)  # a whole file is copied
    if foreseen:
        _list_all(builder, tensors, kind)
    start = len(builder.header())
    with (
        atomic_write(path, nbytes=start + builder.data_bytes) as file,
        progress_bar("save", sum(entry.nbytes for entry in builder.entries) or None, shown=progress) as advance,
    ):
        file.seek(start)
        for number, name in enumerate(names):
            value = tensors[name]
            if not foreseen:
                _list(builder, kind, name, value)
            _write(file, as_tensor(name, value), builder.entries[number], builder.alignment, advance)
            del value  # before the next is made
        # The header's size depends on every tensor's rank, and GGUF allows no gap after it.
        header = builder.header()
        writer.move(file, start, len(header), builder.data_bytes)
        file.seek(0)
        file.write(header)
        if obstacle := next(_obstacles_to_ggml(builder), None):
            warnings.warn(f"llama.cpp will not open {path!r}: {obstacle}", stacklevel=2)


def _has_stale_split_keys(path: str, metadata: Mapping[str, Any], names: list[str]) -> bool:
    """Whether llama.cpp would look for other shards, though the caller is not writing one under its proper name."""
    number, count, all_tensors = map(metadata.get, SPLIT_KEYS)
    if count in (None, 0, 1):
        return False
    if not (name := SHARD_NAME.fullmatch(path)):
        return True
    is_whole = number == 0 and all_tensors is not None and len(names) >= all_tensors
    if not (is_whole and int(name["number"]) == 1):
        _spare_other_shards(name, set(names))
    return is_whole or (int(name["number"]) - 1, int(name["count"])) != (number, count)


def _spare_other_shards(name: re.Match[str], tensors: set[str]) -> None:
    for other in (shard_path(name, number) for number in range(1, int(name["count"]) + 1)):
        if other == name.string or not Path(other).exists():
            continue
        if twice := [entry.name for entry in read_file(other).entries if entry.name in tensors]:
            raise ValueError(
                f"{name.string!r} is named as a shard, but tensor {twice[0]!r} is in the shard {other!r} too: "
                "choose a name with no shard number, or first remove the other shards"
            )


def _list_all(builder: HeaderBuilder, tensors: Mapping[str, Any], kind: ModelKind) -> None:
    entries = model_of(tensors).listed_entries if isinstance(tensors, GGUFFile) else []
    listed = {entry.name: entry.shape for entry in entries}
    for name, value in tensors.items():
        _list(builder, kind, name, value, listed.get(name))


def _list(
    builder: HeaderBuilder, kind: ModelKind, name: str, value: Any, listed: tuple[int, ...] | None = None
) -> None:
    """Adds a tensor to the header. One that is listed under another shape gets ComfyUI's key for its own."""
    format, shape = describe(name, value)
    format = runnable_format(kind, name, shape, format, is_array=is_array(value))
    entry, key = builder.add(name, format, listed or listed_shape(format, shape)), ORIGINAL_SHAPE + name
    if key in builder.metadata:
        stated = builder.metadata.integers(key, DIMENSIONS.most)
        if math.prod(stated) != entry.values or min(stated, default=0) < 0:
            raise ValueError(f"metadata key {key!r} must be a shape of {entry.values} values, found {stated}")
        if len(shape) > 2 and tuple(stated) != shape:  # so it is not listed flat
            raise ValueError(f"metadata key {key!r} must be its tensor's shape {shape}, found {stated}")
        if kind:  # ComfyUI refuses any type but int32
            builder.keys[key] = encode_shape(tuple(stated))
    elif entry.shape != shape:
        builder.keys[key] = encode_shape(shape)


def _write(file: BinaryIO, tensor: Tensor, entry: Entry, alignment: int, advance: Callable[[int], object]) -> None:
    source, target = find_format(tensor.qtype), entry.format
    block_bytes = max(source.block_bytes, target.bytes_of(source.block_values))
    step = max(writer.SLAB_BYTES // block_bytes, 1) * source.block_bytes
    for start in range(0, tensor.nbytes, step):
        data = _on_host(tensor.data[start : start + step])
        advance(file.write((data if target is source else converted(entry.name, data, source, target)).data))
    file.write(bytes(-entry.nbytes % alignment))


def _on_host(data: Any) -> Bytes:
    if isinstance(data, np.ndarray):
        return copy_of(data)
    backend = get_backend()
    with backend.driver.scope(None, data):
        return backend.memory.download(data)


def _obstacles_to_ggml(builder: HeaderBuilder) -> Iterator[str]:
    """The reasons why ggml would refuse this header. GGUF allows them all, and diffusion models use some."""
    for key, field in builder.metadata.fields.items():
        if field.kind == GGUFValueType.ARRAY:
            yield f"metadata key {key!r} has arrays inside an array"
        elif not key:
            yield "a metadata key is empty"
        elif key == Keys.General.ALIGNMENT and field.kind != GGUFValueType.UINT32:
            yield f"metadata key {key!r} is {field}, not uint32"
    for name, _, shape, *_ in builder.entries:
        if len(name.encode()) > _GGML_NAME_BYTES:
            yield f"tensor {name!r} has a name of more than {_GGML_NAME_BYTES} bytes"
        elif len(shape) > _GGML_DIMENSIONS:
            yield f"tensor {name!r} has more than {_GGML_DIMENSIONS} dimensions"
