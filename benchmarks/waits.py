"""What users wait for, which rates in steady state hide. Needs 20 GB in the temporary folder."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import qdequant
from benchmarks import llama_cpp, shaped_models, targets
from benchmarks.llama_cpp import Case
from benchmarks.record import Row
from benchmarks.report import Options, Table, ratio
from benchmarks.shaped_models import fresh_prompt

PROMPT_LENGTHS = (8, 9, 16, 17, 32, 33, 64, 65, 96, 128, 129, 192, 256, 257, 385, 512)
"""Powers of two, and the lengths that are padded most."""
HISTORY, TURN, REPLY, REWRITTEN = 18_000, 200, 100, 8
LONG_PROMPT = 16_384
SAMPLED_SEQUENCES, SAMPLED_TOKENS = (1, 64), 256
EVERY_OPTION: dict[str, Any] = {
    **{"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "logprobs": 20},
    **{"presence_penalty": 0.5, "frequency_penalty": 0.5, "repeat_penalty": 1.1},
    "logit_bias": dict.fromkeys(range(0, 1600, 100), -1.0),
}
_MAIN_SHAPE = "llama-8b"
"""The only one on which new processes and sampling are timed."""
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "CUDA_CACHE_PATH", "CUPY_CACHE_DIR")
_PROMPT_RUNS, _TURN_RUNS = 15, 5


def run(options: Options) -> Iterator[Table]:
    assert options.vectors
    starts = Table("starts", "A new process: seconds of waiting, and tokens a second in mixed traffic.")
    turns = Table("turns", f"Milliseconds to the first token of a turn that adds {TURN} tokens to {HISTORY:,}.")
    prompts = Table("prompts", "Milliseconds from a fresh prompt to its first token.")
    gaps = Table("gaps", f"One sequence decodes beside a prefill of {LONG_PROMPT:,} tokens.")
    sampling = Table("sampling", "Tokens a second over all sequences, greedy and with every option.")
    for name in options.shapes or shaped_models.PLAIN_SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            path, own = shaped_models.write(name, Path(folder, "model.gguf"), options.vectors), {"model": name}
            with qdequant.Model(path, speculate=None) as model:
                ours = {length: prompt_ms(model, length) for length in PROMPT_LENGTHS}
                turns.rows.append(own | turn_ms(model))
                gaps.rows.append(own | decoding_beside_a_prefill(model))
            if name == _MAIN_SHAPE:
                starts.rows += [own | {"caches": kind} | new_process(path, Path(folder)) for kind in ("empty", "full")]
                with qdequant.Model(path, max_sequences=max(SAMPLED_SEQUENCES), speculate=None) as model:
                    sampling.rows += [own | sampling_speeds(model, count) for count in SAMPLED_SEQUENCES]
            prompts.rows += [own | row for row in _beside_llama_cpp(ours, path, options.ggml)]
    tables = starts, turns, prompts, gaps, sampling
    yield from (*tables, targets.of_waits(*(table.rows for table in tables)))


def new_process(path: Path, caches: Path) -> Row:
    command = [sys.executable, "-m", "benchmarks.new_process", str(path)]
    environment = os.environ | {variable: str(caches / variable) for variable in _CACHE_VARIABLES}
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout
        process.stdout.readline()
        seconds, figures = time.perf_counter() - start, process.stdout.read()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return {"first token": seconds, **json.loads(figures)}


def first_token_ms(model: qdequant.Model, length: int) -> float:
    return _reply(model, fresh_prompt(length), 1)[0]


def prompt_ms(model: qdequant.Model, length: int) -> float:
    return statistics.median(first_token_ms(model, length) for _ in range(_PROMPT_RUNS))


def turn_ms(model: qdequant.Model) -> Row:
    """A template that drops the reasoning also changes the last prompt's end, so the next one leaves it there."""
    prompt, times = fresh_prompt(HISTORY), {"appended": list[float](), "rewritten": list[float]()}
    _, reply = _reply(model, prompt, REPLY)
    for kind in [*times] * _TURN_RUNS:
        prompt = (prompt + reply if kind == "appended" else prompt[:-REWRITTEN]) + fresh_prompt(TURN)
        wait, reply = _reply(model, prompt, REPLY)
        times[kind].append(wait)
    return {kind: statistics.median(own) for kind, own in times.items()}


def decoding_beside_a_prefill(model: qdequant.Model) -> Row:
    alone, prompt = first_token_ms(model, LONG_PROMPT), fresh_prompt(LONG_PROMPT)
    decoding = model.submit(fresh_prompt(512))
    next(decoding)
    with ThreadPoolExecutor() as pool:
        arrivals, prefill = [time.perf_counter()], pool.submit(_reply, model, prompt, 1)
        arrivals += (time.perf_counter() for _ in itertools.takewhile(lambda _: not prefill.done(), decoding))
    arrivals.append(time.perf_counter())
    decoding.cancel()
    longest = max(later - earlier for earlier, later in itertools.pairwise(arrivals))
    return {"longest gap, ms": 1e3 * longest, "% of the prefill's speed alone": 100 * alone / prefill.result()[0]}


def sampling_speeds(model: qdequant.Model, sequences: int) -> Row:
    def speed(options: dict[str, Any]) -> float:
        prompts, start = [fresh_prompt(8) for _ in range(sequences)], time.perf_counter()
        completions = model.complete(prompts, max_tokens=SAMPLED_TOKENS, **options)
        return sum(len(completion.tokens) for completion in completions) / (time.perf_counter() - start)

    greedy, sampled = (max(speed(options) for _ in range(2)) for options in ({}, EVERY_OPTION))
    return {"sequences": sequences, "greedy": greedy, "every option": sampled, "x greedy": sampled / greedy}


def _reply(model: qdequant.Model, prompt: list[int], max_tokens: int) -> tuple[float, list[int]]:
    """The milliseconds to its first token, and its tokens."""
    start = time.perf_counter()
    next(request := model.submit(prompt, max_tokens=max_tokens))
    return 1e3 * (time.perf_counter() - start), request.result().tokens


def _beside_llama_cpp(ours: dict[int, float], path: Path, peer: Path | None) -> Iterator[Row]:
    theirs = llama_cpp.speeds(peer, path, [Case(length, 1, 1) for length in ours]) if peer else {}
    for length, ms in ours.items():
        peer_ms = 1e3 * length / theirs[Case(length, 1, 1)].prompt if theirs else None
        yield {"tokens": length, "qdequant": ms, "llama.cpp": peer_ms, "x llama.cpp": ratio(peer_ms, ms)}
