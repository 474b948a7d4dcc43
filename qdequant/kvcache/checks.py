"""Checks on the arrays and numbers of `append` and `attend`."""

from qdequant.arguments import flag, float_array, integer, output_array, overlaps, real, shaped_floats
from qdequant.device import Array, Backend
from qdequant.kvcache.launcher import Scoring
from qdequant.kvcache.settings import MAX_LENGTH, LayerSpec

_IN_STEP = "shape {} in this step"
_LARGEST_SCALE = 1e30
_SOFTCAP_RANGE = 1e-30, 1e30  # beyond it, the kernel's float32 quotient of scale and cap degenerates


def keys_and_values(backend: Backend, layer: LayerSpec, rows: int, k: object, v: object) -> tuple[Array, Array]:
    """The checked `k` and `v`. A latent layer's keys serve as both."""
    keys, values, latent = layer.variant
    if latent and v is not None:
        raise ValueError("a latent layer takes no v: its values are the first v_dim channels of k")
    if not latent and v is None:
        raise TypeError("v must be an array, found None: only a latent layer takes k alone")
    k = shaped_floats(backend, k, "k", (rows, layer.kv_heads, keys.width), _IN_STEP)
    return k, k if latent else shaped_floats(backend, v, "v", (rows, layer.kv_heads, values.width), _IN_STEP)


def queries(backend: Backend, layer: LayerSpec, rows: int, q: object) -> Array:
    array, width = float_array(backend, q, "q"), layer.variant.keys.width
    heads = array.shape[1] if array.ndim == 3 else 0
    if array.shape != (rows, heads, width) or not heads or heads % layer.kv_heads:
        raise ValueError(
            f"q must have shape ({rows}, a multiple of {layer.kv_heads}, {width}) in this step, found {array.shape}"
        )
    return array


def scoring(layer: LayerSpec, scale: object, softcap: object, window: object, causal: object, sinks: Array) -> Scoring:
    widest = layer.window or MAX_LENGTH
    return Scoring(
        layer.variant.keys.width**-0.5 if scale is None else real(scale, "scale", -_LARGEST_SCALE, _LARGEST_SCALE),
        0.0 if softcap is None else real(softcap, "softcap", *_SOFTCAP_RANGE),
        widest if window is None else min(integer(window, "sliding_window", 1, layer.window), widest),
        flag(causal, "causal"),
        sinks,
    )


def output(backend: Backend, out: object, shape: tuple[int, ...], q: Array, sinks: Array | None) -> Array:
    """The checked `out`. It may overlap `k` and `v`, which are copied before it is written."""
    array, memory = output_array(backend, out, shape, q.dtype), backend.memory
    is_q = q.shape == shape and memory.is_contiguous(q) and memory.address(q) == memory.address(array)
    if not is_q and overlaps(backend, q, array):
        raise ValueError("out must be q itself or lie outside it, found it between the first and last bytes of q")
    if sinks is not None and overlaps(backend, sinks, array):
        raise ValueError("out must not overlap sinks")
    return array
