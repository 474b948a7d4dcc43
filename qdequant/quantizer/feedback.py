"""Error feedback between columns, as in GPTQ (Frantar et al., 2022), with whole blocks of a type as its steps.

If the inputs' second moments are `L @ L.T`, the weights' error `E` moves the outputs by the norm of `E @ L`. As `L` is
lower triangular, a step's part of that depends only on its own error and on later columns'. So the steps go from the
last to the first, and each aims at the values that undo what the later ones have left. Nothing undoes the first
one's error, so they are sorted by the size of their inputs.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qdequant.device import Array, Backend
from qdequant.formats import Format
from qdequant.ops.dequantize import dequantize
from qdequant.ops.quantize import Pending, start_quantize
from qdequant.ops.quantize.faults import TensorPart
from qdequant.tensor import Tensor
from qdequant.tensor.packed import BYTE

_MOST_STEP_COLUMNS = 256
_LEAST_SHRINKAGE = 0.25
"""The share of the correlations that is ignored. Trusting them more fits the calibration text, and no other."""
_FLOOR = 0.1
"""Of the median column's square, added to each. Other texts meet the columns that this one hardly does."""


class _Group(NamedTuple):
    """A run of columns, in units in which each one's input has a mean square of 1."""

    steps: list[int]
    """Their numbers in the matrix, from the least input to the most."""
    units: Array
    factor: Array
    inverses: Array
    """Of the factor's blocks on the diagonal, one for each step."""
    importance: Array


class Feedback:
    def __init__(self, backend: Backend, moments: Sequence[Array], rows: int) -> None:
        """`moments` has those of each run of columns in turn, over so many rows of input."""
        self._backend, self._step = backend, math.gcd(sum(map(len, moments)), _MOST_STEP_COLUMNS)
        self._groups = list(self._factor(moments, rows))

    def start_quantize(self, values: Array, format: Format, part: TensorPart) -> Pending:
        """`values` are some whole rows of the matrix, in float32."""
        matrix = values.reshape(-1, values.shape[-1])
        (rows, columns), step, checks = matrix.shape, self._step, []
        out = self._backend.memory.allocate((rows, columns // step, format.bytes_of(step)), BYTE)
        for group in self._groups:
            exact = self._backend.xp.hstack([matrix[:, at * step : (at + 1) * step] for at in group.steps])
            errors = self._backend.xp.empty_like(exact)
            for number, at in reversed(list(enumerate(group.steps))):
                own, later = slice(number * step, (number + 1) * step), slice((number + 1) * step, None)
                target = exact[:, own]
                if number + 1 < len(group.steps):
                    undoing = group.factor[later, own] @ group.inverses[number] / group.units[own]
                    target = target + errors[:, later] @ undoing
                place = _columns_of(part, at * step, step)
                result, check = start_quantize(target, format.qtype, importance=group.importance[own], part=place)
                errors[:, own] = (exact[:, own] - dequantize(result)) * group.units[own]
                out[:, at] = result.data.reshape(rows, -1)
                checks.append(check)

        def check_all() -> None:
            for check in checks:
                check()

        return Pending(Tensor(out.reshape(-1), format.qtype, values.shape), check_all)

    def _factor(self, moments: Sequence[Array], rows: int) -> Iterator[_Group]:
        xp, memory, step, first = self._backend.xp, self._backend.memory, self._step, 0
        for unsorted in moments:
            size, squares = len(unsorted), memory.download(unsorted.diagonal().copy())
            steps = squares.reshape(-1, step).sum(axis=1).argsort(kind="stable")
            order = np.arange(size).reshape(-1, step)[steps].ravel()
            squares, group = squares[order], unsorted.take(on_device := memory.upload(order), 0).take(on_device, 1)
            floor = _FLOOR * np.median(squares[squares > 0]) if squares.any() else 1
            units = memory.upload(np.sqrt(squares + floor, dtype=np.float32))
            trust = (1 - _LEAST_SHRINKAGE) * rows / (rows + size)  # few rows show correlations that are only chance
            group *= trust / units[:, None]
            group /= units
            group.reshape(-1)[:: size + 1] = 1
            factor = xp.linalg.cholesky(group)
            blocks = xp.stack([factor[at : at + step, at : at + step] for at in range(0, size, step)])
            importance = (blocks * blocks).sum(axis=2).reshape(-1) * units * units
            yield _Group((first + steps).tolist(), units, factor, xp.linalg.inv(blocks), importance)
            first += len(steps)


def _columns_of(part: TensorPart, first: int, count: int) -> TensorPart:
    name, (*rows, columns), first_value = part
    return TensorPart(f"{name} from column {first} on", (*rows, count), first_value // columns * count)
