"""A LoRA on a table whose rows are looked up."""

import numpy as np

from qdequant.device import Array
from qdequant.models.layers.context import LayerLoader
from qdequant.models.layers.gather import embed
from qdequant.models.layers.linear import Linear
from qdequant.ops.linear.call import X_COLUMN_MULTIPLE


class TableUpdate:
    """Looks up rows of B, and multiplies them by A. It does nothing for a table that the adapter leaves alone."""

    def __init__(self, loader: LayerLoader, name: str, ids_per_token: int = 0) -> None:
        """With `ids_per_token`, the ids have a second axis."""
        self._backend, self._product = loader.kernels.backend, None
        if update := loader.weights.adaptation.of_table(name):
            padding = [(0, 0), (0, -update.rank % X_COLUMN_MULTIPLE)]
            b, a = (
                loader.weights.matrix_of(np.pad(factor.reshape(-1, update.rank), padding))
                for factor in (update.b * update.gains, update.transposed().b)
            )
            self._b = b
            self._product = Linear(loader, {}, a, None, "float32", adds_to_residual=True, heads=ids_per_token)
            loader.kernels.table_formats.add(b.layout.format.name)

    def __call__(self, rows: Array, ids: Array) -> Array:
        """Changes the ids' rows in place."""
        if self._product:
            self._product(embed(self._backend, self._b, ids).reshape(*ids.shape, -1), residual=rows)
        return rows
