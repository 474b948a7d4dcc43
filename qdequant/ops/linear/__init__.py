"""`linear`: checks the arguments, and hands them to the product that the plan chooses."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from qdequant.arguments import check_apart, check_choice, contiguous_floats, index_array, output_array
from qdequant.device import AMPERE, Array, Backend, get_backend
from qdequant.device.torch_rules import breaks_torch_graph
from qdequant.dtypes import float_name
from qdequant.ops.linear import checks, operands
from qdequant.ops.linear.call import ACTIVATIONS, PRECISIONS, X_COLUMN_MULTIPLE, Arrays, Options, Routing, Stored
from qdequant.ops.linear.experts import broadcast
from qdequant.ptx import VECTOR_BYTES
from qdequant.tensor import as_packed
from qdequant.tensor.layout import Layout
from qdequant.tensor.packed import PackedData

_NO_OPTIONS = Options()


@breaks_torch_graph
def linear(
    x: Any,
    weight: Any,
    *,
    experts: Any = None,
    bias: Any = None,
    gate: Any = None,
    activation: str = "silu",
    expert_weights: Any = None,
    add: Any = None,
    precision: str = "float16",
    out: Any = None,
    stream: object = None,
) -> Array:
    """`x @ weight.T`, with the weights still packed. The options apply in their order, in float32.

    Args:
        x: (..., k) on the device, in float32, float16 or bfloat16.
        weight: A `Tensor` or `gguf.ReaderTensor` of shape (n, k), or (E, n, k) with `experts`. One on the host is
            uploaded on each call.
        experts: Device integers that broadcast against `x.shape[:-1]` and pick each row's matrix. An id outside
            0 to E - 1 gives NaN.
        bias: Device floats of shape (n,), or (E, n) with `experts`, to add to the product.
        gate: A second weight of the same shape. The result is multiplied by `activation(x @ gate.T)`.
        activation: "silu", "gelu" or "gelu_tanh".
        expert_weights: Device floats of the shape of `experts`, which scale each pick. The picks' last axis is then
            summed. A pick whose weight is 0 is skipped, whatever its id.
        add: Device floats of the result's shape, to add at the end. It may be `out`.
        precision: "float16", or "int8" to allow 8-bit products wherever they are faster. Those err by about 1%.
        out: A C-contiguous device array to fill and return.
        stream: A CuPy or torch stream, or a handle. By default CuPy's current one.

    Returns:
        (..., n) in the dtype of `x`.
    """
    backend = get_backend()
    check_choice(activation, "activation", ACTIVATIONS)
    check_choice(precision, "precision", PRECISIONS)
    data = checks.data_of_weight(weight, "weight"), None if gate is None else checks.data_of_weight(gate, "gate")
    with backend.driver.scope(stream, x, *data, experts, bias, expert_weights, add, out):
        weight, x = as_packed(weight), backend.interop.adopt(x, "x")
        float_name(x.dtype, "x")
        ids = None if experts is None else index_array(backend, experts, "experts")
        rows = checks.rows_shape(x.shape, weight.layout, None if ids is None else ids.shape)
        if expert_weights is not None:
            expert_weights = checks.expert_weights_for(backend, expert_weights, ids, rows)
        shape = (*(rows if expert_weights is None else rows[:-1]), weight.layout.shape[-2])
        if bias is not None:
            bias = contiguous_floats(backend, bias, "bias", weight.layout.shape[:-1], "the shape {}")
        if gate is not None and (gate := as_packed(gate)).layout.shape != weight.layout.shape:
            raise ValueError(f"gate must have the weight's shape {weight.layout.shape}, found {gate.layout.shape}")
        if add is not None:
            add = contiguous_floats(backend, add, "add", shape, "the result's shape {}")

        target = backend.memory.allocate(shape, x.dtype) if out is None else output_array(backend, out, shape, x.dtype)
        arrays = Arrays(x, weight.data, None if gate is None else gate.data, ids, expert_weights, bias, add, target)
        if out is not None:
            _check_overlaps(backend, arrays)
        if target.size and weight.layout.nbytes and 0 not in rows:
            multiply(backend, arrays, weight, gate, activation, rows, precision == "int8")
        elif target.size:
            _multiply_nothing(backend, arrays, weight.layout.shape, activation, rows)
    return target if out is None else out


def _check_overlaps(backend: Backend, arrays: Arrays) -> None:
    x, weights, gate, ids, expert_weights, bias, add, out, *_ = arrays
    if backend.memory.is_contiguous(x):  # any other is copied first
        check_apart(backend, out, x, "x")
    check_apart(backend, out, weights, "weight")
    if gate is not None:
        check_apart(backend, out, gate, "gate")
    if ids is not None:
        check_apart(backend, out, ids, "experts")
        check_apart(backend, out, expert_weights, "expert_weights")
    if bias is not None:
        check_apart(backend, out, bias, "bias")
    if add is not None and (backend.memory.address(add), add.itemsize) != (backend.memory.address(out), out.itemsize):
        check_apart(backend, out, add, "add, unless it is the same array")


def multiply(
    backend: Backend,
    arrays: Arrays,
    weight: PackedData,
    gate: PackedData | None,
    activation: str,
    rows: checks.Shape,
    allows_int8: bool = False,
) -> None:
    """`linear` on checked arguments that are not empty. The result may be of another float type than `x`."""
    x, _, _, ids, expert_weights, bias, add, out, *_ = arrays
    x, weight = operands.ready_x(backend, x), operands.ready_weight(backend, weight, ids, expert_weights)
    address, options = backend.memory.address, _NO_OPTIONS
    if bias is not None or add is not None:
        options = Options(bias=_dtype_name(bias), add=_dtype_name(add))
    if out.dtype != x.dtype:
        options = options._replace(out=float_name(out.dtype))
    if gate is not None:
        gate = operands.ready_weight(backend, gate, ids, expert_weights)
        options = options._replace(gate=Stored(gate.layout, address(gate.data) % VECTOR_BYTES), activation=activation)
    if ids is not None:
        if expert_weights is not None:
            expert_weights, _ = broadcast(backend, expert_weights, ids.shape, rows)
        x, x_walk = broadcast(backend, x, x.shape[:-1], rows)
        ids, id_walk = broadcast(backend, ids, ids.shape, rows)
        options = options._replace(routing=Routing(ids.itemsize, id_walk, x_walk, _dtype_name(expert_weights)))
    device, skew = backend.driver.current_device(), address(weight.data) % VECTOR_BYTES
    is_out_aligned = address(out) % (VECTOR_BYTES if allows_int8 else 2 * out.itemsize) == 0
    if add is not None:
        is_out_aligned &= address(add) % (VECTOR_BYTES if allows_int8 else 2 * add.itemsize) == 0
    if allows_int8:
        options = options._replace(allows_int8=True)
    product = _product(backend, device, weight.layout, skew, x.dtype, rows, is_out_aligned, options)
    product(Arrays(x, weight.data, None if gate is None else gate.data, ids, expert_weights, bias, add, out))


def _dtype_name(array: Array | None) -> str | None:
    return None if array is None else float_name(array.dtype)


def _multiply_nothing(
    backend: Backend, arrays: Arrays, shape: checks.Shape, activation: str, rows: checks.Shape
) -> None:
    """`linear` with no columns, experts or picks. Zeros stand in for them, so that the options apply as ever."""
    *experts, n, _ = shape
    if all(option is None for option in (arrays.bias, arrays.gate, arrays.expert_weights, arrays.add)):
        operands.fill_empty_product(backend, arrays.ids, shape[0], arrays.out)  # which any GPU can do
        return
    if 0 in rows:  # no picks are as good as one that is skipped
        rows = (*rows[:-1], 1)
        ids, expert_weights = (operands.zeros(backend, (1,), np.dtype(dtype)) for dtype in (np.int32, np.float32))
        arrays = arrays._replace(ids=ids, expert_weights=expert_weights)
    if experts == [0]:  # every id is out of range
        ids = backend.memory.scratch(arrays.ids.shape, np.int32)
        ids.fill(-1)
        experts, arrays = [1], arrays._replace(ids=ids, bias=None)
    x = operands.zeros(backend, (*rows, X_COLUMN_MULTIPLE), arrays.x.dtype)
    weight = operands.zero_weight(backend, (*experts, n))
    multiply(backend, arrays._replace(x=x), weight, None if arrays.gate is None else weight, activation, rows)


@functools.lru_cache(maxsize=4096)
def _product(
    backend: Backend,
    device: int,
    layout: Layout,
    skew: int,
    dtype: np.dtype[Any],
    rows: checks.Shape,
    is_out_aligned: bool,
    options: Options,
) -> Callable[[Arrays], None]:
    """The loaded product, cached since planning takes longer than launching. `device` is only a key for that cache."""
    # Imported on first use, so that a program that only dequantizes starts sooner.
    from qdequant.ops.linear.problem import describe_call
    from qdequant.ops.linear.product import Launcher, load_product
    from qdequant.ops.linear.slabs import SlabProduct

    gpu = backend.driver.properties()
    call = describe_call(Stored(layout, skew), float_name(dtype), rows, is_out_aligned, options)
    if options._replace(allows_int8=False) != _NO_OPTIONS:
        given = {"experts": options.routing, "bias": options.bias, "gate": options.gate, "add": options.add}
        gpu.require(AMPERE, f"linear with {' and '.join(name for name, value in given.items() if value)}")
    if gpu.compute_capability < AMPERE:
        return SlabProduct(backend, call.problem)
    return load_product(Launcher(backend.driver, backend.driver.chain, backend.memory.scratch), call)
