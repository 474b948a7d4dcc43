"""Tries types on a sample of each tensor's rows."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from qdequant.device import Array, Backend, get_backend
from qdequant.files.progress import progress_bar
from qdequant.formats import Format
from qdequant.ops.dequantize import dequantize
from qdequant.ops.quantize import WRITABLE_TYPES, start_quantize
from qdequant.ops.quantize.source import source_for
from qdequant.quantizer.error import SquaredError, compare_later
from qdequant.quantizer.guess import guess_importance
from qdequant.quantizer.plan import TensorPlan
from qdequant.sizes import ceil_div
from qdequant.tensor import Tensor

_SAMPLE_VALUES, _RUNS = 2**20, 8
_WEIGHT_QUANTILE = 0.99
"""A column counts for no more in an error. The few above meet one token's huge inputs, and would hide all the rest."""


class _Sample(NamedTuple):
    values: Array
    """Float32, as (matrices, rows, columns)."""
    importance: Array
    error_weights: Array


def try_types(
    tensors: Sequence[TensorPlan], options: Mapping[str, Sequence[Format]], progress: bool
) -> dict[str, dict[Format, float]]:
    """Each tensor's relative squared error in each of its options, weighted by its importance if it has any."""
    backend, errors = get_backend(), {}
    _compile(backend, {(format, bool(tensor.imatrix)) for tensor in tensors for format in options[tensor.name]})
    with progress_bar("try types", len(tensors), progress, unit="tensor") as advance:
        for tensor in tensors:
            sample = _sample(backend, tensor)
            pending = {own: _start(backend, tensor._replace(format=own), sample) for own in options[tensor.name]}
            # A type that cannot hold the values gives NaN. Whether they are finite is checked as the file is written.
            errors[tensor.name] = {
                own: np.nan_to_num(wait().relative_error ** 2, nan=1) for own, wait in pending.items()
            }
            advance(1)
    return errors


def _compile(backend: Backend, kinds: Iterable[tuple[Format, bool]]) -> None:
    sources = {source_for(*kind).text for kind in kinds if kind[0].name in WRITABLE_TYPES}
    with ThreadPoolExecutor(initializer=backend.driver.attach, initargs=(backend.driver.current_device(),)) as pool:
        list(pool.map(backend.driver.compile_cuda, sources))


def _sample(backend: Backend, tensor: TensorPlan) -> _Sample:
    """Runs of rows from all through a matrix, or from as many of a stack's."""
    *stack, rows, columns = tensor.source.shape
    matrices, format = math.prod(stack), tensor.source.format
    runs = min(_RUNS, matrices if matrices > 1 else rows)
    run_rows = min(ceil_div(_SAMPLE_VALUES, runs * columns), rows if matrices > 1 else rows // runs)
    starts = np.arange(runs) * matrices // runs * rows if matrices > 1 else np.arange(runs) * rows // runs
    pieces = [
        tensor.data[format.bytes_of(at * columns) :][: format.bytes_of(run_rows * columns)] for at in starts.tolist()
    ]
    (data,) = backend.memory.upload_all([pieces], lambda nbytes: None)
    shape = (runs, run_rows, columns) if matrices > 1 else (1, runs * run_rows, columns)
    values = dequantize(Tensor(data, format.qtype, shape))
    if (importance := tensor.importance()) is None:
        return _Sample(values, None, None)
    importance = importance.take(starts[: shape[0]] // rows, axis=0, mode="wrap")
    weights = np.minimum(importance, np.quantile(importance, _WEIGHT_QUANTILE, axis=1, keepdims=True))
    return _Sample(values, backend.memory.upload(importance), backend.memory.upload(weights.astype(np.float32)))


def _start(backend: Backend, tensor: TensorPlan, sample: _Sample) -> Callable[[], SquaredError]:
    if tensor.is_copy or tensor.format.name == "F32":
        return SquaredError
    importance = guess_importance(backend, sample.values) if tensor.guesses_importance else sample.importance
    result, _ = start_quantize(sample.values, tensor.format.qtype, importance=importance)
    return compare_later(backend, sample.values, result, sample.error_weights)
