"""`dequantize` beside the floor, ggml's CUDA kernels and gguf-py."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator

import cupy
import gguf
import ml_dtypes
import numpy as np

import qdequant
from benchmarks import floor
from benchmarks.ggml import Ggml, open_ggml
from benchmarks.report import Cell, Options, Table, ratio
from benchmarks.timing import copies_past_l2, graph_us, host_us, random_bytes
from benchmarks.weights import as_tensors, packed_bytes, rotated_bytes
from qdequant.formats import FORMATS, BlockFormat, Format, find_format
from qdequant.formats.description import ForkType

SHAPE = (14336, 4096)
VOCABULARY, TOKENS = 128256, 4096
DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
_CPU_ROWS = 448

_COLD_START = """
import json, time, numpy, gguf
start = time.perf_counter()
import qdequant
imported = time.perf_counter() - start
import cupy
from qdequant.formats import FORMATS
out = cupy.empty(256, "float32")
firsts = []
for format in FORMATS:
    data = cupy.asarray(numpy.ones(256 // format.block_values * format.block_bytes, "uint8"))
    start = time.perf_counter()
    qdequant.dequantize(data, format.name, out=out).get()
    firsts.append(time.perf_counter() - start)
print(json.dumps([imported, max(firsts)]))
"""


def run(options: Options) -> Iterator[Table]:
    ggml = open_ggml(options.ggml)
    formats = [format for format in FORMATS if not isinstance(format.qtype, ForkType)]  # ggml has no such id
    blocks = [format for format in formats if isinstance(format, BlockFormat)]
    plain = [format for format in formats if not isinstance(format, BlockFormat)]
    whole = [_whole_tensors(blocks + plain, dtype, ggml) for dtype in DTYPES]
    for row in whole[0].rows:
        row["gguf-py"] = _gguf_py_us(find_format(row["type"]))
    whole[0].caption += f" gguf-py ran on one core, on {_CPU_ROWS} of the rows, and its time is scaled up."
    caption = f"Geometric means over the {len(blocks)} block types, and against ggml over those that it has."
    yield Table("summary", caption, [_summarize(table, len(blocks)) for table in whole])
    yield from whole
    yield _look_ups(blocks)
    yield _general_kernel()
    yield _overheads()


def _whole_tensors(formats: Iterable[Format], dtype: str, ggml: Ggml | None) -> Table:
    outs = _outputs(SHAPE, dtype)
    rows = [_whole_tensor(format, outs, ggml) for format in formats]
    return Table(dtype, f"{SHAPE[0]} x {SHAPE[1]} to {dtype}, in µs.", rows)


def _outputs(shape: tuple[int, int], dtype: str) -> list[cupy.ndarray]:
    nbytes = shape[0] * shape[1] * np.dtype(DTYPES[dtype]).itemsize
    return [cupy.empty(shape, DTYPES[dtype]) for _ in range(copies_past_l2(nbytes))]


def _whole_tensor(format: Format, outs: list[cupy.ndarray], ggml: Ggml | None) -> dict[str, Cell]:
    sources = rotated_bytes(format, SHAPE, finite=False)
    tensors, calls = as_tensors(sources, format, SHAPE), max(len(sources), len(outs))
    ours = graph_us(lambda i: qdequant.dequantize(tensors[i % len(tensors)], out=outs[i % len(outs)]), calls)
    limit = floor.move_us(sources, outs)
    peer = ggml.dequantizer(format.id, outs[0].dtype.name) if ggml else None
    theirs = graph_us(lambda i: peer(sources[i % len(sources)], outs[i % len(outs)]), calls) if peer else None
    return {"type": format.name, "qdequant": ours, "floor": limit, "% of floor": 100 * limit / ours, "ggml": theirs}


def _summarize(table: Table, count: int) -> dict[str, Cell]:
    rows: list[dict[str, float]] = table.rows[:count]  # type: ignore[assignment]
    shares = [row["% of floor"] for row in rows]
    speedups = [speedup for row in rows if (speedup := ratio(row["ggml"], row["qdequant"]))]
    return {
        "output": table.name,
        "% of floor": statistics.geometric_mean(shares),
        "slowest type, % of floor": min(shares),
        "times ggml": statistics.geometric_mean(speedups) if speedups else None,
    }


def _gguf_py_us(format: Format) -> float | None:
    """On one CPU core, scaled up from a part of the rows."""
    shape = (_CPU_ROWS, SHAPE[1])
    data = random_bytes(packed_bytes(format, shape)).get().reshape(_CPU_ROWS, -1)
    if not isinstance(format.qtype, gguf.GGMLQuantizationType) or format.name == "F32":  # which it merely views
        return None
    start = time.perf_counter()
    try:
        gguf.quants.dequantize(data, format.qtype)
    except NotImplementedError:
        return None
    return (time.perf_counter() - start) * 1e6 * SHAPE[0] / _CPU_ROWS


def _look_ups(formats: Iterable[Format]) -> Table:
    outs = _outputs((TOKENS, SHAPE[1]), "float16")
    caption = f"{TOKENS} random rows of {VOCABULARY} x {SHAPE[1]} to float16, in µs."
    return Table("rows", caption, [_look_up(format, outs) for format in formats])


def _look_up(format: Format, outs: list[cupy.ndarray]) -> dict[str, Cell]:
    shape = (VOCABULARY, SHAPE[1])
    tables = as_tensors(rotated_bytes(format, shape, finite=False), format, shape)
    picked = rotated_bytes(format, outs[0].shape)
    rng = np.random.default_rng(0)
    tokens = [cupy.asarray(rng.integers(0, VOCABULARY, TOKENS)) for _ in picked]
    ours = graph_us(
        lambda i: qdequant.dequantize(tables[i % len(tables)], rows=tokens[i], out=outs[i % len(outs)]), len(tokens)
    )
    limit = floor.move_us(picked, outs)
    return {"type": format.name, "qdequant": ours, "floor": limit, "% of floor": 100 * limit / ours}


def _general_kernel() -> Table:
    outs = _outputs(SHAPE, "float16")

    def time_odd_address(format: Format) -> dict[str, Cell]:
        nbytes = packed_bytes(format, SHAPE)
        tensors = as_tensors([random_bytes(nbytes + 1)[1:] for _ in range(copies_past_l2(nbytes))], format, SHAPE)
        us = graph_us(lambda i: qdequant.dequantize(tensors[i], out=outs[i % len(outs)]), len(tensors))
        return {"type": format.name, "qdequant": us}

    rows = [time_odd_address(find_format(name)) for name in ("Q4_0", "Q4_K", "Q6_K", "IQ2_XXS")]
    return Table("unaligned", f"The general kernel: {SHAPE[0]} x {SHAPE[1]} at an odd address to float16, in µs.", rows)


def _overheads() -> Table:
    format, shape = find_format("Q4_K"), (16, 256)
    data = random_bytes(packed_bytes(format, shape)).reshape(shape[0], -1)
    tensor, out = qdequant.Tensor(data, format.qtype), cupy.empty(shape, cupy.float16)
    with tempfile.TemporaryDirectory() as empty:
        cold = {**os.environ, "XDG_CACHE_HOME": empty, "CUDA_CACHE_DISABLE": "1"}
        cold |= {"PYTHONPYCACHEPREFIX": empty, "PYTHONDONTWRITEBYTECODE": ""}
        for _ in range(2):  # the first run leaves Python's bytecode, which an installed package has
            imported, first_call = json.loads(subprocess.check_output([sys.executable, "-c", _COLD_START], env=cold))
    figures = {
        "call on a Tensor, µs": host_us(lambda: qdequant.dequantize(tensor, out=out)),
        "call on bytes and a qtype, µs": host_us(lambda: qdequant.dequantize(data, format.qtype, out=out)),
        "import after numpy and gguf, ms": imported * 1e3,
        "slowest first call of a type, cold caches, ms": first_call * 1e3,
    }
    rows: list[dict[str, Cell]] = [{"what": what, "time": value} for what, value in figures.items()]
    return Table("host", "Host time, on device data with `out=`. The import finds Python's bytecode.", rows)
