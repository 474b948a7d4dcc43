"""Carries out a plan, with three stages at work at once.

This thread has the upload's threads read a slab, still in its stored type, and queues its kernels. Meanwhile the GPU
quantizes the slab before, and other threads wait for earlier ones and write each to its place in the file.
"""

import collections
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from pathlib import Path
from typing import NamedTuple, TypeVar

from qdequant.device import Array, Backend, get_backend
from qdequant.device.host_bytes import Bytes, copy_of
from qdequant.files.progress import progress_bar
from qdequant.files.replacing import atomic_write, refuse_inputs
from qdequant.formats import PlainFormat
from qdequant.ops.dequantize import dequantize
from qdequant.ops.quantize import Pending, start_quantize
from qdequant.quantizer.error import SquaredError, compare_later
from qdequant.quantizer.feedback import Feedback
from qdequant.quantizer.finite import check_finite, check_finite_later
from qdequant.quantizer.guess import guess_importance
from qdequant.quantizer.plan import Plan
from qdequant.quantizer.slabs import Slab, slabs_of
from qdequant.tensor import Tensor

_Item = TypeVar("_Item")

_WRITERS = 4
_SLABS_UNDER_WAY = 6
"""The most slabs in flight. Each holds a pinned buffer, which may come to cost two full slabs in CuPy's pool."""


class _Result(NamedTuple):
    data: Bytes
    squares: SquaredError


def execute(
    plan: Plan, target: str, *, progress: bool, feedbacks: Iterable[tuple[str, Feedback]] = ()
) -> dict[str, SquaredError]:
    """Writes the file, and gives each tensor's error. The tensors that `feedbacks` names come first, in its order."""
    builder = plan.header(target)
    offsets = {entry.name: entry.offset for entry in builder.entries}
    header, squares = builder.header(), dict.fromkeys(offsets, SquaredError())
    nbytes = len(header) + builder.data_bytes
    with (
        atomic_write(target, functools.partial(refuse_inputs, plan.inputs), nbytes) as file,
        progress_bar("quantize", sum(tensor.source.nbytes for tensor in plan.tensors), shown=progress) as advance,
        futures.ThreadPoolExecutor(_WRITERS, thread_name_prefix="qdequant-write") as writers,
    ):
        file.write(header)
        file.truncate(nbytes)  # which makes the padding

        def submit(slab: Slab, feedback: Feedback | None) -> futures.Future[SquaredError]:
            position = len(header) + offsets[slab.tensor.name] + slab.tensor.format.bytes_of(slab.first_value)
            return writers.submit(_write, _start(get_backend(), slab, feedback), file.name, position)

        for slab, written in _ahead((slab, submit(slab, feedback)) for slab, feedback in _slabs(plan, feedbacks)):
            squares[slab.tensor.name] += written.result()
            advance(slab.data.size)
    return squares


def _slabs(plan: Plan, feedbacks: Iterable[tuple[str, Feedback]]) -> Iterator[tuple[Slab, Feedback | None]]:
    left = {tensor.name: tensor for tensor in plan.tensors}
    for name, feedback in feedbacks:
        if name in left:  # a fused tensor comes once for each of its parts
            yield from ((slab, feedback) for slab in slabs_of(left.pop(name)))
    yield from ((slab, None) for tensor in left.values() for slab in slabs_of(tensor))


def _ahead(items: Iterator[_Item]) -> Iterator[_Item]:
    """Yields each item only after the next few have been started."""
    started: collections.deque[_Item] = collections.deque()
    for item in items:
        started.append(item)
        if len(started) == _SLABS_UNDER_WAY:
            yield started.popleft()
    yield from started


def _start(backend: Backend, slab: Slab, feedback: Feedback | None) -> Callable[[], _Result]:
    """Queues a slab's work. Returns a function that waits for that work alone."""
    format = slab.tensor.source.format
    if slab.tensor.is_copy and isinstance(format, PlainFormat):
        return functools.partial(_copy_on_host, slab, format)
    # Unlike `to_device`, this reads even a small slab from the file: pages that are read through the map stay resident.
    (data,) = backend.memory.upload_all([[slab.data]], lambda nbytes: None)
    source = Tensor(data, format.qtype, slab.shape)
    values = dequantize(source)
    if feedback:
        result, check = feedback.start_quantize(values, slab.tensor.format, slab.part)
    else:
        result, check = _convert(backend, source, values, slab)
    on_host = backend.memory.download_later(result.data)
    squares = SquaredError if slab.tensor.is_copy else compare_later(backend, values, result)

    def finish() -> _Result:
        check()
        return _Result(on_host(), squares())

    return finish


def _copy_on_host(slab: Slab, format: PlainFormat) -> _Result:
    check_finite(data := copy_of(slab.data), format, slab.part)
    return _Result(data, SquaredError())


def _convert(backend: Backend, source: Tensor, values: Array, slab: Slab) -> Pending:
    """Queues the conversion of a slab to its new type. `values` is `source` in float32."""
    format = slab.tensor.format
    if slab.tensor.is_copy or format.name == "F32":
        result = source if slab.tensor.is_copy else Tensor(values, "F32", slab.shape)
        return Pending(result, check_finite_later(backend, values, format.block_values, slab.part))
    importance = guess_importance(backend, values) if slab.tensor.guesses_importance else slab.importance
    return start_quantize(source, format.qtype, importance=importance, part=slab.part)


def _write(finish: Callable[[], _Result], path: str, position: int) -> SquaredError:
    data, squares = finish()
    with Path(path).open("r+b") as file:
        file.seek(position)
        file.write(data.data)
        file.flush()
        if hasattr(os, "posix_fadvise"):  # starts the disk on these pages now, so that the last fsync has little left
            os.posix_fadvise(file.fileno(), position, data.size, os.POSIX_FADV_DONTNEED)
    return squares
