"""Writes a model as safetensors, a slice at a time. The `safetensors` package would need all of it in memory."""

import errno
import functools
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qdequant.device import get_backend
from qdequant.dtypes import FLOAT_BYTES, FLOAT_QTYPES
from qdequant.files.cursor import U64, bad_file
from qdequant.files.header import MAGIC
from qdequant.files.model import Stored, StoredModel
from qdequant.files.model_kinds import INTEGER_TYPES
from qdequant.files.progress import progress_bar
from qdequant.files.replacing import atomic_write
from qdequant.ops.dequantize import dequantize

_RESERVED_NAME = "__metadata__"


class _Output(NamedTuple):
    stored: Stored
    type_name: str
    """The type in the output, which ggml and safetensors name alike."""
    itemsize: int
    dtype: str | None
    """The dtype to dequantize to, or None if the bytes are copied."""

    @property
    def nbytes(self) -> int:
        return self.stored.entry.values * self.itemsize


def export(model: StoredModel, target: str, dtype: str | None, *, progress: bool) -> None:
    """Writes a model as safetensors, in `dtype` or float32. Integers keep their type, as does F64 without a `dtype`."""
    model.check_undamaged()
    if _RESERVED_NAME in model.tensors:
        raise bad_file(model.path, f"safetensors reserves the name of tensor {_RESERVED_NAME!r}")
    # The format allows no gaps, so only going from wide types to narrow ones keeps every tensor aligned.
    outputs = sorted((_plan(stored, dtype) for stored in model.tensors.values()), key=lambda output: -output.itemsize)
    backend = get_backend()
    with (
        atomic_write(target, functools.partial(_check_target, target)) as file,
        progress_bar("convert", sum(output.nbytes for output in outputs), shown=progress) as advance,
    ):
        file.write(_header(outputs))
        for output in outputs:
            for data in output.stored.slices():
                if output.dtype is not None:
                    values = dequantize(data, output.stored.entry.format.qtype, dtype=output.dtype)
                    data = backend.memory.download(values).view(np.uint8)
                advance(file.write(data.data))


def _plan(stored: Stored, dtype: str | None) -> _Output:
    format = stored.entry.format
    if format.name in INTEGER_TYPES or (format.name == "F64" and dtype is None):
        return _Output(stored, format.name, format.block_bytes, None)
    dtype = dtype or "float32"
    return _Output(stored, FLOAT_QTYPES[dtype], FLOAT_BYTES[dtype], dtype)


def _header(outputs: list[_Output]) -> bytes:
    index, start = {}, 0
    for output in outputs:
        entry, stop = output.stored.entry, start + output.nbytes
        index[entry.name] = {"dtype": output.type_name, "shape": entry.shape, "data_offsets": (start, stop)}
        start = stop
    text = json.dumps(index, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return U64.pack(len(text)) + text


def _check_target(target: str, final: Path) -> None:
    """Refuses an output that is a GGUF file or is named as one. That protects the input, by any link."""
    if final.exists():
        with final.open("rb") as file:
            if file.read(len(MAGIC)) == MAGIC:
                raise FileExistsError(errno.EEXIST, "the output would replace the input or another GGUF file")
    if any(name.lower().endswith(".gguf") for name in (target, final.name)):
        raise OSError(errno.EINVAL, "convert writes safetensors, so the output's name must not end in .gguf")
