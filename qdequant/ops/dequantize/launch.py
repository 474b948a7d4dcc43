"""Carries out the plan of a `dequantize`."""

import functools
from typing import Any

import numpy as np

from qdequant.device import Array, Backend, Kernel
from qdequant.dtypes import FLOAT_NAMES, float_name
from qdequant.ops.dequantize import kernel
from qdequant.ops.dequantize.plan import DequantizeLaunch, plan_dequantize
from qdequant.ptx import VECTOR_BYTES
from qdequant.tensor.layout import Layout
from qdequant.tensor.packed import PackedData


def launch_dequantize(
    backend: Backend, packed: PackedData, out: Array, indices: Array | None = None, divisor: Array | None = None
) -> None:
    """Fills `out` from device data. `indices` is contiguous int32 or int64; `divisor` is a float32 power of two."""
    (source, layout), address, device = packed, backend.memory.address, backend.driver.current_device()
    misalignment = address(source) % VECTOR_BYTES, address(out) % VECTOR_BYTES
    picks = None if indices is None else (indices.size, indices.itemsize)
    launches = loaded_launches(backend, device, layout, out.dtype, misalignment, picks, divisor is not None)
    for launch, entry, numbers in launches:
        if launch.first_value:
            source, out = packed.flat_bytes()[launch.first_byte :], out.reshape(-1)[launch.first_value :]
        entry.launch(launch.geometry, dict(numbers, source=source, out=out, indices=indices, divisor=divisor))


@functools.lru_cache(maxsize=4096)
def loaded_launches(
    backend: Backend,
    device: int,
    layout: Layout,
    dtype: np.dtype[Any],
    misalignment: tuple[int, int],
    picks: tuple[int, int] | None,
    divides: bool,
) -> list[tuple[DequantizeLaunch, Kernel, dict[str, int]]]:
    """Each launch with its kernel and its numbers. Remembered, since planning takes longer than launching."""
    out_type = float_name(dtype, "out")
    text = kernel.write_dividing_module(layout.format) if divides else kernel.PTX[layout.format.name]
    return [
        (
            launch,
            _entry(backend, device, text, launch.kernel, divides),
            {**launch.sizes._asdict(), "out_type": FLOAT_NAMES.index(out_type)},
        )
        for launch in plan_dequantize(layout, out_type, misalignment, picks)
    ]


@functools.cache
def _entry(backend: Backend, device: int, text: str, name: str, divides: bool) -> Kernel:
    """The loaded kernel. `device` is only a key: each GPU has its own modules."""
    return backend.driver.load_ptx(text).entry(name, kernel.parameters(name, divides))
