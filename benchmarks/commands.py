"""Whole commands, timed from the start of their process to its end."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.llama_cpp import environment_for

# A process starts with its parent's peak of memory, so a small one goes between.
_MEASURE = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(json.dumps([time.perf_counter() - start, 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss]))
sys.exit(status)
"""


class Run(NamedTuple):
    seconds: float
    peak_bytes: int
    log: str


def run_command(program: object, *arguments: object) -> Run:
    command = [str(word) for word in (program, *arguments)]
    environment = None if program == sys.executable else environment_for(command[0])
    done = subprocess.run(
        [sys.executable, "-S", "-c", _MEASURE, *command], env=environment, capture_output=True, check=False
    )
    log = done.stderr.decode(errors="replace")
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} ended with status {done.returncode}:\n{log[-2000:]}")
    seconds, peak_bytes = json.loads(done.stdout)
    return Run(seconds, peak_bytes, log)


def mean_kl(perplexity: Path, model: Path, base_logits: Path, *flags: object) -> tuple[float, float]:
    """By llama-perplexity, with its standard error."""
    log = run_command(perplexity, "-m", model, "--kl-divergence-base", base_logits, "--kl-divergence", *flags).log
    if not (found := re.search(r"Mean +KLD: +(\S+) ± +(\S+)", log)):
        raise RuntimeError(f"llama-perplexity gave no mean KL:\n{log[-2000:]}")
    return float(found[1]), float(found[2])
