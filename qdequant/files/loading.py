"""Loads a file's tensors onto the device, still packed."""

import os
from collections.abc import Iterable, Sequence

from qdequant.device import Array, Backend, get_backend
from qdequant.device.host_bytes import Bytes
from qdequant.files.gguf_file import GGUFFile, model_of
from qdequant.files.model import StoredModel
from qdequant.files.progress import progress_bar
from qdequant.tensor import Tensor


def load(
    path: str | os.PathLike[str] | GGUFFile, names: Iterable[str] | None = None, *, progress: bool = False
) -> dict[str, Tensor]:
    """Puts a model's tensors on the current GPU, on the current stream.

    Args:
        path: A GGUF file, any shard of a split model, a name such as `hf.co/OWNER/REPO`, or an open `GGUFFile`.
        names: The tensors to load, in the order wanted. By default all, in the file's order.
        progress: Whether to show a progress bar on stderr.

    Raises:
        MemoryError: The tensors do not fit. None of them is left on the GPU.
    """
    model = model_of(path)
    if isinstance(names, str):
        names = [names]
    chosen = model.tensors if names is None else {name: model.find(name) for name in names}
    formats = [stored.entry.format for stored in chosen.values()]
    sources = [[stored.data] for stored in chosen.values()]
    arrays = upload(get_backend(), model, sources, progress)
    return {
        name: Tensor(array, format.qtype, stored.entry.shape, name)
        for (name, stored), format, array in zip(chosen.items(), formats, arrays, strict=True)
    }


def upload(
    backend: Backend, model: StoredModel, sources: Sequence[Sequence[Bytes]], progress: bool, to_host: bool = False
) -> list[Array]:
    """Uploads each source, a list of pieces of the model, into one device array, or one that `pin_all` gives."""
    with progress_bar("load", sum(piece.size for pieces in sources for piece in pieces), shown=progress) as advance:
        try:
            with backend.driver.scope(None):
                return (backend.memory.pin_all if to_host else backend.memory.upload_all)(sources, advance)
        except MemoryError as error:
            raise (type(error) if to_host else MemoryError)(f"{model.path}: {error}") from None
