"""Times a product in qdequant and in its peers, on equal terms."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cupy
import ml_dtypes
import numpy.typing as npt

import qdequant
from benchmarks.cases import Case, shape_text
from benchmarks.ggml import Ggml
from benchmarks.record import Row
from benchmarks.report import ratio
from benchmarks.timing import copies_past_l2, graph_us, random_floats, stream_us
from benchmarks.weights import as_tensors, many_copies, packed_bytes
from qdequant.device.memory import scratch_from
from qdequant.formats import find_format

_PROMPT_ROWS = 512
_PROMPT_ROTATED_BYTES = 150_000_000
"""Three times an H100's L2. A prompt's calls are slow, and its results pass through the L2 as well."""


@dataclass(frozen=True)
class Weights:
    """Copies of a weight, with the same bytes on our side and on ggml's."""

    ours: list[qdequant.Tensor]
    theirs: list[int]
    ggml: Ggml | None

    def compare(self, case: Case, picks: Sequence[cupy.ndarray] = ()) -> Row:
        """With experts, `picks` has the ids of each call, and call i reads copy i."""
        ours, theirs = self.linear_us(case, picks), self.ggml_us(case, picks)
        names = {"weight": shape_text(case.shape), "type": case.type, "rows": case.rows}
        return {**names, "qdequant": ours, "ggml": theirs, "x ggml": ratio(theirs, ours)}

    def linear_us(self, case: Case, picks: Sequence[cupy.ndarray] = ()) -> float:
        calls, x = len(picks) or self._calls(case), _activations(case)
        outs = cupy.empty((calls, *case.out_shape), x.dtype)  # one for each call, as ggml has

        def call(i: int) -> None:
            qdequant.linear(x, self.ours[i], experts=picks[i] if picks else None, out=outs[i], precision=case.precision)

        with _own_scratch():
            return graph_us(call, calls)

    def ggml_us(self, case: Case, picks: Sequence[cupy.ndarray] = ()) -> float | None:
        if self.ggml is None:
            return None
        x = random_floats(*case.x_shape, dtype="float32")
        if picks:
            return self.ggml.experts_us(self.theirs[: len(picks)], x, picks)
        return self.ggml.linear_us(self.theirs[: self._calls(case)], x)

    def _calls(self, case: Case) -> int:
        nbytes = self.ours[0].nbytes
        return copies_past_l2(nbytes) if case.rows < _PROMPT_ROWS else copies_past_l2(nbytes, _PROMPT_ROTATED_BYTES)


@contextlib.contextmanager
def rotated_weights(type: str, shape: tuple[int, ...], ggml: Ggml | None, copies: int = 0) -> Iterator[Weights]:
    """By default, as many copies as defeat the L2 when each is read whole."""
    cupy.get_default_memory_pool().free_all_blocks()  # ggml cannot allocate from what CuPy's pool has kept
    format = find_format(type)
    nbytes = packed_bytes(format, shape)
    sources = many_copies(nbytes, copies or copies_past_l2(nbytes))
    with contextlib.ExitStack() as stack:
        theirs = stack.enter_context(ggml.weights(format.id, shape, sources)) if ggml else []
        yield Weights(as_tensors(sources, format, shape), theirs, ggml)


def compare_rows(type: str, shape: tuple[int, ...], counts: Sequence[int], ggml: Ggml | None) -> list[Row]:
    with rotated_weights(type, shape, ggml) as weights:
        return [weights.compare(Case(type, shape, rows)) for rows in counts]


def cublas_us(case: Case) -> float:
    """On float16 weights, launched one by one, since CuPy refuses to capture cuBLAS."""
    weights, x = _float16_weights(*case.shape), _activations(case)
    outs = [cupy.empty(case.out_shape, x.dtype) for _ in weights]
    return stream_us(lambda i: cupy.matmul(x, weights[i % len(weights)].T, out=outs[i % len(outs)]))


@functools.lru_cache(maxsize=1)
def _float16_weights(n: int, k: int) -> list[cupy.ndarray]:
    return [random_floats(n, k) for _ in range(copies_past_l2(2 * n * k))]


def _activations(case: Case) -> cupy.ndarray:
    if not case.bfloat16:
        return random_floats(*case.x_shape)
    high_halves = random_floats(*case.x_shape, dtype="float32").view(cupy.uint32) >> 16
    return high_halves.astype(cupy.uint16).view(ml_dtypes.bfloat16)


@contextlib.contextmanager
def _own_scratch() -> Iterator[None]:
    """The calls take turns with it, as in any capture. The library would keep it for good, and a suite has many."""
    pool = cupy.cuda.MemoryPool()

    def allocate(shape: tuple[int, ...], dtype: npt.DTypeLike) -> cupy.ndarray:
        with cupy.cuda.using_allocator(pool.malloc):
            return cupy.empty(shape, dtype)

    with scratch_from(allocate):
        yield
    pool.free_all_blocks()
