"""Packed weights, and the forms in which callers may pass them."""

import operator
from typing import Any, NamedTuple, NoReturn

import gguf
import numpy as np

from qdequant.device import Array, Backend, get_backend, is_on_gpu
from qdequant.device.host_bytes import check_intact
from qdequant.errors import FormatError
from qdequant.formats import find_format
from qdequant.formats.description import QType
from qdequant.layout import Layout, as_shape, layout_of, layout_of_array


class Packed(NamedTuple):
    """`data` is a C-contiguous array of any shape and dtype: NumPy's on the host, or the back end's."""

    data: Array
    layout: Layout

    def flat_bytes(self) -> Array:
        return self.data.reshape(-1).view(np.uint8)

    def slices(self, start: int, leading: tuple[int, ...]) -> "Packed":
        """A view of consecutive slices along the first axis, arranged in the shape `leading`."""
        layout = self.layout.with_leading(leading)
        if layout.nbytes == self.layout.nbytes:
            return Packed(self.data, layout)
        first_byte = start * self.layout.slice_bytes
        return Packed(self.flat_bytes()[first_byte : first_byte + layout.nbytes], layout)

    def on_device(self, backend: Backend) -> "Packed":
        if isinstance(self.data, backend.xp.ndarray):
            if backend.xp is np:  # the emulator reads a mapped file where it lies
                check_intact(self.data)
            return self
        return Packed(backend.upload(self.flat_bytes()), self.layout)


class Tensor:
    """Packed bytes of one ggml type, on the host or the device. Contiguous `data` is neither copied nor changed.

    `shape` is the values' shape. Without it, the last axis of `data` is read as whole blocks.
    """

    def __init__(self, data: Any, qtype: object, shape: Any = None, name: str = "") -> None:
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, found {name!r}")
        packed = _pack(data, qtype, shape)
        self._packed = Packed(packed.flat_bytes(), packed.layout)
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

    def to_device(self) -> "Tensor":
        """This tensor on the current GPU, still packed: itself, if it is on a GPU already."""
        data, layout = self._packed
        if not isinstance(data, np.ndarray):
            return self
        return self._with(Packed(get_backend().upload(data), layout))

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
        """NumPy would otherwise wrap the tensor in an array of one object."""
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

    def _with(self, packed: Packed) -> "Tensor":
        tensor = Tensor.__new__(Tensor)
        tensor._packed, tensor._name = packed, self._name
        return tensor


def data_of(tensor: Any) -> Any:
    """The array behind any form of tensor, for finding the device that holds it."""
    return tensor._packed.data if isinstance(tensor, Tensor) else tensor


def as_packed(tensor: Any, qtype: object = None, shape: Any = None) -> Packed:
    """A `Tensor`, a `gguf.ReaderTensor`, or bytes with their `qtype`; reshaped, if a `shape` is given."""
    if isinstance(tensor, Tensor):
        packed = tensor._packed
    elif isinstance(tensor, gguf.ReaderTensor):
        packed = _from_reader(tensor)
    elif qtype is None:
        raise TypeError(f"expected a Tensor, a gguf.ReaderTensor or bytes with a qtype, found {type(tensor).__name__}")
    else:
        return _pack(tensor, qtype, shape)
    format = packed.layout.format
    if qtype is not None and find_format(qtype) is not format:
        raise ValueError(f"qtype must be the tensor's own, {format.name}, found {find_format(qtype).name}")
    if shape is None:
        return packed
    layout = layout_of(format, as_shape(shape), packed.layout.nbytes)
    if packed.layout.padded and layout.shape[-1:] != packed.layout.shape[-1:]:
        raise ValueError(f"shape must keep the padded rows of {packed.layout.shape}, found {layout.shape}")
    return Packed(packed.data, layout)


def _pack(data: Any, qtype: object, shape: Any) -> Packed:
    format = find_format(qtype)
    array = _contiguous_array(data)
    if shape is None:
        return Packed(array, layout_of_array(format, array.shape, array.itemsize))
    return Packed(array, layout_of(format, as_shape(shape), array.nbytes))


def _contiguous_array(data: Any) -> Array:
    if type(data).__module__ == "cupy" and data.flags.c_contiguous:  # the common case, spared the look-ups below
        return data
    if is_on_gpu(data):
        backend = get_backend()
        array = backend.as_array(data, "the packed data")
        if array.flags.c_contiguous:
            return array
        with backend.scope(None, array):
            return backend.contiguous(array)
    if isinstance(data, bytes | bytearray):
        return np.frombuffer(data, np.uint8)
    if not isinstance(data, np.ndarray):
        data = _host_array(data)
    if data.dtype.byteorder == ">":
        raise FormatError(f"packed data must be little-endian, found big-endian {data.dtype}")
    if data.dtype.hasobject or data.dtype.kind == "U":
        raise TypeError(f"packed data must be bytes or numbers, found dtype {data.dtype}")
    return np.asarray(data, order="C")


def _host_array(data: Any) -> Array:
    if hasattr(data, "__dlpack__"):
        return np.from_dlpack(data)
    try:
        return np.asarray(memoryview(data))
    except TypeError:
        raise TypeError(f"packed data must be an array or bytes, found {type(data).__name__}") from None


def _from_reader(tensor: gguf.ReaderTensor) -> Packed:
    # The packed bytes have no byte order of their own, but the reader's view of the dimensions does.
    if tensor.shape.dtype.byteorder == ">":
        raise FormatError(f"tensor {tensor.name!r} comes from a big-endian file; only little-endian GGUF is supported")
    format = find_format(tensor.tensor_type)
    shape = tuple(reversed(tensor.shape.tolist()))
    data = _contiguous_array(tensor.data)
    if gguf.GGML_QUANT_SIZES[tensor.tensor_type][1] > format.block_bytes:  # gguf 0.19 maps too much of a Q8_1 tensor
        data = data.reshape(-1)[: format.bytes_of(tensor.n_elements)]
    return Packed(data, layout_of(format, shape, data.nbytes))
