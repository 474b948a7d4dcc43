"""All the kernels of one model. Layers ask for theirs as they are built, so that all can be compiled ahead."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from qdequant.device import HOPPER, Backend, Geometry
from qdequant.device.driver import Dimensions
from qdequant.device.sources import instantiate, shared_module
from qdequant.models.layers.products import Product, ProductSpec
from qdequant.structs import Struct


class KernelFile(NamedTuple):
    """A file of kernels/model/, with the constants and structs that Python defines for it."""

    name: str
    constants: Mapping[str, int]
    structs: tuple[Struct, ...]
    """The last one is the parameter of the file's kernels."""


class ModelKernel:
    """A kernel that is loaded on first use. From Hopper on, it is a dependent launch."""

    def __init__(self, backend: Backend, source: str, entry: tuple[str, Struct, int], geometry: Geometry) -> None:
        self._driver, self._source, self._entry, self._geometry = backend.driver, source, entry, geometry[1:]

    @functools.cached_property
    def _launch(self) -> Any:
        return shared_module(self._driver, self._source).entry(*self._entry).launch

    def __call__(self, grid: Dimensions, /, **parameters: Any) -> None:
        self._launch(Geometry(grid, *self._geometry), parameters)


class Kernels:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.cuda_sources: set[str] = set()
        self.products: dict[ProductSpec, Product] = {}
        self.table_formats: set[str] = set()
        self.weights_per_token = 0
        """How many weights the layers multiply each token by."""
        self._is_dependent = backend.driver.properties().compute_capability >= HOPPER
        self._kernels: dict[tuple[object, ...], ModelKernel] = {}

    @property
    def allows_int8(self) -> bool:
        """Whether any product may multiply a prompt in 8 bits."""
        return any(spec.allows_int8 for spec in self.products)

    def kernel(self, file: KernelFile, name: str, threads: int, shared_bytes: int = 0) -> ModelKernel:
        if (key := (file.name, name, *file.constants.items())) not in self._kernels:
            constants = {**file.constants, "IS_DEPENDENT": self._is_dependent}
            self.cuda_sources.add(source := instantiate(f"model/{file.name}", constants, file.structs))
            geometry = Geometry((1, 1, 1), (threads, 1, 1), shared_bytes, dependent=self._is_dependent)
            self._kernels[key] = ModelKernel(self.backend, source, (name, file.structs[-1], shared_bytes), geometry)
        return self._kernels[key]

    def product(self, spec: ProductSpec) -> Product:
        """Layers whose matrices are alike share their plans."""
        if spec not in self.products:
            self.products[spec] = Product(self.backend, spec)
        return self.products[spec]
