"""From a file to the device, still packed."""

import os
from collections.abc import Iterable

from qdequant.device import get_backend
from qdequant.files.gguf_file import GGUFFile, model_of
from qdequant.files.progress import progress_bar
from qdequant.tensor import Tensor


def load(
    path: str | os.PathLike[str] | GGUFFile, names: Iterable[str] | None = None, *, progress: bool = False
) -> dict[str, Tensor]:
    """Puts a model's tensors on the current GPU, on the current stream.

    Args:
        path: A GGUF file, any shard of a split model, or an open `GGUFFile`.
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
    sources = [stored.data for stored in chosen.values()]
    backend = get_backend()
    with progress_bar("load", sum(source.size for source in sources), shown=progress) as advance:
        try:
            with backend.driver.scope(None):
                arrays = backend.memory.upload_all(sources, advance)
        except MemoryError as error:
            raise MemoryError(f"{model.path}: {error}") from None
    return {
        name: Tensor(array, format.qtype, stored.entry.shape, name)
        for (name, stored), format, array in zip(chosen.items(), formats, arrays, strict=True)
    }
