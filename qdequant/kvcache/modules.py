"""A cache's compiled kernels, and the copy of its tables that each of their modules holds."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from qdequant.device import Array, Backend, Kernel, Module
from qdequant.kvcache.tables import BANK_BYTES, point_to_spill
from qdequant.structs import Struct

_BANK = "bank"


class Patch(NamedTuple):
    """A change to the tables that only the device can make."""

    data: bytes
    apply: Callable[[Array, int], None]
    """Queues the change, given the tables in global memory and the offset of `data`, which follows them."""


class Modules:
    """A constant bank belongs to a module, so a cache loads its own copy of each and keeps their banks alike."""

    def __init__(self, backend: Backend) -> None:
        self._driver, self._memory = backend.driver, backend.memory
        self._loaded: dict[str, Module] = {}
        self._spill: Array | None = None

    def write_tables(
        self, tables: bytearray, targets: Sequence[Array], idle: Collection[str] = (), patch: Patch | None = None
    ) -> None:
        """Copies the tables to each module's bank, but for the `idle` sources. They hold the addresses of `targets`."""
        size = len(tables)
        if patch or size > BANK_BYTES:
            copy = self._upload(tables, patch)
            targets = [*targets, copy]
        self._bank: Array = copy[: min(size, BANK_BYTES)] if patch else np.frombuffer(tables, np.uint8)[:BANK_BYTES]
        self._write_bank = self._memory.copy_to_constant if patch else self._memory.write_constant
        self._targets = targets
        modules = [module for source, module in self._loaded.items() if source not in idle]
        self._write_bank(modules, _BANK, self._bank, targets)

    def entry(self, source: str, name: str, parameters: Struct, shared_bytes: int = 0) -> Kernel:
        if source not in self._loaded:
            if self._driver.is_capturing():  # the graph would write today's tables back on every replay
                raise RuntimeError("run a step with the same row counts on this cache once before capturing it")
            module = self._driver.load_cuda(source)
            self._write_bank([module], _BANK, self._bank, self._targets)
            self._loaded[source] = module
        return self._loaded[source].entry(name, parameters, shared_bytes)

    def _upload(self, tables: bytearray, patch: Patch | None) -> Array:
        """Puts the tables in global memory, and patches them there."""
        data = patch.data if patch else b""
        copy = self._spill_of(len(tables) + len(data))
        if len(tables) > BANK_BYTES:
            point_to_spill(tables, self._memory.address(copy))
        self._memory.write(copy, np.frombuffer(tables + data, np.uint8))
        if patch:
            patch.apply(copy, len(tables))
        return copy

    def _spill_of(self, nbytes: int) -> Array:
        if self._spill is None or self._spill.nbytes < nbytes:
            self._memory.hold_for_queued_work(self._spill)
            self._spill = self._memory.allocate((1 << nbytes.bit_length(),), np.uint8)
        return self._spill[:nbytes]
