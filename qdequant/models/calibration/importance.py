"""Gathers an importance matrix: for each column of each matrix, the sum of the squares of the inputs that meet it."""

import math
from collections.abc import Callable

import numpy as np

from qdequant.device import Array
from qdequant.dtypes import FLOAT16
from qdequant.files.imatrix import Sums
from qdequant.models.layers.kernels import KernelFile, Kernels
from qdequant.models.layers.linear import Linear
from qdequant.models.layerwise.model import LayerwiseModel, ProductInput
from qdequant.models.layerwise.steps import even_parts
from qdequant.ptx import LANES
from qdequant.sizes import ceil_div
from qdequant.structs import Struct, pointer

_WARPS = 16
_PARAMETERS = Struct(
    "SquareParameters",
    x=pointer("const void"),
    ids=pointer("const unsigned int"),  # null for a single matrix
    sums=pointer("float"),
    counts=pointer("unsigned int"),
    rows=np.uint32,
    columns=np.uint32,
    id_count=np.uint32,
    x_repeat=np.uint32,  # how many rows in turn take one row of `x`
    x_stride=np.uint32,
)


def gather_importance(model: LayerwiseModel, with_head: bool) -> dict[str, Sums]:
    """By the model's names for its tensors, in the order of their use. A long text takes several passes."""
    squares, found = SquareSums(model.kernels), dict[str, Sums]()
    earlier = squares.take_later()

    def collect(wait: Callable[[], dict[str, Sums]]) -> None:
        found.update({name: found[name] + sums if name in found else sums for name, sums in wait().items()})

    for part in even_parts(len(model.chunks), model.most_chunks):
        for _ in model.observe(model.chunks[part.start : part.stop], squares.add, "importance", with_head):
            collect(earlier)  # a stage late, so that the GPU does not wait for the host
            earlier = squares.take_later()
    collect(earlier)
    return found


class SquareSums:
    def __init__(self, kernels: Kernels) -> None:
        self._memory, self._totals = kernels.backend.memory, dict[Linear, tuple[Array, Array]]()
        files = (KernelFile("square_sums.cu", {"WARPS": _WARPS, "IS_FLOAT16": own}, (_PARAMETERS,)) for own in (0, 1))
        self._kernels = [kernels.kernel(file, "add_squares", _WARPS * LANES) for file in files]

    def add(self, product: ProductInput) -> None:
        linear, x, ids = product
        matrices, columns = math.prod(linear.matrices[0].layout.shape[:-2]), linear.in_features
        if linear not in self._totals:
            zeros = np.zeros((matrices, columns), np.float32), np.zeros(matrices, np.uint32)
            self._totals[linear] = self._memory.upload(zeros[0]), self._memory.upload(zeros[1])
        sums, counts = self._totals[linear]
        rows = len(x) * (1 if ids is None else ids.shape[-1])
        self._kernels[x.dtype == FLOAT16](
            (ceil_div(columns, LANES), matrices, 1),
            x=x,
            ids=ids,
            sums=sums,
            counts=counts,
            rows=rows,
            columns=columns,
            id_count=1 if ids is None else ids.size,
            x_repeat=rows // math.prod(x.shape[:-1]),
            x_stride=x.strides[-2] // x.itemsize,
        )

    def take_later(self) -> Callable[[], dict[str, Sums]]:
        """Gives what waits for all that has been added since the last time."""
        waits = {linear: [*map(self._memory.download_later, own)] for linear, own in self._totals.items()}
        self._totals.clear()

        def wait() -> dict[str, Sums]:
            found: dict[str, Sums] = {}
            for linear, (sums, counts) in waits.items():
                if not np.isfinite(squares := sums().copy()).all():  # the copy lets go of the pinned memory
                    raise FloatingPointError(f"the inputs of {linear.names[0]} must be finite, found NaN or Inf")
                # The heads' counts are all alike, and in llama.cpp only one.
                found |= dict.fromkeys(linear.names, Sums.of(squares, counts()[: 1 if linear.is_per_head else None]))
            return found

        return wait
