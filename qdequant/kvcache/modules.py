"""A cache's compiled kernels, and the copy of its tables that each of their modules holds."""

import functools
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import numpy as np

from qdequant.device import Backend, Kernel, Module
from qdequant.kvcache.layout import Variant
from qdequant.kvcache.shapes import Shape

STORE_THREADS = 128

_PACKAGE = Path(__file__).parent.parent
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_BANK = "bank"


@functools.cache
def _inlined(file: str) -> str:
    """`file` with its headers pasted in, once each, so that a change to any of them changes the cache key."""
    installed = _PACKAGE / "kernels"
    folder = installed if installed.is_dir() else _PACKAGE.parent / "kernels"
    seen = set()

    def paste(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = (folder / name).read_text(encoding="ascii").replace("#pragma once", "")
        return _INCLUDE.sub(lambda match: paste(match[1]), text)

    return paste(file)


def _source(file: str, variant: Variant, constants: Mapping[str, int]) -> str:
    """A file of kernels/, instantiated."""
    lines = [
        f"constexpr {type(value).__name__} {name.upper()} = {str(value).lower()};"
        for name, value in {**variant._asdict(), "bulk_octets": variant.bulk_octets, **constants}.items()
    ]
    return "\n".join([*lines, _inlined(file)])


def store_source(variant: Variant) -> str:
    return _source("store.cu", variant, {"threads": STORE_THREADS})


def attend_source(variant: Variant, shape: Shape) -> str:
    return _source("attend.cu", variant, {**asdict(shape), "shared_bytes": shape.shared_bytes(variant)})


class Modules:
    """A constant bank belongs to a module, so a cache loads its own copy of each and keeps their banks alike."""

    def __init__(self, backend: Backend, tables: bytes) -> None:
        self._backend = backend
        self._loaded: dict[str, Module] = {}
        self._tables = np.frombuffer(tables, np.uint8)

    def write_tables(self, tables: bytes) -> None:
        self._tables = np.frombuffer(tables, np.uint8)
        self._backend.write_constant(list(self._loaded.values()), _BANK, self._tables)

    def kernel(self, text: str, name: str, shared_bytes: int = 0) -> Kernel:
        if text not in self._loaded:
            if self._backend.is_capturing():  # the graph would write today's tables back on every replay
                raise RuntimeError("run a step with the same row counts on this cache once before capturing it")
            module = self._backend.load_cuda(text)
            self._backend.write_constant([module], _BANK, self._tables)
            self._loaded[text] = module
        return self._loaded[text].kernel(name, shared_bytes)
