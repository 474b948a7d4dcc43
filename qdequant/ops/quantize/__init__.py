"""`quantize`: checks the arguments, queues the work, and reports the values that no block can hold."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qdequant.device import get_backend
from qdequant.device.torch_rules import breaks_torch_graph
from qdequant.formats import Format
from qdequant.ops.quantize.faults import TensorPart, raise_fault
from qdequant.ops.quantize.inputs import as_importance, as_values, shape_of, slabs_of
from qdequant.ops.quantize.launch import launch_quantize
from qdequant.ops.quantize.recipes import SEARCHED_TYPES, WRITABLE_TYPES, writable_format
from qdequant.tensor import Tensor, data_of

__all__ = ["SEARCHED_TYPES", "WRITABLE_TYPES", "Pending", "quantize", "start_quantize"]


@breaks_torch_graph
def quantize(x: Any, qtype: object, *, importance: Any = None, stream: object = None) -> Tensor:
    """`x` in a ggml type, as a tensor on the GPU. It waits for the GPU, except while a CUDA graph is captured.

    Args:
        x: `(..., k)` in float32, float16 or bfloat16, on the host or the device, or a `Tensor` of any type. `k` is
            whole blocks.
        qtype: A `gguf.GGMLQuantizationType`, its id or its name.
        importance: `(k,)`, or `(E, k)` for `(E, n, k)`: the weight of each column's squared error.
        stream: A CuPy or torch stream, or a handle. By default CuPy's current one.

    Raises:
        ValueError: A block holds NaN or Inf, or its scale would overflow.
    """
    return start_quantize(x, qtype, importance=importance, stream=stream).result()


class Pending(NamedTuple):
    """A `quantize` whose work is queued."""

    tensor: Tensor
    """The result, ready for later work on the same stream. Blocks that `check` refuses decode to NaN or Inf."""
    check: Callable[[], None]
    """A function that waits for this work alone, and raises what `quantize` would. Any thread may call it."""

    def result(self) -> Tensor:
        self.check()
        return self.tensor


def start_quantize(
    x: Any, qtype: object, *, importance: Any = None, stream: object = None, part: TensorPart | None = None
) -> Pending:
    """`quantize` without the wait. Arguments on the host have been read when it returns."""
    format, backend = writable_format(qtype), get_backend()
    with backend.driver.scope(stream, data_of(x), importance):
        values = as_values(backend, x)
        shape = shape_of(values)
        _check_shape(shape, format)
        if importance is not None:
            importance = as_importance(backend, importance, shape)
        out = backend.memory.allocate((format.bytes_of(math.prod(shape)),), np.uint8)
        tensor = Tensor(out, format.qtype, shape, x.name if isinstance(x, Tensor) else "")
        if not out.size:
            return Pending(tensor, lambda: None)
        faults = launch_quantize(backend, format, shape, slabs_of(backend, values), importance, out)
        if backend.driver.is_capturing():
            return Pending(tensor, lambda: None)
        indices = backend.memory.download_later(faults)
    parts = part or TensorPart("x", shape), TensorPart("importance", getattr(importance, "shape", ()))
    return Pending(tensor, lambda: raise_fault(indices(), format, *parts))


def _check_shape(shape: tuple[int, ...], format: Format) -> None:
    if not shape:
        raise ValueError("x must have at least one axis, found shape ()")
    if shape[-1] % format.block_values:
        expected = f"whole {format.name} blocks of {format.block_values} values"
        raise ValueError(f"the last axis of x must be {expected}, found shape {shape}")
