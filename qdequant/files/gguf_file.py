"""The public view of a model on disk."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self, SupportsIndex

from qdequant.files.cursor import bad_file
from qdequant.files.mapped_file import Stamp
from qdequant.files.metadata import Metadata
from qdequant.files.model import StoredModel, read_model
from qdequant.tensor import Tensor


class _MetadataView(Mapping[str, Any]):
    """A file's metadata as users see it, without the methods that only the reader needs."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata

    def __getitem__(self, key: str) -> Any:
        return self._metadata.with_types(key)

    def __contains__(self, key: object) -> bool:
        return key in self._metadata

    def __iter__(self) -> Iterator[str]:
        return iter(self._metadata)

    def __len__(self) -> int:
        return len(self._metadata)

    def __repr__(self) -> str:
        return repr(self._metadata)


class GGUFFile(Mapping[str, Tensor]):
    """A read-only mapping from name to `Tensor`, in the file's order. Tensors are views of the memory-mapped file."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # an open file is not a value

    def __init__(self, path: str | os.PathLike[str]) -> None:
        model = read_model(path)
        self._path = model.path
        self._location = Path(model.path).absolute()
        self._metadata = model.metadata
        self._model: StoredModel | None = model
        self._tensors: dict[str, Tensor] = {}

    @property
    def metadata(self) -> Mapping[str, Any]:
        """Keys to ints, floats, bools, strings and lists of them. A value is decoded when first read."""
        return _MetadataView(self._metadata)

    def close(self) -> None:
        """Lets go of the file, which stays mapped for as long as a tensor taken from it lives."""
        self._metadata.detach()
        self._model = None
        self._tensors = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._tensors:
            self._tensors[name] = self._open_model().find(name).as_tensor()
        return self._tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._open_model().tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._open_model().tensors)

    def __len__(self) -> int:
        return len(self._open_model().tensors)

    def __repr__(self) -> str:
        return f"GGUFFile({self._path!r}, {'closed' if self._model is None else f'{len(self)} tensors'})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """An open file pickles as its path. A closed one has only its metadata left."""
        if self._model is None:
            return super().__reduce_ex__(protocol)
        return _reopen, (str(self._location), _stamps(self._model))

    def _open_model(self) -> StoredModel:
        if self._model is None:
            raise ValueError(f"{self._path} has been closed")
        return self._model


def _stamps(model: StoredModel) -> list[Stamp]:
    return [header.buffer.stamp for header in model.headers]


def _reopen(path: str, stamps: list[Stamp]) -> GGUFFile:
    file = GGUFFile(path)
    if _stamps(file._open_model()) != stamps:
        raise bad_file(path, "modified or replaced since the GGUFFile that was pickled opened it")
    return file


def model_of(source: str | os.PathLike[str] | GGUFFile) -> StoredModel:
    return source._open_model() if isinstance(source, GGUFFile) else read_model(source)


def stored_metadata(metadata: Mapping[str, Any]) -> Metadata | None:
    """What lies behind a `GGUFFile.metadata`. None for any other mapping."""
    found = metadata._metadata if isinstance(metadata, _MetadataView) else metadata
    return found if isinstance(found, Metadata) else None


def open(path: str | os.PathLike[str]) -> GGUFFile:
    """Opens a GGUF file, or a split model from any of its shards. Reads only headers and needs no GPU.

    A name such as `hf.co/OWNER/REPO:Q4_K_M` is downloaded first, unless it is in huggingface_hub's cache.
    """
    return GGUFFile(path)
