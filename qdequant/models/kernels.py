"""Loads the kernels of kernels/model/. Each takes one struct, and from Hopper on is a dependent launch."""

import functools
from collections.abc import Mapping
from typing import Any

from qdequant.device import HOPPER, Backend, Geometry, Module
from qdequant.device.driver import Dimensions
from qdequant.device.sources import instantiate, shared_module
from qdequant.structs import Struct


class Source:
    """A file, with the constants and structs that Python defines for it. It is compiled on first use."""

    def __init__(self, backend: Backend, file: str, constants: Mapping[str, int], *structs: Struct) -> None:
        self._backend, self.is_dependent = backend, backend.driver.properties().compute_capability >= HOPPER
        self._text = instantiate(f"model/{file}", {**constants, "IS_DEPENDENT": self.is_dependent}, structs)

    @property
    def module(self) -> Module:
        return shared_module(self._backend.driver, self._text)


class ModelKernel:
    def __init__(self, source: Source, name: str, parameters: Struct, threads: int, shared_bytes: int = 0) -> None:
        self._source, self._entry = source, (name, parameters, shared_bytes)
        self._geometry = (threads, 1, 1), shared_bytes, None, source.is_dependent

    @functools.cached_property
    def _launch(self) -> Any:
        return self._source.module.entry(*self._entry).launch

    def __call__(self, grid: Dimensions, /, **parameters: Any) -> None:
        self._launch(Geometry(grid, *self._geometry), parameters)
