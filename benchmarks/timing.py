"""Timers, and data that defeats the L2."""

import math
import statistics
import time
from collections.abc import Callable

import cupy

ROTATED_BYTES = 400_000_000
"""Eight times an H100's L2: by the time a buffer's turn comes again, none of it is cached."""

_STALL = cupy.RawKernel(
    'extern "C" __global__ void stall(long long cycles) { for (auto t = clock64(); clock64() - t < cycles;) {} }',
    "stall",
)
_STALL_CYCLES = 4_000_000


def copies_past_l2(nbytes: int, rotated_bytes: int = ROTATED_BYTES) -> int:
    return max(2, math.ceil(rotated_bytes / nbytes))


def repeats(replay_us: float) -> tuple[int, int]:
    """For a graph that takes so long: the replays in a round, which lasts a millisecond or more, and the rounds."""
    return math.ceil(1000 / replay_us), 5 if replay_us < 2000 else 3


def random_bytes(count: int, finite: bool = True) -> cupy.ndarray:
    """If `finite`, bit 6 of each is clear, so that no scale in them is Inf or NaN."""
    words = cupy.random.randint(0, 2**31 - 1, count // 2 + 1, dtype=cupy.int32)
    return words.astype(cupy.uint16).view(cupy.uint8)[:count] & (0xBF if finite else 0xFF)


def random_floats(*shape: int, dtype: str = "float16") -> cupy.ndarray:
    return cupy.random.standard_normal(shape, dtype=cupy.float32).astype(dtype)


def stream_us(call: Callable[[int], object], calls: int = 12, rounds: int = 5) -> float:
    """Median device microseconds per `call(i)`, launched one by one. `i` counts up, to rotate buffers."""
    times = []
    for turn in range(rounds + 1):
        start, stop = cupy.cuda.Event(), cupy.cuda.Event()
        first = turn * (calls + 1)
        _STALL((1,), (1,), (_STALL_CYCLES,))  # lets the host run ahead, so that only the device's time counts
        call(first)
        start.record()
        for i in range(first + 1, first + 1 + calls):
            call(i)
        stop.record()
        stop.synchronize()
        times.append(cupy.cuda.get_elapsed_time(start, stop) * 1e3 / calls)
    return float(statistics.median(times[1:]))


def graph_us(call: Callable[[int], object], calls: int) -> float:
    """Median device microseconds per call, when `call(0)` to `call(calls - 1)` replay as one CUDA graph."""
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for i in range(calls):
            call(i)
        stream.begin_capture()
        for i in range(calls):
            call(i)
        graph = stream.end_capture()

        def replay(_: int) -> None:
            graph.launch(stream)

        return stream_us(replay, *repeats(stream_us(replay, calls=1, rounds=1))) / calls


def host_us(call: Callable[[], object], calls: int = 200, rounds: int = 7) -> float:
    """Median host microseconds per call, starting each round with an idle GPU."""
    times = []
    for _ in range(rounds):
        cupy.cuda.Device().synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) * 1e6 / calls)
    return statistics.median(times)
