"""ggml's CUDA back end as a timed peer, through the shared libraries in a given folder."""

import contextlib
import ctypes
import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import cupy

from benchmarks.libraries import load_library
from benchmarks.timing import copies_past_l2, random_bytes, random_floats, repeats

F32, F16, I32 = 0, 1, 26
_USAGE_WEIGHTS = 1
_LOG_LEVEL_ERROR = 4
_CONTEXT_BYTES = 64 << 20
_CONVERTER_NAMES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


class _ContextParameters(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "ggml_init": (c_void_p, _ContextParameters),
    "ggml_free": (None, c_void_p),
    "ggml_new_tensor_4d": (c_void_p, c_void_p, c_int, *[c_int64] * 4),
    "ggml_mul_mat": (c_void_p,) * 4,
    "ggml_mul_mat_id": (c_void_p,) * 5,
    "ggml_flash_attn_ext": (*[c_void_p] * 6, *[c_float] * 3),
    "ggml_new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_backend_alloc_ctx_tensors": (c_void_p,) * 3,
    "ggml_backend_buffer_set_usage": (None, c_void_p, c_int),
    "ggml_backend_buffer_free": (None, c_void_p),
    "ggml_backend_graph_compute_async": (c_int, c_void_p, c_void_p),
    "ggml_backend_synchronize": (None, c_void_p),
    "ggml_backend_supports_op": (c_bool, c_void_p, c_void_p),
    "ggml_get_data": (c_void_p, c_void_p),
    "ggml_nbytes": (c_size_t, c_void_p),
    "ggml_row_size": (c_size_t, c_int, c_int64),
}


def _log_errors(level: int, text: bytes, _: object) -> None:
    if level == _LOG_LEVEL_ERROR:
        print(text.decode(), end="", file=sys.stderr)


_LOGGER = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(_log_errors)


@functools.cache
def open_ggml(folder: Path | None) -> "Ggml | None":
    return None if folder is None else Ggml(folder)


def version_in(folder: Path) -> str:
    """A build for the CPU will do."""
    ask = load_library(folder, "libggml-base").ggml_version
    ask.restype = c_char_p
    return str(ask().decode())


class Ggml:
    def __init__(self, folder: Path) -> None:
        self.api, self._cuda = load_library(folder, "libggml-base"), load_library(folder, "libggml-cuda")
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self.api, name)
            function.restype, function.argtypes = result, arguments
        self.api.ggml_log_set(_LOGGER, None)
        self._cuda.ggml_backend_cuda_init.restype = c_void_p
        self.backend = self._cuda.ggml_backend_cuda_init(cupy.cuda.runtime.getDevice())
        if not self.backend:
            raise RuntimeError("ggml could not start its CUDA back end")

    def dequantizer(self, qtype: int, dtype: str) -> Callable[[cupy.ndarray, cupy.ndarray], None] | None:
        """ggml's kernel as `f(source, out)` on the current stream, if it has one."""
        lookup = getattr(self._cuda, f"_Z21ggml_get_to_{_CONVERTER_NAMES[dtype]}_cuda9ggml_type")
        lookup.restype = c_void_p
        if not (address := lookup(qtype)):
            return None
        launch = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64, c_void_p)(address)
        return lambda source, out: launch(source.data.ptr, out.data.ptr, out.size, cupy.cuda.get_current_stream().ptr)

    @contextlib.contextmanager
    def weights(self, qtype: int, shape: tuple[int, ...], sources: Sequence[cupy.ndarray]) -> Iterator[list[int]]:
        """A tensor with each source's bytes, in a buffer that is marked as llama.cpp marks a model's."""
        with _Context(self) as context:
            tensors = [context.input(qtype, shape, source) for source in sources]
            self.api.ggml_backend_buffer_set_usage(context.allocate(), _USAGE_WEIGHTS)
            yield tensors

    def linear_us(self, weights: Sequence[int], x: cupy.ndarray) -> float | None:
        """One product with `x`, which ggml takes in float32."""
        with _Context(self) as context:
            rows = context.input(F32, x.shape, x)
            return context.time_us([self.api.ggml_mul_mat(context.handle, weight, rows) for weight in weights])

    def experts_us(self, weights: Sequence[int], x: cupy.ndarray, picks: Sequence[cupy.ndarray]) -> float | None:
        """The same for `x` of shape (tokens, 1, k), with int32 ids of shape (tokens, picks) for each weight."""
        with _Context(self) as context:
            rows = context.input(F32, x.shape, x)
            results = [
                self.api.ggml_mul_mat_id(context.handle, weight, rows, context.input(I32, ids.shape, ids))
                for weight, ids in zip(weights, picks, strict=True)
            ]
            return context.time_us(results)

    def attention_us(self, qtype: int, batch: int, length: int, heads: int, kv_heads: int, dim: int) -> float | None:
        """One decode step over a contiguous cache."""
        nbytes = batch * length * kv_heads * self.api.ggml_row_size(qtype, dim)
        with _Context(self) as context:
            q = context.input(F32, (batch, heads, 1, dim), random_floats(batch * heads * dim, dtype="float32"))
            mask = context.input(F16, (batch, 1, 1, length), cupy.zeros(batch * length, cupy.float16))

            def side() -> int:
                data = random_floats(nbytes // 2) if qtype == F16 else random_bytes(nbytes)
                return context.input(qtype, (batch, kv_heads, length, dim), data)

            results = [
                self.api.ggml_flash_attn_ext(context.handle, q, side(), side(), mask, dim**-0.5, 0, 0)
                for _ in range(copies_past_l2(2 * nbytes))
            ]
            return context.time_us(results)


class _Context:
    """Tensors in one buffer on the device."""

    def __init__(self, ggml: Ggml) -> None:
        self._api, self._backend = ggml.api, ggml.backend
        self.handle = self._api.ggml_init(_ContextParameters(_CONTEXT_BYTES, None, True))
        self._inputs: dict[int, cupy.ndarray] = {}
        self._buffer = None

    def __enter__(self) -> "_Context":
        return self

    def __exit__(self, *_: object) -> None:
        self._api.ggml_backend_buffer_free(self._buffer)
        self._api.ggml_free(self.handle)

    def input(self, qtype: int, shape: tuple[int, ...], data: cupy.ndarray) -> int:
        """`shape` is in NumPy's order, the reverse of ggml's."""
        tensor: int = self._api.ggml_new_tensor_4d(self.handle, qtype, *(*reversed(shape), 1, 1, 1)[:4])
        if (nbytes := self._api.ggml_nbytes(tensor)) != data.nbytes:
            raise ValueError(f"ggml's tensor of shape {shape} takes {nbytes} bytes, found {data.nbytes}")
        self._inputs[tensor] = data
        return tensor

    def allocate(self) -> int:
        """Makes the buffer, and fills in the inputs."""
        self._buffer = buffer = self._api.ggml_backend_alloc_ctx_tensors(self.handle, self._backend)
        if not buffer:
            raise MemoryError("ggml could not allocate its tensors")
        runtime = cupy.cuda.runtime
        for tensor, data in self._inputs.items():
            runtime.memcpy(self._api.ggml_get_data(tensor), data.data.ptr, data.nbytes, runtime.memcpyDeviceToDevice)
        cupy.cuda.Device().synchronize()
        return int(buffer)

    def time_us(self, results: list[int]) -> float | None:
        """For one of `results`, which are copies of an operation on different data."""
        if not self._api.ggml_backend_supports_op(self._backend, results[0]):
            return None
        graph = self._api.ggml_new_graph_custom(self.handle, 2 * len(results) + len(self._inputs), False)
        for result in results:
            self._api.ggml_build_forward_expand(graph, result)
        self.allocate()
        self._compute_us(graph, 2)  # ggml captures a CUDA graph on the second run, and replays it from then on
        replays, rounds = repeats(self._compute_us(graph, 1))
        # The difference leaves out the host's time to start and to wait, as our own timers do.
        times = [self._compute_us(graph, 1 + replays) - self._compute_us(graph, 1) for _ in range(rounds)]
        return statistics.median(times) / replays / len(results)

    def _compute_us(self, graph: int, times: int) -> float:
        start = time.perf_counter()
        for _ in range(times):
            if status := self._api.ggml_backend_graph_compute_async(self._backend, graph):
                raise RuntimeError(f"ggml failed with status {status}")
        self._api.ggml_backend_synchronize(self._backend)
        return (time.perf_counter() - start) * 1e6
