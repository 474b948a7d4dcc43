"""`Packed`: how one is made, copied and stored, and which operations leave it packed."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import linear

from qdequant.device.host_bytes import Bytes, copy_bytes
from qdequant.device.torch_internals import never_compiled, without_torch_function
from qdequant.errors import FormatError
from qdequant.formats import find_format
from qdequant.formats.description import QType
from qdequant.tensor import as_packed
from qdequant.tensor.layout import as_shape, layout_of
from qdequant.torch import checks, operators, shortcuts
from qdequant.torch.blocks import Blocks
from qdequant.torch.launches import backend_for
from qdequant.torch.read_only import Operator

PICKLE_VERSION = 1


class Packed(Blocks):
    """A frozen tensor of the values' shape and dtype, which holds packed bytes.

    Args:
        source: A `qdequant.Tensor` or `gguf.ReaderTensor`. Bytes on the host are copied, and those on a GPU shared.
            A torch tensor gives `torch.nn.Parameter(source, requires_grad)`, since accelerate rebuilds a parameter by
            calling its class.
        dtype: The float type that the values have.
        device: By default, where the bytes are.
    """

    def __new__(
        cls, source: Any, *, dtype: torch.dtype | None = None, device: Any = None, requires_grad: bool = False
    ) -> Any:
        if isinstance(source, torch.Tensor):
            return torch.nn.Parameter(source.to(device=device, dtype=dtype), requires_grad)
        checks.check_float(dtype := torch.bfloat16 if dtype is None else dtype, "dtype")
        packed = as_packed(source)
        if isinstance(data := packed.flat_bytes(), np.ndarray):
            data = _upload(data, torch.device("cpu" if device is None else device))
        else:
            data = torch.from_dlpack(data).to(device=device)
        return cls._wrap(data, packed.layout.format.name, packed.layout.shape, dtype)

    @property
    def qtype(self) -> QType:
        return find_format(self._qtype).qtype

    @property
    def packed_bytes(self) -> torch.Tensor:
        """Flat uint8 in GGUF's order. Treat it as read-only."""
        return self._inner

    @property
    def nbytes(self) -> int:
        """The packed size."""
        return int(self._inner.numel())

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is linear:  # which autograd would take apart before `__torch_dispatch__`
            return _linear(*args, **kwargs)
        with without_torch_function():
            return function(*args, **kwargs)

    @classmethod
    def _shortcut(cls, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return shortcuts.take(operator, args, kwargs)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        facts = self._qtype, self._shape, self.dtype, isinstance(self, torch.nn.Parameter)
        return _unpickle, (PICKLE_VERSION, self._inner, *facts)

    def __deepcopy__(self, memo: object) -> Any:
        return torch.nn.Parameter(self.clone()) if isinstance(self, torch.nn.Parameter) else self.clone()

    def __repr__(self) -> str:
        return f"Packed({self._qtype}, shape={self._shape}, dtype={self.dtype}, device='{self.device}')"


def _upload(host: Bytes, device: torch.device) -> torch.Tensor:
    """A copy of flat bytes, which may lie in a mapped file."""
    data = torch.empty(host.size, dtype=torch.uint8, device=device)
    if data.is_cuda:
        backend = backend_for(data.device)
        with backend.driver.scope(torch.cuda.current_stream(data.device), data):
            backend.memory.write(backend.interop.adopt(data, "data"), host)
    elif data.is_cpu:
        copy_bytes(host, data.numpy())
    elif not data.is_meta:
        raise ValueError(f"device must be a CPU, a CUDA or the meta device, found {data.device}")
    return data


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Cases that the operator lacks go by way of the values."""
    if isinstance(weight, Packed) and operators.has_linear(input, weight._shape, bias):
        return operators.fast_linear(input, weight._inner, weight._qtype, weight._shape, bias)
    with without_torch_function():
        return linear(input, weight, bias)


def _unpickle(version: int, *fields: Any) -> Any:
    """Stored files name this function, so it can never move."""
    if version != PICKLE_VERSION:
        raise FormatError(f"this qdequant reads a pickled Packed of version {PICKLE_VERSION}, found {version!r}")
    data, qtype, shape, dtype, is_parameter = fields
    checks.check_dequantize(data, dtype)
    layout = layout_of(find_format(qtype), as_shape(shape), data.numel())
    packed = Packed._wrap(data.flatten(), layout.format.name, layout.shape, dtype)
    return torch.nn.Parameter(packed) if is_parameter else packed


torch.serialization.add_safe_globals([_unpickle])
