"""Runs work that cannot be trusted in processes, which bound its time and memory whatever thread calls.

The workers are started on first use, serve all models, and end with this process. `worker_main.py` is their loop.
"""

import contextlib
import functools
import json
import os
import queue
import subprocess
import sys
import time
import weakref
from pathlib import Path
from typing import Any

_WORKERS = 4
"""For each script."""
_FATAL_OUTCOMES = ("time", "memory", "length", "ended")


def ask_a_worker(script: Path, request: dict[str, Any]) -> tuple[str, Any, float]:
    """Has the script's `answer(request)` run, and gives its outcome, its detail, and the seconds that it took.

    Past the request's "seconds" or "bytes" the outcome is "time" or "memory". If the process dies it is "ended".
    """
    idle, is_sound = _idle_workers(script, os.getpid()), False
    worker = idle.get()
    try:
        if worker is None or worker.process.poll() is not None:
            worker = _Worker(script)
        outcome, detail, seconds = worker.ask(request)
        is_sound = outcome not in _FATAL_OUTCOMES
        return outcome, detail, seconds
    finally:
        if worker and not is_sound:  # after Ctrl-C too, since its late answer would pass for the next request's
            worker.end()
        idle.put(worker if is_sound else None)


class _Worker:
    def __init__(self, script: Path) -> None:
        # The worker finds libraries where this process did, and runs none of the site's hooks, which might print.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-S", Path(__file__).with_name("worker_main.py"), script],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of reach of a terminal's Ctrl-C
        )
        self.end = weakref.finalize(self, _end, self.process)

    def ask(self, request: dict[str, Any]) -> tuple[str, Any, float]:
        process, start = self.process, time.monotonic()
        assert process.stdin is not None
        assert process.stdout is not None
        with contextlib.suppress(BrokenPipeError):  # the empty answer tells of that
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
        answer, seconds = process.stdout.readline(), time.monotonic() - start
        if answer.endswith(b"\n"):
            outcome, detail = json.loads(answer)
            return outcome, detail, seconds
        return "time" if seconds >= request["seconds"] else "ended", str(process.wait()), seconds


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()


@functools.cache
def _idle_workers(script: Path, process_id: int) -> queue.LifoQueue[_Worker | None]:
    """None stands for a worker that is not started. A forked process has another id, and so workers of its own."""
    idle: queue.LifoQueue[_Worker | None] = queue.LifoQueue()
    for _ in range(_WORKERS):
        idle.put(None)
    return idle
