"""Turns `rows=` into the least data to upload, and the indices that the kernel needs into it."""

from typing import Any

import numpy as np
import numpy.typing as npt

from qdequant.arguments import index_array
from qdequant.device import Array, Backend
from qdequant.device.host_bytes import check_intact
from qdequant.tensor.packed import PackedData


def pick_rows(backend: Backend, packed: PackedData, rows: Any) -> tuple[PackedData, Array | None]:
    """The data to decode, and device indices along its first axis. None stands for all of it."""
    count = packed.layout.slice_count
    on_host = not isinstance(packed.data, backend.xp.ndarray)
    if isinstance(rows, slice):
        chosen = range(count)[rows]
        if chosen.step == 1:
            return packed.slices(chosen.start, (len(chosen),)), None
        rows = np.arange(chosen.start, chosen.stop, chosen.step)

    if not backend.interop.is_device_data(rows):
        indices = _host_indices(rows, count)
        return (_gather(packed, indices), None) if on_host else (packed, backend.memory.upload_to_scratch(indices))
    indices = index_array(backend, rows, "rows")
    return _gather_by_device_indices(backend, packed, indices) if on_host else (packed, indices)


def _host_indices(rows: Any, count: int) -> npt.NDArray[np.int64]:
    try:
        indices = np.asarray(rows)
    except ValueError:
        raise ValueError("rows must be a slice or an array of integers, found ragged lists") from None
    if indices.size:
        are_huge = indices.dtype == object and all(isinstance(index, int) for index in indices.flat)
        if indices.dtype.kind not in "iu" and not are_huge:
            raise TypeError(f"rows must be a slice or integers, found {indices.dtype}")
        for index in int(indices.min()), int(indices.max()):
            if not -count <= index < count:
                raise IndexError(f"row {index} is out of range for a first axis of {count}")
    return indices.astype(np.int64)


def _gather(packed: PackedData, indices: npt.NDArray[np.int64]) -> PackedData:
    check_intact(packed.data)
    layout = packed.layout
    slices = packed.flat_bytes().reshape(layout.slice_count, layout.slice_bytes)
    return PackedData(slices[indices.reshape(-1)], layout.with_leading(indices.shape))


def _gather_by_device_indices(backend: Backend, packed: PackedData, indices: Array) -> tuple[PackedData, Array]:
    """Gathers a host tensor's rows, so that only they are uploaded. Reading the indices waits for the stream."""
    if backend.driver.is_capturing():
        raise ValueError("device rows of a host tensor cannot be captured in a graph: call to_device() on it first")
    wanted, count = backend.memory.download(indices).reshape(-1).astype(np.int64), packed.layout.slice_count
    exists = (wanted >= -count) & (wanted < count)
    places = np.where(exists, np.cumsum(exists) - 1, wanted.size)
    return _gather(packed, wanted[exists]), backend.memory.upload_to_scratch(places.reshape(indices.shape))
