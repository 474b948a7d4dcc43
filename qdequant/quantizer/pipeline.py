"""Carries out a plan, with three stages at work at once.

This thread has the upload's threads read a slab, still in its stored type, and queues its kernels. Meanwhile the GPU
quantizes the slab before, and other threads wait for earlier ones and write each to its place in the file.
"""

import collections
import errno
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from qdequant.device import Array, Backend, get_backend
from qdequant.device.host_bytes import Bytes, copy_of
from qdequant.dtypes import FLOAT_NAMES, float_type
from qdequant.files.progress import progress_bar
from qdequant.files.replacing import whole_or_not_at_all
from qdequant.files.writer import Outline
from qdequant.formats import PlainFormat
from qdequant.ops.dequantize import dequantize
from qdequant.ops.quantize import Pending, start_quantize
from qdequant.quantizer.error import Squares, compare_later
from qdequant.quantizer.guess import guess_importance
from qdequant.quantizer.plan import Plan
from qdequant.quantizer.slabs import Slab, slabs_of
from qdequant.tensor import Tensor

_Item = TypeVar("_Item")

_WRITERS = 4
_SLABS_UNDER_WAY = 6
"""Each holds a pinned buffer. CuPy's pool keeps one of each power of two, so each may come to cost two full slabs."""


class _Result(NamedTuple):
    data: Bytes
    squares: Squares


def execute(plan: Plan, target: str, *, progress: bool) -> dict[str, Squares]:
    """Writes the file, and gives each tensor's error."""
    outline = Outline(target, plan.keys, (job.source.name for job in plan.jobs))
    offsets = {job.source.name: outline.add(job.source.name, job.format, job.source.shape).offset for job in plan.jobs}
    header, squares = outline.header(), dict.fromkeys(offsets, Squares())
    nbytes = len(header) + outline.data_bytes
    with (
        whole_or_not_at_all(target, functools.partial(_spare, plan.inputs), nbytes) as file,
        progress_bar("quantize", sum(job.source.nbytes for job in plan.jobs), shown=progress) as advance,
        futures.ThreadPoolExecutor(_WRITERS, thread_name_prefix="qdequant-write") as writers,
    ):
        file.write(header)
        file.truncate(nbytes)  # which makes the padding

        def submit(slab: Slab) -> futures.Future[Squares]:
            position = len(header) + offsets[slab.job.source.name] + slab.job.format.bytes_of(slab.first_value)
            return writers.submit(_write, _start(get_backend(), slab), file.name, position)

        for slab, written in _ahead((slab, submit(slab)) for job in plan.jobs for slab in slabs_of(job)):
            squares[slab.job.source.name] += written.result()
            advance(slab.data.size)
    return squares


def _spare(inputs: Sequence[str], final: Path) -> None:
    if final.exists() and any(map(final.samefile, inputs)):
        raise FileExistsError(errno.EEXIST, "the output would replace the input")


def _ahead(items: Iterator[_Item]) -> Iterator[_Item]:
    """Gives each only after the next few have been started."""
    started: collections.deque[_Item] = collections.deque()
    for item in items:
        started.append(item)
        if len(started) == _SLABS_UNDER_WAY:
            yield started.popleft()
    yield from started


def _start(backend: Backend, slab: Slab) -> Callable[[], _Result]:
    """Queues a slab's work, and gives what waits for just that."""
    if slab.job.is_copy:
        return lambda: _Result(_finite(copy_of(slab.data), slab), Squares())
    # Unlike `to_device`, this reads even a small slab from the file: pages that are read through the map stay resident.
    (data,) = backend.memory.upload_all([[slab.data]], lambda nbytes: None)
    source = Tensor(data, slab.job.source.format.qtype, slab.shape)
    values = dequantize(source)
    tensor, check = _convert(backend, source, values, slab)
    on_host, squares = backend.memory.download_later(tensor.data), compare_later(backend, values, tensor)

    def finish() -> _Result:
        check()
        return _Result(_finite(on_host(), slab), squares())

    return finish


def _convert(backend: Backend, source: Tensor, values: Array, slab: Slab) -> Pending:
    """`values` is the source in float32."""
    if slab.job.format.name == "F32":
        return Pending(Tensor(values, "F32", slab.shape), lambda: None)
    importance = guess_importance(backend, values) if slab.job.guesses_importance else slab.importance
    return start_quantize(source, slab.job.format.qtype, importance=importance, subject=slab.subject)


def _finite(data: Bytes, slab: Slab) -> Bytes:
    """Checks the floats that `quantize` has not seen."""
    format = slab.job.format
    is_unseen = slab.job.is_copy or format.name == "F32"
    if is_unseen and isinstance(format, PlainFormat) and format.dtype_name in FLOAT_NAMES:
        are_finite = np.isfinite(data.view(float_type(format.dtype_name)))
        if not are_finite.all():
            raise slab.subject.not_finite(int(are_finite.argmin()), 1)
    return data


def _write(finish: Callable[[], _Result], path: str, position: int) -> Squares:
    data, squares = finish()
    with Path(path).open("r+b") as file:
        file.seek(position)
        file.write(data.data)
        file.flush()
        if hasattr(os, "posix_fadvise"):  # starts the disk on these pages now, so that the last fsync has little left
            os.posix_fadvise(file.fileno(), position, data.size, os.POSIX_FADV_DONTNEED)
    return squares
