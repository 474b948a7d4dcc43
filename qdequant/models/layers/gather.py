"""Picks rows of embeddings and of hidden states, by the `dequantize` of their own type."""

from qdequant.device import Array, Backend
from qdequant.dtypes import FLOAT32, float_name
from qdequant.formats import find_format
from qdequant.models.checkpoint.weights import Matrix
from qdequant.ops.dequantize.launch import launch_dequantize
from qdequant.tensor.layout import layout_of
from qdequant.tensor.packed import BYTE, PackedData

FORMAT_NAMES = {"float16": "F16", "float32": "F32"}


def embed(backend: Backend, table: Matrix, ids: Array) -> Array:
    """A row of float32 for each id."""
    out = backend.memory.scratch((ids.size, table.layout.shape[1]), FLOAT32)
    launch_dequantize(backend, table.packed, out, ids)
    return out


def gather_rows(backend: Backend, states: Array, rows: Array) -> Array:
    """A row that does not exist gives NaN."""
    out = backend.memory.scratch((len(rows), states.shape[1]), states.dtype)
    layout = layout_of(find_format(FORMAT_NAMES[float_name(states.dtype)]), states.shape, states.nbytes)
    launch_dequantize(backend, PackedData(states.reshape(-1).view(BYTE), layout), out, rows)
    return out
