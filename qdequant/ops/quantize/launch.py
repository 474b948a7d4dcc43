"""Queues the kernel of a type on each slab, and turns the faults that it finds into errors."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from qdequant.device import Array, Backend, Geometry
from qdequant.device.sources import shared_module
from qdequant.dtypes import FLOAT_NAMES, float_name
from qdequant.formats import Format
from qdequant.ops.quantize.source import FAULTS, PARAMETERS, THREADS, source_for
from qdequant.sizes import ceil_div

_NOWHERE = np.iinfo(np.uint64).max


def launch_quantize(
    backend: Backend, format: Format, shape: tuple[int, ...], slabs: Iterable[Array], importance: Array, out: Array
) -> Array:
    """Fills the flat bytes `out`. Gives a device array with the first place of each of `FAULTS`."""
    text, values_per_thread_block = source_for(format, importance is not None)
    kernel = shared_module(backend.driver, text).entry("quantize", PARAMETERS)
    faults = backend.memory.upload_to_scratch(np.full(len(FAULTS), _NOWHERE, np.uint64))
    per_expert = importance is not None and importance.ndim > 1
    shared = {
        "importance": importance,
        "importance_type": 0 if importance is None else _type_number(importance),
        "columns": shape[-1],
        "matrix_values": math.prod(shape[1:] if per_expert else shape),
        "faults": faults,
    }
    first_value = 0
    for slab in slabs:
        geometry = Geometry((ceil_div(slab.size, values_per_thread_block), 1, 1), (THREADS, 1, 1))
        place = {"first_value": first_value, "out": out[format.bytes_of(first_value) :]}
        values = {"x": slab, "x_type": _type_number(slab), "blocks": slab.size // format.block_values}
        kernel.launch(geometry, shared | place | values)
        first_value += slab.size
    return faults


def raise_fault(places: npt.NDArray[Any], format: Format, shape: tuple[int, ...], importance_shape: Any) -> None:
    """`places` is the host's copy of what `launch_quantize` gave."""
    not_finite, bad_importance, too_large = (None if place == _NOWHERE else int(place) for place in places)
    if not_finite is not None:
        raise ValueError(f"x must be finite, found NaN or Inf in {_span('x', not_finite, format.block_values, shape)}")
    if bad_importance is not None:
        span = _span("importance", bad_importance, format.block_values, importance_shape)
        raise ValueError(f"importance must be finite and not negative, found a value that is not in {span}")
    if too_large is not None:
        span = _span("x", too_large, format.block_values, shape)
        cause = "its float16 scale would overflow" if format.block_values > 1 else "it would round to Inf"
        raise ValueError(f"x must be in the range of {format.name}, found {span} too large: {cause}")


def _span(name: str, place: int, block_values: int, shape: tuple[int, ...]) -> str:
    """The block around a flat index, as Python would index it."""
    *leading, column = map(int, np.unravel_index(place - place % block_values, shape))
    columns = f"{column}:{column + block_values}" if block_values > 1 else column
    return f"{name}[{', '.join(map(str, [*leading, columns]))}]"


def _type_number(array: Array) -> int:
    return FLOAT_NAMES.index(float_name(array.dtype))
