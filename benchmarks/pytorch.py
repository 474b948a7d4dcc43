"""`qdequant.torch` on the linear layers of a Flux block, beside diffusers' GGUF layers and dense ones."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

from benchmarks import targets
from benchmarks.record import Row
from benchmarks.report import Options, Table
from benchmarks.timing import host_us
from qdequant.torch import compute, pack, unpack

WIDTH = 3072
BLOCKS = 8
"""Enough that the packed weights rotate past the L2."""
TYPES = ("Q4_K", "Q8_0")
ROWS = (256, 4608)
SWITCH_ROWS = (512, 768, 1024, 1536, 2048)
HOST_ROWS = (1, 256, 4608)
RANK = 16
DEVICE, DTYPE = "cuda", torch.bfloat16

_MODES = ("plain", "autocast", "gradient")
_PASSES = 24
_MOST_ERROR = 0.02


class Block(torch.nn.Module):  # type: ignore[misc]
    """The products of a single-stream block. Nothing lies between them, so that only they are timed."""

    def __init__(self) -> None:
        super().__init__()
        sizes = [(WIDTH, WIDTH)] * 3 + [(WIDTH, 4 * WIDTH), (5 * WIDTH, WIDTH)]
        self.layers = torch.nn.ModuleList(torch.nn.Linear(*size, device=DEVICE, dtype=DTYPE) for size in sizes)

    def forward(self, x: torch.Tensor, joined: torch.Tensor) -> list[torch.Tensor]:
        *inputs, output = self.layers
        return [*(layer(x) for layer in inputs), output(joined)]


class Adapted(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, base: Any) -> None:
        super().__init__()
        self.base = base
        self.down = torch.nn.Linear(base.in_features, RANK, bias=False, device=DEVICE, dtype=DTYPE)
        self.up = torch.nn.Linear(RANK, base.out_features, bias=False, device=DEVICE, dtype=DTYPE)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.up(self.down(x))


def run(options: Options) -> Iterator[Table]:
    with torch.no_grad():
        blocks = [row for type in TYPES for row in _compare(type)]
        yield Table("blocks", "The five products of a Flux block in bfloat16, in µs by the host's clock.", blocks)
        caption = "The same, with the weights always left packed or always dequantized first."
        yield Table("switch", caption, [row for type in TYPES for row in _both_ways(type)])
    calls = [_host_time(rows, mode) for mode in _MODES for rows in HOST_ROWS]
    yield Table("host", f"The host's µs for one `F.linear` with a bias, on {WIDTH} x {WIDTH} in Q4_K.", calls)
    steps: list[Row] = [{"type": type, **{kind: _lora_peak_mb(kind, type) for kind in _KINDS}} for type in TYPES]
    caption = f"Peak MB of a LoRA step of rank {RANK} through {BLOCKS} blocks at {ROWS[-1]:,} rows, weights included."
    yield Table("lora", caption, steps)
    yield targets.of_pytorch(blocks, calls, steps)


def _as_diffusers(block: Block) -> Block:
    for place, layer in enumerate(block.layers):
        theirs = GGUFLinear(layer.in_features, layer.out_features, compute_dtype=DTYPE, device="meta")
        data = layer.weight.packed_bytes.view(layer.out_features, -1)
        theirs.weight, theirs.bias = GGUFParameter(data, quant_type=layer.weight.qtype), layer.bias
        block.layers[place] = theirs
    return block


_KINDS: dict[str, Callable[[Block], Block]] = {
    "qdequant": lambda block: block,
    "dense": unpack,
    "diffusers": _as_diffusers,
}


def _blocks(kind: str, type: str) -> list[Block]:
    """All kinds have the same values."""
    torch.manual_seed(0)
    return [_KINDS[kind](pack(Block(), type).requires_grad_(False)) for _ in range(BLOCKS)]


def _inputs(rows: int) -> list[torch.Tensor]:
    return [torch.randn(rows, width, device=DEVICE, dtype=DTYPE) for width in (WIDTH, 5 * WIDTH)]


def _compare(type: str) -> Iterator[Row]:
    torch.compiler.reset()
    models: dict[str, list[Any]] = {kind: _blocks(kind, type) for kind in _KINDS}
    for kind in "qdequant", "diffusers":
        models[f"{kind}, compiled"] = [torch.compile(block, dynamic=False) for block in models[kind]]
    for rows in ROWS:
        inputs = _inputs(rows)
        expected = torch.cat(models["dense"][0](*inputs), -1).float()
        for kind, blocks in models.items():
            found = torch.cat([part.as_subclass(torch.Tensor) for part in blocks[0](*inputs)], -1)
            if not (error := (found - expected).norm() / expected.norm()) < _MOST_ERROR:
                raise RuntimeError(f"{kind} differs from dense by {error:.3g} in {type} at {rows} rows")
        timers = {kind: functools.partial(_block_us, blocks, inputs) for kind, blocks in models.items()}
        yield {"type": type, "rows": rows} | _in_turns(timers, rounds=5)


def _both_ways(type: str) -> Iterator[Row]:
    blocks = _blocks("qdequant", type)

    def with_limit(limit: int, inputs: list[torch.Tensor]) -> float:
        with mock.patch.object(compute, "DENSE_ROWS", limit):
            microseconds = _block_us(blocks, inputs)
        compute._plan_linear.cache_clear()
        return microseconds

    for rows in SWITCH_ROWS:
        limits = {"packed": rows + 1, "dequantized": rows}
        timers = {way: functools.partial(with_limit, limit, _inputs(rows)) for way, limit in limits.items()}
        yield {"type": type, "rows": rows} | _in_turns(timers, rounds=3)


def _in_turns(timers: Mapping[str, Callable[[], float]], rounds: int) -> Row:
    """Medians. Taking turns shares out the drift of the GPU's clock as it heats."""
    times = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in times) for name in timers}


def _block_us(blocks: list[Any], inputs: list[torch.Tensor]) -> float:
    """From an idle GPU to an idle GPU, so that a slow host counts as it does for a user.

    Only the second of two spells counts: at its power limit, the GPU's clock takes a while to settle on new work.
    """
    for _ in range(2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for block in blocks * _PASSES:
            block(*inputs)
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / (_PASSES * len(blocks))


def _host_time(rows: int, mode: str) -> Row:
    row: Row = {"mode": mode, "rows": rows}
    x = _inputs(rows)[0].requires_grad_(mode == "gradient")
    for kind in "qdequant", "dense":
        layer = _KINDS[kind](pack(Block(), "Q4_K")).layers[0].requires_grad_(False)
        with torch.autocast(DEVICE, DTYPE, enabled=mode == "autocast"):
            row[kind] = host_us(functools.partial(torch.nn.functional.linear, x, layer.weight, layer.bias))
    return row


def _lora_peak_mb(kind: str, type: str) -> float:
    others = torch.cuda.memory_allocated()
    blocks, (x, _) = _blocks(kind, type), _inputs(ROWS[-1])
    torch.cuda.reset_peak_memory_stats()
    for block in blocks:
        q, k, v, up, output = map(Adapted, block.layers)
        x = output(torch.cat([q(x) + k(x) + v(x), up(x)], -1))
    x.sum().backward()
    return float(torch.cuda.max_memory_allocated() - others) / 1e6
