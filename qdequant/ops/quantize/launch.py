"""Queues the kernel of a type on each slab."""

import math
from collections.abc import Iterable

import numpy as np

from qdequant.device import Array, Backend, Geometry
from qdequant.device.sources import shared_module
from qdequant.dtypes import FLOAT_NAMES, float_name
from qdequant.formats import Format
from qdequant.ops.quantize.faults import FAULTS, NOWHERE
from qdequant.ops.quantize.source import PARAMETERS, THREADS, source_for
from qdequant.sizes import ceil_div


def launch_quantize(
    backend: Backend, format: Format, shape: tuple[int, ...], slabs: Iterable[Array], importance: Array, out: Array
) -> Array:
    """Fills the flat bytes `out`. Gives a device array with the first flat index of each of `FAULTS`."""
    text, values_per_thread_block = source_for(format, importance is not None)
    kernel = shared_module(backend.driver, text).entry("quantize", PARAMETERS)
    faults = backend.memory.upload_to_scratch(np.full(len(FAULTS), NOWHERE, np.uint64))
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
        position = {"first_value": first_value, "out": out[format.bytes_of(first_value) :]}
        values = {"x": slab, "x_type": _type_number(slab), "blocks": slab.size // format.block_values}
        kernel.launch(geometry, shared | position | values)
        first_value += slab.size
    return faults


def _type_number(array: Array) -> int:
    return FLOAT_NAMES.index(float_name(array.dtype))
