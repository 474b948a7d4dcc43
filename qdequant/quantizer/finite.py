"""Checks for NaN and Inf in the values that no quantize kernel reads: those that are copied, or widened to float32."""

from collections.abc import Callable

import numpy as np

from qdequant.device import Array, Backend, Geometry
from qdequant.device.host_bytes import Bytes
from qdequant.device.sources import instantiate, shared_module
from qdequant.formats import PlainFormat
from qdequant.ops.quantize.faults import NOWHERE, TensorPart
from qdequant.sizes import ceil_div
from qdequant.structs import Struct, pointer

_THREADS, _MOST_BLOCKS = 256, 1024
_PARAMETERS = Struct("Parameters", values=pointer("const float"), first=pointer("unsigned long long"), count=np.uint64)
_SOURCE = instantiate("quantizer/not_finite.cu", {"THREADS": _THREADS}, [_PARAMETERS])


def check_finite(data: Bytes, format: PlainFormat, part: TensorPart) -> None:
    """Raises `ValueError` for the first NaN or Inf in host bytes."""
    import ml_dtypes  # slow to import

    are_finite = np.isfinite(data.view(getattr(ml_dtypes, format.dtype_name, format.dtype_name)))
    if not are_finite.all():
        raise part.not_finite(int(are_finite.argmin()), 1)


def check_finite_later(backend: Backend, values: Array, block_values: int, part: TensorPart) -> Callable[[], None]:
    """Queues the check of contiguous float32 on the device. Returns a function that waits for it, and may raise."""
    first = backend.memory.upload_to_scratch(np.full(1, NOWHERE, np.uint64))
    geometry = Geometry((min(ceil_div(values.size, 4 * _THREADS), _MOST_BLOCKS), 1, 1), (_THREADS, 1, 1))
    kernel = shared_module(backend.driver, _SOURCE).entry("find_not_finite", _PARAMETERS)
    kernel.launch(geometry, {"values": values, "first": first, "count": values.size})
    on_host = backend.memory.download_later(first)

    def check() -> None:
        if (index := int(on_host()[0])) != NOWHERE:
            raise part.not_finite(index, block_values)

    return check
