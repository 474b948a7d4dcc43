"""The `Tensor` class, and the other forms in which operations take packed weights."""

import operator
from typing import Any, NoReturn

import gguf
import numpy as np

from qdequant.device import get_backend
from qdequant.device.host_bytes import check_intact
from qdequant.device.memory import scratch_from
from qdequant.device.torch_rules import breaks_torch_graph
from qdequant.formats import find_format
from qdequant.formats.description import QType
from qdequant.tensor.coercion import from_data, from_reader, needs_scope
from qdequant.tensor.layout import as_shape, layout_of
from qdequant.tensor.packed import PackedData


class Tensor:
    """Packed bytes of one ggml type, on the host or the device. Contiguous `data` is neither copied nor changed.

    `shape` is the values' shape. Without it, the last axis of `data` is read as whole blocks.
    """

    @breaks_torch_graph
    def __init__(self, data: Any, qtype: object, shape: Any = None, name: str = "") -> None:
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, found {name!r}")
        if needs_scope(data):
            backend = get_backend()
            with backend.driver.scope(None, data), scratch_from(backend.memory.allocate):  # a copy lasts
                packed = from_data(data, qtype, shape)
        else:
            packed = from_data(data, qtype, shape)
        self._packed = PackedData(packed.flat_bytes(), packed.layout)
        self._name = name

    @property
    def name(self) -> str:
        return self._name

    @property
    def qtype(self) -> QType:
        return self._packed.layout.format.qtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._packed.layout.shape

    @property
    def nbytes(self) -> int:
        return self._packed.layout.nbytes

    @property
    def data(self) -> Any:
        """The packed bytes in GGUF's order, as a flat uint8 view on the tensor's side. Treat it as read-only."""
        return self._packed.data

    @breaks_torch_graph
    def to_device(self) -> "Tensor":
        """This tensor on the current GPU, still packed: itself, if it is on a GPU already."""
        data, layout = self._packed
        if not isinstance(data, np.ndarray):
            return self
        backend = get_backend()
        with backend.driver.scope(None):
            return self._with(PackedData(backend.memory.upload(data), layout))

    @breaks_torch_graph
    def __getitem__(self, key: int | slice) -> "Tensor":
        """A view along the first axis."""
        packed = self._packed
        count = packed.layout.slice_count
        if isinstance(key, slice):
            chosen = range(count)[key]
            if chosen.step != 1:
                raise ValueError(f"a view needs a step of 1, found {chosen.step}; dequantize takes any rows=")
            return self._with(packed.slices(chosen.start, (len(chosen),)))
        if isinstance(key, bool) or not hasattr(key, "__index__") or np.ndim(key):
            raise TypeError(f"an index must be an integer or a slice, found {type(key).__name__}; see rows=")
        index = operator.index(key)
        if not -count <= index < count:
            raise IndexError(f"index {index} is out of range for a first axis of {count}")
        return self._with(packed.slices(index % count, ()))

    def __array__(self, dtype: object = None, copy: bool | None = None) -> NoReturn:
        """Refuses, since NumPy would otherwise wrap the tensor in an array of one object."""
        raise TypeError(f"{self!r} is packed: dequantize gives its values")

    def __reduce__(self) -> tuple[Any, ...]:
        data, layout = self._packed
        if not isinstance(data, np.ndarray):
            raise TypeError(f"only a tensor on the host can be pickled, found {self!r}")
        check_intact(data)
        return Tensor, (np.asarray(data), layout.format.name, layout.shape, self.name)

    def __repr__(self) -> str:
        place = "in host memory" if isinstance(self._packed.data, np.ndarray) else "on the GPU"
        return f"Tensor({self.name!r}, {self.qtype.name}, shape={self.shape}, {place})"

    def _with(self, packed: PackedData) -> "Tensor":
        tensor = Tensor.__new__(Tensor)
        tensor._packed, tensor._name = packed, self._name
        return tensor


def data_of(tensor: Any) -> Any:
    """The array behind any form of tensor, for finding the device that holds it."""
    return tensor._packed.data if isinstance(tensor, Tensor) else tensor


def as_packed(tensor: Any, qtype: object = None, shape: Any = None) -> PackedData:
    """A `Tensor`, a `gguf.ReaderTensor`, or bytes with their `qtype`; reshaped, if a `shape` is given."""
    if isinstance(tensor, Tensor):
        packed = tensor._packed
        if qtype is None and shape is None:
            return packed
    elif isinstance(tensor, gguf.ReaderTensor):
        packed = from_reader(tensor)
    elif qtype is None:
        raise TypeError(f"expected a Tensor, a gguf.ReaderTensor or bytes with a qtype, found {type(tensor).__name__}")
    else:
        return from_data(tensor, qtype, shape)
    format = packed.layout.format
    if qtype is not None and find_format(qtype) is not format:
        raise ValueError(f"qtype must be the tensor's own, {format.name}, found {find_format(qtype).name}")
    if shape is None:
        return packed
    layout = layout_of(format, as_shape(shape), packed.layout.nbytes)
    if packed.layout.padded and layout.shape[-1:] != packed.layout.shape[-1:]:
        raise ValueError(f"shape must keep the padded rows of {packed.layout.shape}, found {layout.shape}")
    return PackedData(packed.data, layout)
