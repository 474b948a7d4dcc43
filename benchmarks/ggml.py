"""ggml's CUDA back end as a timed peer, through the shared libraries in a given folder."""

import ctypes
import functools
import statistics
import sys
import time
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import cupy

from benchmarks.timing import copies_past_l2, random_bytes, random_floats

F32, F16 = 0, 1
_LOG_LEVEL_ERROR = 4
_CONTEXT_BYTES = 64 << 20
_CONVERTER_NAMES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


class _ContextParameters(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "ggml_version": (c_char_p,),
    "ggml_init": (c_void_p, _ContextParameters),
    "ggml_free": (None, c_void_p),
    "ggml_new_tensor_4d": (c_void_p, c_void_p, c_int, *[c_int64] * 4),
    "ggml_mul_mat": (c_void_p,) * 4,
    "ggml_flash_attn_ext": (*[c_void_p] * 6, *[c_float] * 3),
    "ggml_new_graph": (c_void_p, c_void_p),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_backend_alloc_ctx_tensors": (c_void_p,) * 3,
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


class Ggml:
    def __init__(self, folder: Path) -> None:
        self.api, self._cuda = _library(folder, "libggml-base"), _library(folder, "libggml-cuda")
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

    def linear_us(self, qtype: int, n: int, k: int, rows: int) -> float | None:
        """One product of an (n, k) weight with `rows` rows, which ggml takes in float32."""
        with _Graph(self) as graph:
            x = graph.input(F32, k, rows)
            for _ in range(copies_past_l2(n * self.api.ggml_row_size(qtype, k))):
                graph.results.append(self.api.ggml_mul_mat(graph.context, graph.input(qtype, k, n), x))
            return graph.time_us()

    def attention_us(self, qtype: int, batch: int, length: int, heads: int, kv_heads: int, dim: int) -> float | None:
        """One decode step over a contiguous cache."""
        with _Graph(self) as graph:
            q = graph.input(F32, dim, 1, heads, batch)
            mask = graph.input(F16, length, 1, 1, batch, zeros=True)
            for _ in range(copies_past_l2(2 * batch * length * kv_heads * self.api.ggml_row_size(qtype, dim))):
                k, v = (graph.input(qtype, dim, length, kv_heads, batch) for _ in range(2))
                graph.results.append(self.api.ggml_flash_attn_ext(graph.context, q, k, v, mask, dim**-0.5, 0, 0))
            return graph.time_us()


class _Graph:
    """Copies of one operation on different data. ggml replays them as a CUDA graph after its warm-up."""

    def __init__(self, ggml: Ggml) -> None:
        self._api, self._backend = ggml.api, ggml.backend
        self.context = self._api.ggml_init(_ContextParameters(_CONTEXT_BYTES, None, True))
        self.results: list[int] = []
        self._inputs: list[tuple[int, int, bool]] = []
        self._buffer = None

    def __enter__(self) -> "_Graph":
        return self

    def __exit__(self, *_: object) -> None:
        self._api.ggml_backend_buffer_free(self._buffer)
        self._api.ggml_free(self.context)

    def input(self, qtype: int, *shape: int, zeros: bool = False) -> int:
        tensor: int = self._api.ggml_new_tensor_4d(self.context, qtype, *(*shape, 1, 1, 1)[:4])
        self._inputs.append((tensor, qtype, zeros))
        return tensor

    def time_us(self, replays: int = 5, warm_rounds: int = 2, rounds: int = 5) -> float | None:
        if not self._api.ggml_backend_supports_op(self._backend, self.results[0]):
            return None
        graph = self._api.ggml_new_graph(self.context)
        for result in self.results:
            self._api.ggml_build_forward_expand(graph, result)
        self._fill_inputs()
        times = []
        for _ in range(warm_rounds + rounds):
            start = time.perf_counter()
            for _ in range(replays):
                if status := self._api.ggml_backend_graph_compute_async(self._backend, graph):
                    raise RuntimeError(f"ggml failed with status {status}")
            self._api.ggml_backend_synchronize(self._backend)
            times.append((time.perf_counter() - start) * 1e6 / replays / len(self.results))
        return statistics.median(times[warm_rounds:])

    def _fill_inputs(self) -> None:
        self._buffer = self._api.ggml_backend_alloc_ctx_tensors(self.context, self._backend)
        for tensor, qtype, zeros in self._inputs:
            size = self._api.ggml_nbytes(tensor)
            if zeros:
                data = cupy.zeros(size, cupy.uint8)
            elif qtype in (F32, F16):
                data = random_floats(size // 4, dtype="float32") if qtype == F32 else random_floats(size // 2)
            else:
                data = random_bytes(size)
            runtime = cupy.cuda.runtime
            runtime.memcpy(self._api.ggml_get_data(tensor), data.data.ptr, size, runtime.memcpyDeviceToDevice)
        cupy.cuda.Device().synchronize()


def _library(folder: Path, stem: str) -> ctypes.CDLL:
    paths = sorted(folder.glob(f"{stem}.so*"))
    if not paths:
        raise FileNotFoundError(f"{folder} holds no {stem}.so")
    return ctypes.CDLL(str(paths[0]), ctypes.RTLD_GLOBAL)
