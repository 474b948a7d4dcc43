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
from qdequant.files.replacing import atomic_write
from qdequant.files.writer import HeaderBuilder
from qdequant.formats import PlainFormat
from qdequant.ops.dequantize import dequantize
from qdequant.ops.quantize import Pending, start_quantize
from qdequant.quantizer.error import SquaredError, compare_later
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
    squares: SquaredError


def execute(plan: Plan, target: str, *, progress: bool) -> dict[str, SquaredError]:
    """Writes the file, and gives each tensor's error."""
    builder = HeaderBuilder(target, plan.keys, (tensor.name for tensor in plan.tensors))
    offsets = {
        tensor.name: builder.add(tensor.name, tensor.format, tensor.source.shape).offset for tensor in plan.tensors
    }
    header, squares = builder.header(), dict.fromkeys(offsets, SquaredError())
    nbytes = len(header) + builder.data_bytes
    with (
        atomic_write(target, functools.partial(_refuse_inputs, plan.inputs), nbytes) as file,
        progress_bar("quantize", sum(tensor.source.nbytes for tensor in plan.tensors), shown=progress) as advance,
        futures.ThreadPoolExecutor(_WRITERS, thread_name_prefix="qdequant-write") as writers,
    ):
        file.write(header)
        file.truncate(nbytes)  # which makes the padding

        def submit(slab: Slab) -> futures.Future[SquaredError]:
            position = len(header) + offsets[slab.tensor.name] + slab.tensor.format.bytes_of(slab.first_value)
            return writers.submit(_write, _start(get_backend(), slab), file.name, position)

        for slab, written in _ahead((slab, submit(slab)) for tensor in plan.tensors for slab in slabs_of(tensor)):
            squares[slab.tensor.name] += written.result()
            advance(slab.data.size)
    return squares


def _refuse_inputs(inputs: Sequence[str], final: Path) -> None:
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
    if slab.tensor.is_copy:
        return lambda: _Result(_finite(copy_of(slab.data), slab), SquaredError())
    # Unlike `to_device`, this reads even a small slab from the file: pages that are read through the map stay resident.
    (data,) = backend.memory.upload_all([[slab.data]], lambda nbytes: None)
    source = Tensor(data, slab.tensor.source.format.qtype, slab.shape)
    values = dequantize(source)
    result, check = _convert(backend, source, values, slab)
    on_host, squares = backend.memory.download_later(result.data), compare_later(backend, values, result)

    def finish() -> _Result:
        check()
        return _Result(_finite(on_host(), slab), squares())

    return finish


def _convert(backend: Backend, source: Tensor, values: Array, slab: Slab) -> Pending:
    """`values` is the source in float32."""
    if slab.tensor.format.name == "F32":
        return Pending(Tensor(values, "F32", slab.shape), lambda: None)
    importance = guess_importance(backend, values) if slab.tensor.guesses_importance else slab.importance
    return start_quantize(source, slab.tensor.format.qtype, importance=importance, part=slab.part)


def _finite(data: Bytes, slab: Slab) -> Bytes:
    """Checks the floats that `quantize` has not seen."""
    format = slab.tensor.format
    is_unseen = slab.tensor.is_copy or format.name == "F32"
    if is_unseen and isinstance(format, PlainFormat) and format.dtype_name in FLOAT_NAMES:
        are_finite = np.isfinite(data.view(float_type(format.dtype_name)))
        if not are_finite.all():
            raise slab.part.not_finite(int(are_finite.argmin()), 1)
    return data


def _write(finish: Callable[[], _Result], path: str, position: int) -> SquaredError:
    data, squares = finish()
    with Path(path).open("r+b") as file:
        file.seek(position)
        file.write(data.data)
        file.flush()
        if hasattr(os, "posix_fadvise"):  # starts the disk on these pages now, so that the last fsync has little left
            os.posix_fadvise(file.fileno(), position, data.size, os.POSIX_FADV_DONTNEED)
    return squares
