"""What a kernel may find wrong with its input, and the error that says where."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from qdequant.formats import Format

FAULTS = ("not_finite", "bad_importance", "too_large")
NOWHERE = np.iinfo(np.uint64).max


class TensorPart(NamedTuple):
    """The tensor that an error names, and the flat index in it at which the checked values start."""

    name: str
    shape: tuple[int, ...]
    first_value: int = 0

    def span(self, index: int, block_values: int) -> str:
        """The block around a flat index of the part, as Python would index it."""
        if not self.shape:
            return self.name
        *leading, column = map(int, np.unravel_index(self.first_value + index - index % block_values, self.shape))
        columns = f"{column}:{column + block_values}" if block_values > 1 else column
        return f"{self.name}[{', '.join(map(str, [*leading, columns]))}]"

    def not_finite(self, index: int, block_values: int) -> ValueError:
        return ValueError(f"{self.name} must be finite, found NaN or Inf in {self.span(index, block_values)}")


def raise_fault(indices: npt.NDArray[Any], format: Format, x: TensorPart, importance: TensorPart) -> None:
    """Raises the error for a fault that a kernel found, if any. `indices` has the first index of each of `FAULTS`."""
    not_finite, bad_importance, too_large = (None if index == NOWHERE else int(index) for index in indices)
    if not_finite is not None:
        raise x.not_finite(not_finite, format.block_values)
    if bad_importance is not None:
        span = importance.span(bad_importance, format.block_values)
        raise ValueError(f"importance must be finite and not negative, found a value that is not in {span}")
    if too_large is not None:
        span = x.span(too_large, format.block_values)
        cause = "its float16 scale would overflow" if format.block_values > 1 else "it would round to Inf"
        raise ValueError(f"{x.name} must be in the range of {format.name}, found {span} too large: {cause}")
