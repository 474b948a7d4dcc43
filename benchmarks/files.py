"""Opening, loading and converting files that lie in the page cache. Needs 10 GB in the temporary folder."""

import contextlib
import io
import mmap
import multiprocessing
import statistics
import struct
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any

import cupy
import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

import qdequant
from benchmarks.report import Cell, Options, Table, ratio
from qdequant import cli

TOKENS = 250_000
LOADED_LAYERS = 58
"""Of an 8B Llama's shape in Q4_K_M, which makes 8 GB."""
CONVERTED_LAYERS = (1, 4)

_LAYER = {
    "attn_norm": (GGMLQuantizationType.F32, (4096,)),
    "attn_q": (GGMLQuantizationType.Q4_K, (4096, 4096)),
    "attn_k": (GGMLQuantizationType.Q4_K, (1024, 4096)),
    "attn_v": (GGMLQuantizationType.Q6_K, (1024, 4096)),
    "attn_output": (GGMLQuantizationType.Q4_K, (4096, 4096)),
    "ffn_norm": (GGMLQuantizationType.F32, (4096,)),
    "ffn_gate": (GGMLQuantizationType.Q4_K, (14336, 4096)),
    "ffn_up": (GGMLQuantizationType.Q4_K, (14336, 4096)),
    "ffn_down": (GGMLQuantizationType.Q6_K, (4096, 14336)),
}


def run(options: Options) -> Iterator[Table]:
    with tempfile.TemporaryDirectory() as folder:
        for measure in _opening, _converting, _loading:
            yield measure(Path(folder))


def _opening(folder: Path) -> Table:
    table = Table("open", "Opening a file with that many tokens and as many merges, in seconds.")
    path = folder / "vocabulary.gguf"
    for tokens in (TOKENS, 10 * TOKENS):
        _write_vocabulary(path, tokens)
        ours = statistics.median(_seconds(lambda: qdequant.open(path)) for _ in range(3))
        peer = _seconds(lambda: gguf.GGUFReader(path)) if tokens == TOKENS else None
        table.rows.append({"tokens": tokens, "open": ours, "GGUFReader": peer, "speed-up": ratio(peer, ours)})
    return table


def _loading(folder: Path) -> Table:
    path = folder / "model.gguf"
    _write_model(path, LOADED_LAYERS)
    caption = (
        f"Loading {path.stat().st_size / 1e9:.1f} GB in a new process: from opening the file to the last copy's end."
    )
    table = Table("load", caption)
    for method in ("qdequant.load", "cupy.asarray"):
        with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            table.rows.append(process.submit(_measure_load, method, path).result())
    ours, peer = (row["later GB/s"] for row in table.rows)
    assert isinstance(ours, float)
    assert isinstance(peer, float)
    table.rows[0]["speed-up"] = ours / peer
    return table


def _measure_load(method: str, path: Path) -> dict[str, Cell]:
    pinned_sizes = []

    def pin(nbytes: int) -> Any:
        pinned_sizes.append(nbytes)
        return cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(nbytes, cupy.cuda.runtime.hostAllocPortable), 0)

    def load() -> object:
        if method == "qdequant.load":
            return qdequant.load(path)
        return [cupy.asarray(tensor.data) for tensor in gguf.GGUFReader(path).tensors]

    pinned_pool = cupy.cuda.PinnedMemoryPool(pin)
    cupy.cuda.set_pinned_memory_allocator(pinned_pool.malloc)
    size, speeds = path.stat().st_size, []
    for _ in range(3):
        cupy.get_default_memory_pool().free_all_blocks()
        free = cupy.cuda.runtime.memGetInfo()[0]
        start = time.perf_counter()
        tensors = load()
        cupy.cuda.Device().synchronize()
        speeds.append(size / 1e9 / (time.perf_counter() - start))
        taken = free - cupy.cuda.runtime.memGetInfo()[0]
        del tensors
    return {
        "method": method,
        "first GB/s": speeds[0],
        "later GB/s": statistics.median(speeds[1:]),
        "pinned MB": sum(pinned_sizes) / 1e6,
        "device memory over the file's size, %": 100 * (taken / size - 1),
    }


def _converting(folder: Path) -> Table:
    table = Table("convert", "Converting to float16. Host memory is the most that the resident set grew.")
    path, target = folder / "small.gguf", folder / "small.safetensors"
    for format in {qtype for qtype, _ in _LAYER.values()}:  # the CUDA context and the kernels are no part of it
        qdequant.dequantize(bytes(gguf.GGML_QUANT_SIZES[format][1]), format)
    before = _resident_bytes()
    for layers in CONVERTED_LAYERS:
        _write_model(path, layers)
        done = threading.Event()
        with futures.ThreadPoolExecutor(1) as thread:  # the command keeps the main thread, which alone gets signals
            peak = thread.submit(_peak_resident_bytes, until=done)
            try:
                seconds = _seconds(lambda: _convert(path, target))
            finally:
                done.set()
        sizes = {"input MB": path.stat().st_size / 1e6, "output MB": target.stat().st_size / 1e6}
        table.rows.append({**sizes, "seconds": seconds, "host memory MB": (max(peak.result(), before) - before) / 1e6})
        target.unlink()
    return table


def _convert(path: Path, target: Path) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        if cli.main(["convert", str(path), str(target), "--dtype", "float16"]):
            raise RuntimeError("qdequant convert failed")


def _peak_resident_bytes(until: threading.Event) -> int:
    peak = _resident_bytes()
    while not until.wait(0.005):
        peak = max(peak, _resident_bytes())
    return peak


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    del result  # freeing it is not timed
    return seconds


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _write_vocabulary(path: Path, tokens: int) -> None:
    """By hand, since `GGUFWriter` would take longer than all the measurements."""

    def string(text: str) -> bytes:
        return struct.pack("<Q", len(text)) + text.encode()

    thousand = b"".join(string(f"{i:x}" * (1 + i % 5)) for i in range(1000))
    array = struct.pack("<IIQ", GGUFValueType.ARRAY, GGUFValueType.STRING, tokens) + thousand * (tokens // 1000)
    keys = (gguf.Keys.Tokenizer.LIST, gguf.Keys.Tokenizer.MERGES)
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, len(keys)) + b"".join(string(key) + array for key in keys))


def _write_model(path: Path, layers: int) -> None:
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "llama")
    contents = {
        name: rng.integers(0, 256, gguf.quant_shape_to_byte_shape(shape, qtype), np.uint8)
        for name, (qtype, shape) in _LAYER.items()
    }
    for layer in range(layers):
        for name, (qtype, _) in _LAYER.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", contents[name], raw_dtype=qtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
