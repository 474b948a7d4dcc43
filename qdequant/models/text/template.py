"""Renders chat templates in worker processes, which bound their time and memory whatever thread calls.

The workers are started on first use, serve all models, and end with this process. `template_worker.py` is their code.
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

MOST_SECONDS = 10.0
# Both limits grow with the messages, by these factors of their size as JSON.
_MOST_BYTES, _BYTES_FACTOR = 256 * 2**20, 32
_MOST_CHARACTERS, _CHARACTERS_FACTOR = 2**20, 8
_WORKERS = 4


class MessagesError(ValueError):
    """A template refused the messages or failed on them. It may take others."""


class Renderer:
    """Renders one template any number of times, which share one allowance of MOST_SECONDS."""

    def __init__(self, source: str, **variables: Any) -> None:
        self._source, self._variables, self._seconds_left = source, variables, MOST_SECONDS

    def check(self) -> None:
        """Raises if the template does not compile."""
        self._run(None)

    def __call__(self, messages: list[dict[str, Any]]) -> str:
        return self._run({**self._variables, "messages": messages})

    def _run(self, variables: dict[str, Any] | None) -> str:
        size = len(json.dumps(variables))
        limits = {
            "bytes": _MOST_BYTES + _BYTES_FACTOR * size,
            "characters": _MOST_CHARACTERS + _CHARACTERS_FACTOR * size,
        }
        request = {"source": self._source, "variables": variables, "seconds": self._seconds_left, **limits}
        outcome, text, seconds = _ask_a_worker(request) if self._seconds_left > 0 else ("time", "", 0)
        self._seconds_left -= seconds
        if outcome == "rendered":
            return text
        if outcome == "refused":
            raise MessagesError(f"the chat template refuses these messages: {text}")
        if outcome == "failed":
            raise MessagesError(f"the chat template failed on these messages: {text}")
        faults = {
            "broken": f"broken: {text}",
            "unsafe": f"unsafe: {text}",
            "time": f"unsafe: it ran for more than {MOST_SECONDS:g} s",
            "memory": f"unsafe: it needs more than {limits['bytes'] // 2**20:,} MiB of memory",
            "length": f"unsafe: its prompt is too large, with more than {limits['characters']:,} characters",
            "ended": f"unsafe, or cannot be run: the process that renders it ended with status {text}",
        }
        raise ValueError(f"the file's chat template is {faults[outcome]}")


class _Worker:
    def __init__(self) -> None:
        # The worker finds Jinja where this process did, and runs none of the site's hooks, which might print.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-S", Path(__file__).with_name("template_worker.py")],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of reach of a terminal's Ctrl-C
        )
        self.end = weakref.finalize(self, _end, self.process)

    def ask(self, request: dict[str, Any]) -> tuple[str, str, float]:
        """The outcome, its text, and the seconds that it took."""
        process, start = self.process, time.monotonic()
        assert process.stdin is not None
        assert process.stdout is not None
        with contextlib.suppress(BrokenPipeError):  # the empty answer tells of that
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
        answer, seconds = process.stdout.readline(), time.monotonic() - start
        if answer.endswith(b"\n"):
            outcome, text = json.loads(answer)
            return outcome, text, seconds
        return "time" if seconds >= request["seconds"] else "ended", str(process.wait()), seconds


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()


@functools.cache
def _idle_workers(process_id: int) -> queue.LifoQueue[_Worker | None]:
    """None stands for a worker that is not started. A forked process has another id, and so workers of its own."""
    idle: queue.LifoQueue[_Worker | None] = queue.LifoQueue()
    for _ in range(_WORKERS):
        idle.put(None)
    return idle


def _ask_a_worker(request: dict[str, Any]) -> tuple[str, str, float]:
    idle, is_sound = _idle_workers(os.getpid()), False
    worker = idle.get()
    try:
        if worker is None or worker.process.poll() is not None:
            worker = _Worker()
        outcome, text, seconds = worker.ask(request)
        is_sound = outcome not in ("time", "memory", "length", "ended")
        return outcome, text, seconds
    finally:
        if worker and not is_sound:  # after Ctrl-C too, since its late answer would pass for the next request's
            worker.end()
        idle.put(worker if is_sound else None)
