"""Sparse models with their experts on the host, beside llama.cpp. Needs 25 GB in the temporary folder."""

import math
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cupy
import cupyx

import qdequant
from benchmarks import generate, llama_cpp, shaped_models, targets
from benchmarks.generate import DECODED_STEPS
from benchmarks.llama_cpp import Case
from benchmarks.record import Row
from benchmarks.report import Options, Table, ratio
from qdequant.device.staging import usable_cores

SHAPES = ("qwen3-30b-a3b-skewed", "gpt-oss-120b-skewed")
SHARES = (0.2, 0.5)
NEARLY_ALL = 0.99
"""With room for every expert, a model is simply resident. This share shows what the look-ups cost."""
DECODING = [Case(512, DECODED_STEPS, sequences) for sequences in (1, 8)]
PROMPTS = [Case(tokens, 1, 1) for tokens in (4096, 16384)]

_UNIFORM_TEMPERATURE = 1e6
"""The peer's program decodes random tokens. Greedy ones would repeat, and so would their experts."""
_RUNS = 3
_CPU_SHARE = "--moe-cache-cpu-share 0.5"
"""The peer then multiplies half of its misses on the CPU, and they do not cross the bus."""
_STEPS_WITHOUT_CACHE = 16
"""With no cache to warm, the peer's steps are slow and all alike."""


class _Experts(NamedTuple):
    nbytes: int
    layers: int
    in_all_layers: int


class _Measured(NamedTuple):
    speed: float
    hit_rate: float | None = None
    misses_per_step: float = 0


def run(options: Options) -> Iterator[Table]:
    assert options.vectors
    speeds = Table("speeds", "Tokens a second over all sequences. The bus's rate is that of a large copy, in GB/s.")
    for name in options.shapes or SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            path = shaped_models.write(name, Path(folder, "model.gguf"), options.vectors)
            speeds.rows += [{"model": name, **row} for row in compare(path, options.ggml)]
    yield from (speeds, targets.of_expert_cache(speeds.rows, SHARES))


def compare(path: Path, peer: Path | None) -> Iterator[Row]:
    experts, resident = _experts_of(path), _ours(path, None)
    for share in (*SHARES, NEARLY_ALL):
        ours, bus_rate = _ours(path, int(share * experts.nbytes)), _bus_rate()
        theirs = _theirs(peer, path, experts, share) if peer and share in SHARES else {}
        for case, (speed, hit_rate, misses) in ours.items():
            by_flags, is_decoding = theirs.get(case, {}), case in DECODING
            best = max(by_flags, key=by_flags.__getitem__, default="")
            on_gpu = max((own for flags, own in by_flags.items() if _CPU_SHARE not in flags), default=None)
            bus_seconds = misses * experts.nbytes / experts.in_all_layers / bus_rate
            step, resident_step = case.sequences / speed, case.sequences / resident[case].speed
            yield {
                "cached": share,
                "work": "decode" if is_decoding else "prompt",
                "positions": case.prompt,
                "sequences": case.sequences,
                "hit rate": hit_rate,
                "qdequant": speed,
                "x resident": speed / resident[case].speed,
                "bus": bus_rate / 1e9,
                "misses on the bus, ms": bus_seconds * 1e3 if is_decoding else None,
                "time over resident and bus": step / (resident_step + bus_seconds) if is_decoding else None,
                "llama.cpp": by_flags.get(best),
                "x llama.cpp": ratio(speed, by_flags.get(best)),
                "its setting": best or None,
                "x llama.cpp with no CPU share": ratio(speed, on_gpu),
            }


def _ours(path: Path, expert_cache: int | None) -> dict[Case, _Measured]:
    capacity, slots = PROMPTS[-1].prompt + DECODED_STEPS, DECODING[-1].sequences
    with qdequant.Model(
        path, capacity=capacity, max_sequences=slots, speculate=None, expert_cache=expert_cache
    ) as model:
        measured = {}
        for case in DECODING:
            _decode(model, case)  # which warms the cache
            measured[case] = statistics.median_low(_decode(model, case) for _ in range(_RUNS))
        for case in PROMPTS:
            generate.prompt_speed(model, case)
            measured[case] = _Measured(statistics.median(generate.prompt_speed(model, case) for _ in range(_RUNS)))
    return measured


def _decode(model: qdequant.Model, case: Case) -> _Measured:
    """Timed from the last sequence's first token."""
    prompts, before = [shaped_models.fresh_prompt(case.prompt) for _ in range(case.sequences)], model.stats
    tokens = model.generate(prompts, max_tokens=1 + case.generated, temperature=_UNIFORM_TEMPERATURE)
    next(index for index, _ in tokens if index == case.sequences - 1)
    start, count = time.perf_counter(), sum(1 for _ in tokens)
    speed, after = count / (time.perf_counter() - start), model.stats
    hits, misses = after.expert_hits - before.expert_hits, after.expert_misses - before.expert_misses
    return _Measured(speed, hits / (hits + misses) if hits else None, misses / case.generated)


def _theirs(peer: Path, path: Path, experts: _Experts, share: float) -> dict[Case, dict[str, float]]:
    """Its speed by the flags of each way to keep so many of the experts on the GPU."""
    common = ["--load-mode", "none", "--threads", str(usable_cores())]
    whole_layers = f"--n-cpu-moe {experts.layers - math.ceil(share * experts.layers)}"
    cached = f"--cpu-moe --moe-cache-mib {math.ceil(share * experts.nbytes / 2**20)}"
    runs = [(DECODING, DECODED_STEPS, flags) for flags in (cached, f"{cached} {_CPU_SHARE}")]
    runs += [(DECODING, _STEPS_WITHOUT_CACHE, whole_layers), (PROMPTS, 1, whole_layers), (PROMPTS, 1, cached)]
    found: dict[Case, dict[str, float]] = {case: {} for case in DECODING + PROMPTS}
    for cases, steps, flags in runs:
        timed = [case._replace(generated=steps) for case in cases]
        speeds = llama_cpp.speeds_with_flags(peer, path, timed, common + flags.split())
        for case, speed in zip(cases, speeds.values(), strict=True):
            found[case][flags] = speed
    return found


def _experts_of(path: Path) -> _Experts:
    with qdequant.open(path) as file:
        stacks = {name: tensor for name, tensor in file.items() if name.endswith("_exps.weight")}
        counts = [tensor.shape[0] for name, tensor in stacks.items() if "ffn_down" in name]
        return _Experts(sum(tensor.nbytes for tensor in stacks.values()), len(counts), sum(counts))


def _bus_rate() -> float:
    """Bytes a second from pinned memory."""
    host, device = cupyx.zeros_pinned(2**30, "u1"), cupy.empty(2**30, "u1")

    def seconds() -> float:
        start = time.perf_counter()
        device.set(host)
        cupy.cuda.Device().synchronize()
        return time.perf_counter() - start

    return 2**30 / min(seconds() for _ in range(_RUNS))
