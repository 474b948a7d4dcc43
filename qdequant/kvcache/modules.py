"""A cache's compiled kernels, and the copy of its tables that each of their modules holds."""

import numpy as np

from qdequant.device import Backend, Kernel, Module
from qdequant.structs import Struct

_BANK = "bank"


class Modules:
    """A constant bank belongs to a module, so a cache loads its own copy of each and keeps their banks alike."""

    def __init__(self, backend: Backend, tables: bytes) -> None:
        self._backend = backend
        self._loaded: dict[str, Module] = {}
        self._tables = np.frombuffer(tables, np.uint8)

    def write_tables(self, tables: bytes) -> None:
        self._tables = np.frombuffer(tables, np.uint8)
        self._backend.memory.write_constant(list(self._loaded.values()), _BANK, self._tables)

    def entry(self, source: str, name: str, parameters: Struct, shared_bytes: int = 0) -> Kernel:
        if source not in self._loaded:
            if self._backend.driver.is_capturing():  # the graph would write today's tables back on every replay
                raise RuntimeError("run a step with the same row counts on this cache once before capturing it")
            module = self._backend.driver.load_cuda(source)
            self._backend.memory.write_constant([module], _BANK, self._tables)
            self._loaded[source] = module
        return self._loaded[source].entry(name, parameters, shared_bytes)
