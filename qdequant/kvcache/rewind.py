"""Moves a step's rows back over the drafts that the device has rejected, before the host knows how many those are."""

from array import array
from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np

from qdequant.arguments import integer
from qdequant.device import Array, Backend, Geometry, Kernel
from qdequant.device.sources import instantiate, shared_module
from qdequant.kvcache.layout import MAX_UNVERIFIED_STEPS, CacheLayout
from qdequant.kvcache.modules import Patch
from qdequant.kvcache.parameters import REWIND
from qdequant.kvcache.sequences import SequenceHandle, SequenceState
from qdequant.kvcache.tables import RECORDS
from qdequant.sizes import ceil_div

NO_PLACE = -1
_THREADS = 128


def rewind_source() -> str:
    return instantiate("kvcache/rewind.cu", {"NO_PLACE": NO_PLACE}, (*RECORDS, REWIND))


def place_of(seq: SequenceHandle, state: SequenceState, places: Mapping[SequenceHandle, int], end: int) -> int:
    """Where the device has the count of the sequence's rejected rows, or `NO_PLACE` if its length is sure."""
    place = places.get(seq)
    if len(state.drafts) >= MAX_UNVERIFIED_STEPS:
        raise ValueError(f"expected at most one unverified step of {seq} before another, found {len(state.drafts)}")
    if place is not None and not state.drafts:
        raise ValueError(f"expected no place for {seq} among the rejected counts, since it is verified, found {place}")
    if not state.unverified:
        return NO_PLACE
    if place is None:
        raise ValueError(f"expected a place for {seq} among the rejected counts, since it is unverified, found none")
    return place if type(place) is int and 0 <= place < end else integer(place, f"the place of {seq}", 0, end - 1)


class Rewinder:
    def __init__(self, backend: Backend, layout: CacheLayout) -> None:
        self._driver, self._layout = backend.driver, layout

    def patch(self, rejected: Array, places: list[int]) -> Patch:
        """Has each entry start earlier by the count at its place in `rejected`."""
        if rejected.dtype != np.int32 or rejected.ndim != 1:
            raise ValueError(f"rejected counts must be int32 on one axis, found {rejected.dtype} of {rejected.shape}")
        return Patch(array("i", places).tobytes(), partial(self._launch, rejected, len(places)))

    @cached_property
    def _kernel(self) -> Kernel:
        return shared_module(self._driver, rewind_source()).entry("rewind_entries", REWIND)

    def _launch(self, rejected: Array, entries: int, tables: Array, places_at: int) -> None:
        parameters = {
            "tables": tables,
            "rejected": rejected,
            "rejected_stride": rejected.strides[0] // rejected.itemsize,
            "places_at": places_at,
            "ring_rows": self._layout.ring_rows,
        }
        grid = ceil_div(entries, _THREADS), len(self._layout.groups), 1
        self._kernel.launch(Geometry(grid, (_THREADS, 1, 1)), parameters)
