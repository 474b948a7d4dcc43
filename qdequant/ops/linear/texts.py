"""The PTX of the products' kernels. Each takes some 10 ms to write, and a model has about a hundred."""

import functools
import hashlib
from pathlib import Path

from qdequant.device import disk_cache
from qdequant.ops.linear.launches import KernelSpec

_PACKAGE = Path(__file__).parents[2]
_WRITERS = ("*.py", "ptx/*.py", "formats/*.py", "ops/*.py", "ops/linear/**/*.py")

_texts: dict[tuple[type, KernelSpec], str] = {}
"""The texts written so far. The key has the type too, since kernels are tuples, and those of two kinds may be equal."""


def module_text(kernel: KernelSpec, keep_on_disk: bool = False) -> str:
    if (text := _texts.get(key := (type(kernel), kernel))) is None:
        text = _texts[key] = _text_on_disk(kernel) if keep_on_disk else kernel.module_text()
    return text


def _text_on_disk(kernel: KernelSpec) -> str:
    return disk_cache.remembered(f"{writers_digest()} {kernel!r}", lambda: kernel.module_text().encode()).decode()


@functools.cache
def writers_digest() -> str:
    """A digest that changes with any source file that has a say in the text."""
    paths = sorted(path for pattern in _WRITERS for path in _PACKAGE.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
