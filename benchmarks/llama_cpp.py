"""llama.cpp as a timed peer for whole models, through the `llama-batched-bench` in a given folder.

That program loads the model once and runs every combination of its lists of prompt lengths, generated lengths and
numbers of sequences. Cases share a load wherever that adds no combination.
"""

import json
import math
import os
import subprocess
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

PROGRAM = "llama-batched-bench"
CACHES = ("f16", "q8_0")
LARGE_MICRO_BATCH, SMALL_MICRO_BATCH = 2048, 512
WARM_UP_TOKENS = 4
"""Enough decoding steps for llama.cpp to capture its CUDA graph and replay it."""
_CACHE_GRANULE = 256
_ERROR_CHARACTERS = 2000


class Case(NamedTuple):
    prompt: int
    generated: int
    sequences: int


class Setting(NamedTuple):
    cache: str
    micro_batch: int

    def __str__(self) -> str:
        return f"{self.cache} cache, micro-batches of {self.micro_batch}"


class Speeds(NamedTuple):
    """Tokens a second over all sequences, and the settings that gave them."""

    prompt: float
    decode: float
    prompt_setting: Setting
    decode_setting: Setting


class _Timing(NamedTuple):
    case: Case
    setting: Setting
    prompt: float
    decode: float


def speeds(
    folder: Path, model: Path, cases: Iterable[Case], *, device: str = "CUDA0", unified: bool = False
) -> dict[Case, Speeds]:
    """llama.cpp's best speeds with flash attention and all layers on `device`, which is "none" for the CPU.

    Both caches are timed with large micro-batches, and cases that generate one token again with small ones, on the
    caches that won. A case that generates no more than WARM_UP_TOKENS may take its decoding speed from a longer run.

    Each sequence has a K/V stream of its own, which llama.cpp advises where no prefix is shared, unless `unified`.
    """
    cases = list(cases)
    found: dict[Case, Speeds] = {}
    for group in _groups(cases):
        found |= _group_speeds(_command(folder, model, device, unified), group)
    return {case: found[case] for case in cases}


def speeds_with_flags(folder: Path, model: Path, cases: list[Case], flags: list[str]) -> dict[Case, float]:
    """In one load, for cases that all generate equally many tokens. Each runs once before, to warm an expert cache.

    The K/V cache is float16, and a prompt goes in one micro-batch.
    """
    [length] = {case.generated for case in cases}
    setting = Setting("f16", max(case.prompt * case.sequences for case in cases))
    timings = _sweep(_command(folder, model) + flags, setting, cases, [length] * (1 + (length > WARM_UP_TOKENS)))
    latest = {timing.case: timing.prompt if length == 1 else timing.decode for timing in timings}
    return {case: latest[case] for case in cases}


def _command(folder: Path, model: Path, device: str = "CUDA0", unified: bool = False) -> list[str]:
    # Naming the device makes a build that finds no GPU fail, where it would time the CPU.
    command = [str(folder.resolve() / PROGRAM), "--model", str(model), "--device", device, "--gpu-layers", "999"]
    return [
        *command,
        "--flash-attn",
        "on",
        "--kv-unified" if unified else "--no-kv-unified",
        "--output-format",
        "jsonl",
    ]


def _groups(cases: list[Case]) -> Iterable[list[Case]]:
    """Single sequences of any length, and batches by their prompt: all streams get the room of the longest."""
    groups: dict[int | None, list[Case]] = defaultdict(list)
    for case in cases:
        groups[case.prompt if case.sequences > 1 else None].append(case)
    return groups.values()


def _group_speeds(command: list[str], cases: list[Case]) -> dict[Case, Speeds]:
    lengths = sorted({case.generated for case in cases if case.generated > WARM_UP_TOKENS}) or [WARM_UP_TOKENS]
    full = [timing for cache in CACHES for timing in _sweep(command, Setting(cache, LARGE_MICRO_BATCH), cases, lengths)]

    timings = full.copy()
    cut = [case for case in cases if case.generated == 1 and case.prompt * case.sequences > SMALL_MICRO_BATCH]
    for cache in CACHES:
        if won := [case for case in cut if _fastest_prompt(full, case).setting.cache == cache]:
            timings += _sweep(command, Setting(cache, SMALL_MICRO_BATCH), won, [1])

    found = {}
    for case in cases:
        timed = case._replace(generated=min(length for length in lengths if length >= case.generated))
        decode = max((timing for timing in full if timing.case == timed), key=lambda timing: timing.decode)
        prompt = _fastest_prompt(timings, case)
        found[case] = Speeds(prompt.prompt, decode.decode, prompt.setting, decode.setting)
    return found


def _fastest_prompt(timings: list[_Timing], case: Case) -> _Timing:
    alike = (timing for timing in timings if timing.case._replace(generated=case.generated) == case)
    return max(alike, key=lambda timing: timing.prompt)


def _sweep(command: list[str], setting: Setting, cases: list[Case], lengths: list[int]) -> list[_Timing]:
    """The program warms up on 16 tokens only, so each case first runs with a few generated ones, to bear first uses."""
    prompts, sequences = sorted({case.prompt for case in cases}), sorted({case.sequences for case in cases})
    lengths = [WARM_UP_TOKENS, *lengths]
    stream = math.ceil((max(prompts) + max(lengths)) / _CACHE_GRANULE) * _CACHE_GRANULE
    options = {
        "--cache-type-k": setting.cache,
        "--cache-type-v": setting.cache,
        "--batch-size": max(LARGE_MICRO_BATCH, setting.micro_batch),
        "--ubatch-size": setting.micro_batch,
        "--ctx-size": stream * max(sequences),
        "-npp": ",".join(map(str, prompts)),
        "-ntg": ",".join(map(str, lengths)),
        "-npl": ",".join(map(str, sequences)),
    }
    arguments = [str(word) for option in options.items() for word in option]
    rows = _run(command + arguments, len(prompts) * len(lengths) * len(sequences))
    return [
        _Timing(Case(int(row["pp"]), int(row["tg"]), int(row["pl"])), setting, row["speed_pp"], row["speed_tg"])
        for row in rows
    ]


def environment_for(program: str) -> dict[str, str]:
    """In which it finds the libraries beside it."""
    libraries = os.pathsep.join(filter(None, [str(Path(program).parent), os.environ.get("LD_LIBRARY_PATH")]))
    return os.environ | {"LD_LIBRARY_PATH": libraries}


def _run(command: list[str], expected: int) -> list[dict[str, float]]:
    environment = environment_for(command[0])
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
    lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
    if done.returncode or len(lines) != expected:
        raise RuntimeError(
            f"{' '.join(command)} ended with status {done.returncode} after {len(lines)} of {expected} results:\n"
            + (done.stdout + done.stderr)[-_ERROR_CHARACTERS:]
        )
    return [json.loads(line) for line in lines]
