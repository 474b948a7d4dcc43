"""Fills the driver's disk cache of compiled PTX, on many cores: a kernel takes it about a second."""

import contextlib
import itertools
import multiprocessing
import os
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor

import cupy
import ml_dtypes

import qdequant
from benchmarks.cases import Case
from benchmarks.geforce import as_geforce
from benchmarks.weights import packed_bytes
from qdequant.formats import find_format

_MAX_PROCESSES = 16  # each holds a context on the GPU


def compile_ahead(cases: Iterable[Case], geforce: bool = False) -> None:
    start = time.perf_counter()
    shares = defaultdict(list)
    for case in cases:  # those that are likely to have one kernel go to one process
        shares[case.type, case.rows, case.bfloat16, case.precision].append(case)
    processes = min(len(shares), os.cpu_count() or 1, _MAX_PROCESSES)
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_call_once, shares.values(), itertools.repeat(geforce)))
    print(f"Compiled in {processes} processes, in {time.perf_counter() - start:.0f} s", flush=True)


def _call_once(cases: list[Case], geforce: bool) -> None:
    with as_geforce() if geforce else contextlib.nullcontext():
        for case in cases:
            format = find_format(case.type)
            data = cupy.zeros(packed_bytes(format, case.shape), cupy.uint8)
            x = cupy.zeros(case.x_shape, ml_dtypes.bfloat16 if case.bfloat16 else cupy.float16)
            picks = cupy.zeros((case.rows, case.picks), cupy.int32) if case.picks else None
            qdequant.linear(x, qdequant.Tensor(data, format.qtype, case.shape), experts=picks, precision=case.precision)
    cupy.cuda.Device().synchronize()
    cupy.get_default_memory_pool().free_all_blocks()
