"""Launches the fused product."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from qdequant.device import Array, Backend, Kernel
from qdequant.dtypes import float_name
from qdequant.formats import BlockFormat
from qdequant.layout import Layout
from qdequant.ops.linear import kernel
from qdequant.ops.linear.tiling import GROUP_ROWS, TILE_ROWS, blocks_per_group, choose_tiling
from qdequant.ptx import VECTOR_BYTES
from qdequant.sizes import ceil_div
from qdequant.tensor import Packed


class _Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int]
    block: tuple[int]
    shared_bytes: int
    numbers: tuple[object, ...]


def multiply(backend: Backend, x: Array, weight: Packed, ids: Array | None, out: Array) -> None:
    x = _as_whole_vectors(backend, x)
    expert_arguments: tuple[Any, ...] = ()
    if ids is not None:
        x, x_walk = _walk(backend, x, x.shape[:-1], out.shape[:-1])
        ids, id_walk = _walk(backend, ids, ids.shape, out.shape[:-1])
        expert_arguments = (ids, ids.itemsize, weight.layout.shape[0], *x_walk, *id_walk)
    skew, rows = backend.address(weight.data) % VECTOR_BYTES, out.size // out.shape[-1]
    launch = _plan(backend, backend.current_device(), weight.layout, skew, x.dtype, rows, x.shape[-1])
    arguments = (weight.data, x, out, *launch.numbers, *expert_arguments)
    launch.kernel(launch.grid, launch.block, arguments, shared_mem=launch.shared_bytes)


def _as_whole_vectors(backend: Backend, x: Array) -> Array:
    """The kernel reads rows in aligned vectors, so an odd length is filled up with zeros."""
    k = x.shape[-1]
    if not (missing := -k % (VECTOR_BYTES // x.itemsize)):
        return backend.contiguous(x, VECTOR_BYTES)
    padded = backend.scratch((*x.shape[:-1], k + missing), x.dtype)
    padded[..., :k], padded[..., k:] = x, 0
    return padded


def _walk(backend: Backend, array: Array, own: tuple[int, ...], full: tuple[int, ...]) -> tuple[Array, tuple[int, int]]:
    """`repeat` and `count`, so that item `i // repeat % count` of `array` is item `i` of its broadcast to `full`."""
    padded = (1,) * (len(full) - len(own)) + own
    varying = [axis for axis, size in enumerate(padded) if size > 1]
    start, stop = (varying[0], varying[-1] + 1) if varying else (0, 0)
    if padded[start:stop] == full[start:stop]:
        return array, (math.prod(full[stop:]), math.prod(own))
    return backend.contiguous(backend.xp.broadcast_to(array, full + array.shape[len(own) :])), (1, math.prod(full))


@functools.lru_cache(maxsize=4096)
def _plan(backend: Backend, device: int, layout: Layout, skew: int, dtype: np.dtype[Any], rows: int, k: int) -> _Launch:
    """`device` is only a key: each GPU has its own modules."""
    gpu, n, with_experts = backend.properties(), layout.shape[-2], len(layout.shape) == 3
    groups, tiles = rows if with_experts else ceil_div(rows, GROUP_ROWS), ceil_div(n, TILE_ROWS)
    one_row = groups == rows and isinstance(layout.format, BlockFormat)
    tiling = choose_tiling(layout.format, k, math.gcd(skew, layout.row_bytes, VECTOR_BYTES), one_row)
    blocks = blocks_per_group(tiling, tiles, groups, gpu)
    module = backend.load_ptx(kernel.write_module(tiling, float_name(dtype), with_experts))
    return _Launch(
        module.kernel(kernel.KERNEL, tiling.shared_bytes),
        (groups * blocks,),
        (tiling.threads,),
        tiling.shared_bytes,
        backend.prepare(n, k, layout.row_bytes, rows, groups, *divmod(tiles, blocks)),
    )
