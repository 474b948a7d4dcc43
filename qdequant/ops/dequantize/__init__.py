"""`dequantize`: checks the arguments and picks the rows."""

from typing import Any

import numpy as np

from qdequant.arguments import check_apart, output_array
from qdequant.device import Array, get_backend
from qdequant.device.torch_rules import breaks_torch_graph
from qdequant.dtypes import FLOAT32, float_name, float_type
from qdequant.ops.dequantize.launch import launch_dequantize
from qdequant.ops.dequantize.rows import pick_rows
from qdequant.tensor import as_packed, data_of


@breaks_torch_graph
def dequantize(
    tensor: Any,
    qtype: object = None,
    *,
    dtype: object = None,
    shape: Any = None,
    rows: Any = None,
    out: Any = None,
    stream: object = None,
) -> Array:
    """The values of a ggml-quantized tensor on the GPU, with the same bits as the CPU reference.

    Args:
        tensor: A `Tensor`, a `gguf.ReaderTensor`, or packed bytes on the host or the device.
        qtype: The type of packed bytes: a `gguf.GGMLQuantizationType`, its id or its name.
        dtype: float32, float16 or bfloat16. By default that of `out`, or else float32.
        shape: The values' shape, where the tensor or the bytes do not give it.
        rows: A slice or integer array that picks along the first axis. A device index out of range gives NaN.
        out: A C-contiguous device array to fill and return.
        stream: A CuPy or torch stream, or a handle. By default CuPy's current one.
    """
    backend = get_backend()
    with backend.driver.scope(stream, data_of(tensor), rows, out):
        packed = as_packed(tensor, qtype, shape)
        out_type = None if dtype is None else float_type(dtype)
        indices = None
        if rows is not None:
            packed, indices = pick_rows(backend, packed, rows)
        layout = packed.layout
        out_shape = layout.shape if indices is None else indices.shape + layout.shape[1:]
        if out is None:
            out = target = backend.memory.allocate(out_shape, FLOAT32 if out_type is None else out_type)
        else:
            target = output_array(backend, out, out_shape, out_type)
            check_apart(backend, target, packed.data, "tensor")
            if indices is not None:
                check_apart(backend, target, indices, "rows")
        if layout.nbytes:
            launch_dequantize(backend, packed.on_device(backend), target, indices)
        else:  # any index into nothing is out of range
            float_name(target.dtype, "out")
            target[...] = np.nan
    return out
