"""The host's part in `experts=`: broadcasting without a copy, and uploading only what was picked."""

import functools
import math

import numpy as np

from qdequant.device import Array, Backend
from qdequant.ops.linear.call import Walk
from qdequant.tensor.packed import PackedData


def broadcast(backend: Backend, array: Array, own: tuple[int, ...], full: tuple[int, ...]) -> tuple[Array, Walk]:
    """Broadcasts the contiguous `array`'s first axes from `own` to `full`. It is copied only if no `Walk` can do so."""
    if walk := _find_walk(own, full):
        return array, walk
    repeated = backend.xp.broadcast_to(array, full + array.shape[len(own) :])
    return backend.memory.contiguous(repeated), Walk(1, math.prod(full))


@functools.lru_cache(maxsize=4096)
def _find_walk(own: tuple[int, ...], full: tuple[int, ...]) -> Walk | None:
    padded = (1,) * (len(full) - len(own)) + own
    varying = [axis for axis, size in enumerate(padded) if size > 1]
    start, stop = (varying[0], varying[-1] + 1) if varying else (0, 0)
    return Walk(math.prod(full[stop:]), math.prod(own)) if padded[start:stop] == full[start:stop] else None


def picked_experts(backend: Backend, ids: Array, expert_weights: Array | None, experts: int) -> Array:
    """The numbers of the picked experts, on the host and in order. This waits for the stream."""
    picked = backend.memory.download(ids)
    if expert_weights is not None:
        picked = picked[backend.memory.download(expert_weights) != 0]
    return np.unique(picked[(picked >= 0) & (picked < experts)])


def upload_experts(backend: Backend, weight: PackedData, picked: Array) -> PackedData:
    """Uploads the picked experts to their places in full-size scratch, so plan and result are a device weight's."""
    host, size = weight.flat_bytes(), weight.layout.slice_bytes
    scratch = backend.memory.scratch(host.shape, np.uint8)
    for run in np.split(picked, np.flatnonzero(np.diff(picked) > 1) + 1) if picked.size else ():
        place = slice(int(run[0]) * size, int(run[-1] + 1) * size)
        backend.memory.write(scratch[place], host[place])
    return PackedData(scratch, weight.layout)
