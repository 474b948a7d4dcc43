"""`KVCache.attend` against PyTorch's cuDNN and flash attention on float16, ggml, and the floor."""

import importlib.util
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import cupy
from gguf import GGMLQuantizationType

from benchmarks import floor
from benchmarks.ggml import open_ggml
from benchmarks.kvcache import WIDTHS, layer_bytes, random_rows
from benchmarks.report import Cell, Options, Table, ratio
from benchmarks.timing import copies_past_l2, graph_us, stream_us
from qdequant import KVCache

_GGML_TYPES = {16: GGMLQuantizationType.F16, 8: GGMLQuantizationType.Q8_0, 4: GGMLQuantizationType.Q4_0}
_PREFILL_COPIES = 4  # a prefill is bound by arithmetic, so it need not rotate past the L2


class Case(NamedTuple):
    batch: int
    length: int
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    rows: int = 1
    """Queries in each sequence, at its last positions."""
    latent_dim: int | None = None
    """The first channels of the keys, if those are the values."""

    def copies(self, bits: int) -> int:
        return copies_past_l2(self.cache_bytes(bits)) if self.rows == 1 else _PREFILL_COPIES

    def cache_bytes(self, bits: int) -> int:
        return layer_bytes(self.batch * self.length, bits, self.kv_heads, self.dim, 1 if self.latent_dim else 2)

    def cells(self) -> dict[str, Cell]:
        return {
            "batch x length": f"{self.batch} x {self.length:,}",
            "heads": f"{self.heads}/{self.kv_heads} x {self.dim}{', latent' if self.latent_dim else ''}",
        }


SIZES = (Case(1, 4096), Case(1, 32768), Case(16, 8192), Case(64, 4096))
SHAPES = tuple(
    case._replace(**change)
    for change in ({"heads": 28, "kv_heads": 4}, {"dim": 64}, {"dim": 256})
    for case in (Case(1, 4096), Case(16, 8192))
)
WIDE = tuple(
    case._replace(**change)
    for change in ({"heads": 16, "kv_heads": 1, "dim": 576, "latent_dim": 512}, {"kv_heads": 4, "dim": 512})
    for case in (Case(16, 8192), Case(1, 32768))
)
PREFILLS = (Case(1, 4096, rows=4096), Case(1, 32768 + 512, rows=512))


def run(options: Options) -> Iterator[Table]:
    def rows(cases: Iterable[Case], widths: tuple[int, ...]) -> list[dict[str, Cell]]:
        return [row for case in cases for row in _decode_rows(case, widths, options)]

    caption = "One decode step of one layer, in µs. Heads are query heads / K/V heads x dimension."
    other_widths = tuple(bits for bits in WIDTHS if bits not in (8, 4))
    yield Table("decode", caption, rows(SIZES, (8, 4)))
    yield Table("decode_shapes", "The same for other heads.", rows(SHAPES, (8, 4)))
    yield Table("decode_widths", "The same for the other widths.", rows((Case(1, 4096), Case(16, 8192)), other_widths))
    yield Table("decode_wide", "The same for wide heads.", [_wide_row(case, bits) for case in WIDE for bits in (8, 4)])
    caption = "New rows at the end of a sequence, in one layer, in µs: from the cache alone, and with `k=, v=`."
    yield Table("prompt", caption, [row for case in PREFILLS for row in _prefill_rows(case)])


def _decode_rows(case: Case, widths: tuple[int, ...], options: Options) -> list[dict[str, Cell]]:
    ggml = open_ggml(options.ggml)
    cudnn, flash = torch_us(case, "CUDNN_ATTENTION"), torch_us(case, "FLASH_ATTENTION")
    rows = []
    for bits in widths:
        ours, limit = attend_us(case, bits), floor.read_us(case.cache_bytes(bits))
        theirs = ggml.attention_us(_GGML_TYPES[bits], *case[:5]) if ggml and bits in _GGML_TYPES else None
        times = {"qdequant": ours, "floor": limit, "cuDNN": cudnn, "flash": flash, "ggml": theirs}
        ratios = {"x cuDNN": ratio(cudnn, ours), "% of floor": ratio(100 * limit, ours)}
        rows.append({**case.cells(), "bits": bits, **times, **ratios})
        cupy.get_default_memory_pool().free_all_blocks()
    return rows


def _wide_row(case: Case, bits: int) -> dict[str, Cell]:
    ours, limit = attend_us(case, bits), floor.read_us(case.cache_bytes(bits))
    return {**case.cells(), "bits": bits, "qdequant": ours, "floor": limit, "% of floor": ratio(100 * limit, ours)}


def _prefill_rows(case: Case) -> Iterator[dict[str, Cell]]:
    for bits in (16, 8, 4):
        cudnn, flash = torch_us(case, "CUDNN_ATTENTION"), torch_us(case, "FLASH_ATTENTION")
        ours, fresh = attend_us(case, bits), attend_us(case, bits, fresh=True)
        times = {"qdequant": ours, "with k, v": fresh, "cuDNN": cudnn, "flash": flash}
        ratios = {"x cuDNN": ratio(cudnn, ours), "x cuDNN, with k, v": ratio(cudnn, fresh)}
        yield {**case.cells(), "rows": case.rows, "bits": bits, **times, **ratios}


def filled_cache(case: Case, bits: int) -> tuple[KVCache, dict[str, cupy.ndarray]]:
    """A cache with a layer for each copy of the case, in the step that adds the case's rows; and those rows."""
    cache = KVCache(
        case.copies(bits),
        case.kv_heads,
        case.dim,
        capacity=case.batch * case.length,
        max_sequences=case.batch,
        k_bits=bits,
        v_bits=bits,
        v_dim=case.latent_dim,
        latent=case.latent_dim is not None,
    )
    sequences = [cache.new_sequence() for _ in range(case.batch)]
    for count in filter(None, (case.length - case.rows, case.rows)):
        cache.plan(dict.fromkeys(sequences, count))
        rows = {
            side: random_rows(case.batch * count, case.kv_heads, case.dim) for side in "k" + "v" * (not cache.latent)
        }
        for layer in range(cache.num_layers):
            cache.append(layer, **rows)
    return cache, rows


def attend_us(case: Case, bits: int, fresh: bool = False) -> float:
    cache, rows = filled_cache(case, bits)
    q, own_rows = random_rows(case.batch * case.rows, case.heads, case.dim), rows if fresh else {}
    out = cache.attend(0, q, **own_rows)
    return graph_us(lambda layer: cache.attend(layer, q, out=out, **own_rows), cache.num_layers)


def torch_us(case: Case, backend: str) -> float | None:
    """Timed as `graph_us` does, but in PyTorch's own graph, which its allocator needs."""
    if importlib.util.find_spec("torch") is None:
        return None
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def random(heads: int, length: int) -> torch.Tensor:
        return torch.randn(case.batch, heads, length, case.dim, device="cuda", dtype=torch.float16)

    q = random(case.heads, case.rows)
    caches = [[random(case.kv_heads, case.length) for _ in "kv"] for _ in range(case.copies(16))]

    is_causal = case.rows == case.length  # PyTorch's mask starts at position 0, so later rows go without one

    def attend_to_all() -> None:
        for k, v in caches:
            torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)

    graph = torch.cuda.CUDAGraph()
    with sdpa_kernel(getattr(SDPBackend, backend)):
        try:
            attend_to_all()
        except RuntimeError:  # this back end has no kernel for the case
            return None
        with torch.cuda.graph(graph):
            attend_to_all()
    return stream_us(lambda _: graph.replay(), calls=3) / len(caches)
