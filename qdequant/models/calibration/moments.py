"""Gathers how the columns of each product's input go together, which lets the quantizer offset one error by another."""

from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np

from qdequant.device import Array, Backend
from qdequant.dtypes import FLOAT32
from qdequant.models.layers.linear import Linear
from qdequant.models.layerwise.model import LayerwiseModel, ProductInput
from qdequant.models.layerwise.steps import even_parts, spread
from qdequant.sizes import ceil_div

_MOST_TOKENS = 2**16
_MOST_COLUMNS, _COLUMN_MULTIPLE = 8192, 256
"""Wider inputs are cut into groups, which bounds the memory and the time."""


class Moments(NamedTuple):
    names: list[str]
    """The file's names for the matrices that take this input."""
    groups: list[Array]
    """`x.T @ x` for each run of columns in turn. Each row of `x` has a norm of 1, or a few huge ones would be all."""
    rows: int


def gather_moments(model: LayerwiseModel, wanted: Container[str]) -> Iterator[Moments]:
    """Those of the single matrices among the `wanted`. It runs each stage only once the last one's have been taken."""
    chunks = spread(model.chunks, min(ceil_div(_MOST_TOKENS, model.chunks.shape[1]), model.most_chunks))
    found: dict[Linear, Moments] = {}

    def add(product: ProductInput) -> None:
        linear, x, ids = product
        in_file = (model.file_names.get(name) for name in linear.names)
        if ids is None and (names := [name for name in in_file if name and name in wanted]):
            groups = _products_of_columns(model.backend, x[:, : linear.in_features])
            for group, earlier in zip(groups, found[linear].groups if linear in found else (), strict=False):
                group += earlier
            found[linear] = Moments(names, groups, chunks.size)

    for _ in model.observe(chunks, add, None, with_head=True):
        while found:
            yield found.pop(next(iter(found)))


def _products_of_columns(backend: Backend, x: Array) -> list[Array]:
    columns, xp = x.T.astype(FLOAT32, order="C"), backend.xp
    columns /= xp.sqrt((columns * columns).sum(axis=0)) + np.finfo(FLOAT32).tiny
    groups = []
    for part in even_parts(ceil_div(len(columns), _COLUMN_MULTIPLE), _MOST_COLUMNS // _COLUMN_MULTIPLE):
        own = columns[part.start * _COLUMN_MULTIPLE : part.stop * _COLUMN_MULTIPLE]
        groups.append(backend.memory.allocate((len(own), len(own)), FLOAT32))
        backend.multiply_transposed(own, own, groups[-1])
    return groups
