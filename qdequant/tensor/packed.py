"""Packed bytes with their layout: what every form of tensor comes down to."""

from typing import NamedTuple

import numpy as np

from qdequant.device import Array, Backend
from qdequant.device.host_bytes import check_intact
from qdequant.tensor.layout import Layout

BYTE = np.dtype(np.uint8)


class PackedData(NamedTuple):
    """Packed bytes. `data` is a C-contiguous array of any shape and dtype: NumPy's on the host, or the back end's."""

    data: Array
    layout: Layout

    def flat_bytes(self) -> Array:
        flat = self.data.reshape(-1)
        return flat if flat.dtype is BYTE else flat.view(BYTE)

    def slices(self, start: int, leading: tuple[int, ...]) -> "PackedData":
        """A view of consecutive slices along the first axis, arranged in the shape `leading`."""
        layout = self.layout.with_leading(leading)
        if layout.nbytes == self.layout.nbytes:
            return PackedData(self.data, layout)
        first_byte = start * self.layout.slice_bytes
        return PackedData(self.flat_bytes()[first_byte : first_byte + layout.nbytes], layout)

    def on_device(self, backend: Backend) -> "PackedData":
        """This data on the device: itself, or a copy for the length of one call."""
        if isinstance(self.data, backend.xp.ndarray):
            if backend.xp is np:  # the emulator reads a mapped file where it lies
                check_intact(self.data)
            return self
        return PackedData(backend.memory.upload_to_scratch(self.flat_bytes()), self.layout)
