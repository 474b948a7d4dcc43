"""The K/V cache without attention: its memory, `append`, `read`, `plan` and `fork`."""

from collections.abc import Iterator

import cupy

from benchmarks import floor
from benchmarks.report import Cell, Options, Table, ratio
from benchmarks.timing import copies_past_l2, graph_us, host_us, random_bytes, random_floats, stream_us
from qdequant import KVCache

WIDTHS = (16, 8, 7, 6, 5, 4, 3, 2)
KV_HEADS = 8
HEAD_DIM = 128
LAYERS = 32
APPENDED_ROWS = 8192
READ_ROWS = 32768


def random_rows(rows: int, heads: int = KV_HEADS, dim: int = HEAD_DIM, dtype: str = "float16") -> cupy.ndarray:
    return random_floats(rows, heads, dim, dtype=dtype)


def layer_bytes(positions: int, bits: int, kv_heads: int = KV_HEADS, dim: int = HEAD_DIM, sides: int = 2) -> int:
    """Keys and values of one layer: their codes, and a float16 scale for every 32."""
    values = sides * positions * kv_heads * dim
    return values * bits // 8 + (values // 16 if bits < 16 else 0)


def run(options: Options) -> Iterator[Table]:
    return (measure() for measure in (_memory, _windows, _transfers, _one_row, _host_calls))


def _cache(layers: int, capacity: int, bits: int, max_sequences: int = 1) -> KVCache:
    return KVCache(layers, KV_HEADS, HEAD_DIM, capacity=capacity, max_sequences=max_sequences, k_bits=bits, v_bits=bits)


def _memory() -> Table:
    layers = f"{LAYERS} layers of {KV_HEADS} K/V heads of {HEAD_DIM}, the heads of every table here"
    table = Table("memory", f"Device memory for one sequence of {READ_ROWS:,} positions in {layers}.")
    pool = cupy.get_default_memory_pool()
    for bits in WIDTHS:
        before = pool.used_bytes()
        cache = _cache(LAYERS, READ_ROWS, bits)
        used = pool.used_bytes() - before
        ideal = LAYERS * (layer_bytes(READ_ROWS, bits) + (layer_bytes(cache.recent, 8) if bits < 8 else 0))
        table.rows.append({"bits": bits, "MB": used / 1e6, "% over codes, scales and ring": 100 * (used / ideal - 1)})
        del cache
    return table


def _windows() -> Table:
    length, step = 131_072, 512
    caption = f"Device memory for one sequence of {length:,} positions at 8 bits, grown in steps of {step}."
    windows = [None if layer % 6 == 5 else 1024 for layer in range(62)]
    pool = cupy.get_default_memory_pool()
    before, peak = pool.used_bytes(), 0
    cache = KVCache(len(windows), 16, HEAD_DIM, capacity=length, max_sequences=1, window=windows)
    seq = cache.new_sequence()
    for _ in range(length // step):
        cache.plan({seq: step})
        peak = max(peak, pool.used_bytes() - before)
    row: dict[str, Cell] = {"model": "Gemma 3 27B", "peak GB": peak / 1e9}
    return Table("windows", caption, [row | {"GB with no window": len(windows) * layer_bytes(length, 8, 16) / 1e9}])


def _transfers() -> Table:
    table = Table("transfers", "`append` and `read`, in µs.")
    for call, rows, measure in [("append", APPENDED_ROWS, _append_us), ("read", READ_ROWS, _read_us)]:
        for bits in (8, 4):
            for dtype in ("float16", "float32"):
                ours, limit = measure(rows, bits, dtype)
                case: dict[str, str | int] = {"call": call, "rows": rows, "bits": bits, "dtype": dtype}
                table.rows.append({**case, "qdequant": ours, "floor": limit, "% of floor": ratio(100 * limit, ours)})
    return table


def _append_us(rows: int, bits: int, dtype: str) -> tuple[float, float]:
    layers = copies_past_l2(layer_bytes(rows, bits))
    cache = _cache(layers, rows, bits)
    cache.plan({cache.new_sequence(): rows})
    inputs = [random_rows(2 * rows, dtype=dtype) for _ in range(layers)]
    ours = graph_us(lambda i: cache.append(i, inputs[i][:rows], inputs[i][rows:]), layers)
    return ours, floor.move_us(inputs, [random_bytes(layer_bytes(rows, bits)) for _ in range(layers)])


def _read_us(rows: int, bits: int, dtype: str) -> tuple[float, float]:
    layers = copies_past_l2(layer_bytes(rows, bits))
    cache = _cache(layers, rows, bits)
    seq = cache.new_sequence()
    cache.plan({seq: rows})
    for layer in range(layers):
        cache.append(layer, random_rows(rows), random_rows(rows))
    ours = stream_us(lambda i: cache.read(seq, i % layers, dtype))
    sources = [random_bytes(layer_bytes(rows, bits)) for _ in range(layers)]
    return ours, floor.move_us(sources, [random_rows(2 * rows, dtype=dtype)])


def _one_row() -> Table:
    table = Table("one_row", "`append` of one row per sequence inside a CUDA graph, in µs.")
    for bits in (8, 4):
        for position in (0, 200):  # among the sink tokens, and after them
            times = {f"batch {batch}": _one_row_us(batch, bits, position) for batch in (1, 64)}
            table.rows.append({"bits": bits, "position": position, **times})
    return table


def _one_row_us(batch: int, bits: int, position: int) -> float:
    cache = _cache(LAYERS, 256 * batch, bits, batch)
    sequences = [cache.new_sequence() for _ in range(batch)]
    for count in filter(None, (position, 1)):
        cache.plan(dict.fromkeys(sequences, count))
    k, v = random_rows(batch), random_rows(batch)
    return graph_us(lambda layer: cache.append(layer, k, v), LAYERS)


def _host_calls() -> Table:
    batch, length = 64, 8192
    cache = _cache(1, batch * 2 * length, 4, batch + 1)
    counts = {cache.new_sequence(): 1 for _ in range(batch)}
    cache.plan(dict.fromkeys(counts, length))
    cache.plan(counts)
    k, q = random_rows(batch), random_rows(batch, 4 * KV_HEADS)
    calls = {
        "append": lambda: cache.append(0, k, k),
        "attend": lambda: cache.attend(0, q),
        "plan": lambda: cache.plan(counts),  # after those two, so that it has their modules to update
        "fork and free": lambda: cache.free(cache.fork(next(iter(counts)))),
    }
    table = Table("host", f"Host time of a decode step's calls for {batch} sequences of {length:,}, in µs.")
    table.rows += [{"call": name, "host time": host_us(call, calls=50)} for name, call in calls.items()]
    return table
