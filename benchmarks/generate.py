"""Whole models through `generate`, beside llama.cpp. Needs 20 GB in the temporary folder."""

import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import cupy

import qdequant
from benchmarks import llama_cpp, shaped_models, targets
from benchmarks.llama_cpp import Case
from benchmarks.record import Row
from benchmarks.report import Options, Table, ratio

DECODED_STEPS = 128
_RUNS = 3

PROMPTS = (Case(512, 1, 1), Case(4096, 1, 1))
DECODING = (
    *(Case(positions, DECODED_STEPS, 1) for positions in (512, 16384)),
    *(Case(512, DECODED_STEPS, sequences) for sequences in (8, 32, 64)),
)


def run(options: Options) -> Iterator[Table]:
    speeds = speeds_of(options.shapes or shaped_models.PLAIN_SHAPES, PROMPTS + DECODING, options)
    yield from (speeds, targets.of_generate(speeds.rows))


def speeds_of(names: Sequence[str], cases: Sequence[Case], options: Options) -> Table:
    assert options.vectors
    speeds = Table("speeds", f"Tokens a second over all sequences, for a prompt or for {DECODED_STEPS} steps after it.")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            path = shaped_models.write(name, Path(folder, "model.gguf"), options.vectors)
            speeds.rows += [{"model": name, **row} for row in compare(path, cases, options.ggml)]
    return speeds


def compare(path: Path, cases: Sequence[Case], peer: Path | None) -> Iterator[Row]:
    ours = our_speeds(path, cases)
    theirs = llama_cpp.speeds(peer, path, ours) if peer else {}
    for case, speed in ours.items():
        peer_speed = setting = None
        if found := theirs.get(case):
            is_prompt = case.generated == 1
            peer_speed = found.prompt if is_prompt else found.decode
            setting = str(found.prompt_setting if is_prompt else found.decode_setting)
        yield {
            "work": "prompt" if case.generated == 1 else "decode",
            "positions": case.prompt,
            "sequences": case.sequences,
            "qdequant": speed,
            "llama.cpp": peer_speed,
            "x llama.cpp": ratio(speed, peer_speed),
            "its setting": setting,
        }


def our_speeds(path: Path, cases: Sequence[Case]) -> dict[Case, float]:
    capacity = max(case.sequences * (case.prompt + _most_tokens(case)) for case in cases)
    most_sequences = max(case.sequences for case in cases)
    with qdequant.Model(path, capacity=capacity, max_sequences=most_sequences, speculate=None) as model:
        return {case: median_speed(model, case) for case in cases}


def median_speed(model: qdequant.Model, case: Case, runs: int = _RUNS) -> float:
    measure = prompt_speed if case.generated == 1 else decoding_speed
    measure(model, case)  # records any graph that loading did not
    return statistics.median(measure(model, case) for _ in range(runs))


def prompt_speed(model: qdequant.Model, case: Case) -> float:
    """From the call to its token."""
    prompts, start = _fresh_prompts(case), time.perf_counter()
    next(model.generate(prompts, max_tokens=1))
    return case.prompt / (time.perf_counter() - start)


def decoding_speed(model: qdequant.Model, case: Case) -> float:
    """Timed by the last sequence's tokens. Once that has its first, every step decodes all sequences and no more."""
    tokens = model.generate(_fresh_prompts(case), max_tokens=_most_tokens(case))
    times, counts = [], [0] * case.sequences
    for index, _ in tokens:
        counts[index] += 1
        if index == case.sequences - 1:
            times.append((time.perf_counter(), sum(counts)))
        if len(times) > case.generated:
            break
    tokens.close()
    cupy.cuda.Device().synchronize()  # a step is still running
    (start, before), (stop, after) = times[0], times[case.generated]
    return (after - before) / (stop - start)


def _fresh_prompts(case: Case) -> list[list[int]]:
    return [shaped_models.fresh_prompt(case.prompt) for _ in range(case.sequences)]


def _most_tokens(case: Case) -> int:
    """The first sequences decode while the later prompts are read, and must last until the timing ends."""
    return case.generated + 2 * case.sequences + 1
