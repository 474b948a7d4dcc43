"""llama-server at its best settings for a number of clients, which short trials find."""

import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks import servers
from benchmarks.record import Row
from benchmarks.serve_work import SPEED, Work
from benchmarks.servers import ServerError
from qdequant.sizes import round_up

_CHOICES = (
    ("--backend-sampling", ""),
    ("--ubatch-size 2048", "--ubatch-size 512"),
    ("--no-kv-unified", "--kv-unified"),
    ("", "--cache-type-k q8_0 --cache-type-v q8_0"),
)
"""Pairs of alternatives, with the likelier winner first."""
_CACHE_GRANULE = 256


def measure(
    folder: Path, model: Path, work: Work, clients: int, flags: Sequence[str] | None = None
) -> tuple[Row, list[Row]]:
    """Its figures, and the trials that chose its flags if none are given."""
    context = clients * round_up(work.prompt_tokens + work.reply_tokens + 1, _CACHE_GRANULE)
    # No prompt comes twice, so keeping old ones in host memory would only cost time.
    fixed = f"--parallel {clients} --ctx-size {context} --flash-attn on --cache-ram 0".split()
    trials: list[Row] = []

    def trial(candidate: list[str]) -> float:
        speed = None
        try:
            with servers.llama_server(folder, model, [*fixed, *candidate]) as server:
                work.send(server, clients, 1)
                speed = clients * work.reply_tokens / work.send(server, clients, clients).seconds
        except ServerError as error:
            traceback.print_exception(error, limit=0, file=sys.stderr)
        trials.append({"clients": clients, "flags": " ".join(candidate), SPEED: speed})
        return speed or 0.0

    flags = best_flags(trial) if flags is None else flags
    with servers.llama_server(folder, model, [*fixed, *flags]) as server:
        return {"clients": clients} | work.measure(server, clients) | {"flags": " ".join(flags)}, trials


def best_flags(speed_of: Callable[[list[str]], float]) -> list[str]:
    """Changes one choice at a time, and keeps each change that gains."""
    best = [first for first, _ in _CHOICES]
    best_speed = speed_of(" ".join(best).split())
    for index, (_, other) in enumerate(_CHOICES):
        changed = [*best[:index], other, *best[index + 1 :]]
        if (speed := speed_of(" ".join(changed).split())) > best_speed:
            best, best_speed = changed, speed
    return " ".join(best).split()
