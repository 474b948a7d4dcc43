"""Renders chat templates in worker processes, which bound their time and memory. `template_worker.py` is their code."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qdequant.models.text.workers import ask_a_worker

MOST_SECONDS = 10.0
# Both limits grow with the messages, by these factors of their size as JSON.
_MOST_BYTES, _BYTES_FACTOR = 256 * 2**20, 32
_MOST_CHARACTERS, _CHARACTERS_FACTOR = 2**20, 8
_SCRIPT = Path(__file__).with_name("template_worker.py")

Render = Callable[[list[dict[str, Any]]], str]


class MessagesError(ValueError):
    """A template refused the messages or failed on them. It may take others."""


class Renderer:
    """Renders one template any number of times, which share one allowance of MOST_SECONDS."""

    def __init__(self, source: str, **variables: Any) -> None:
        self._source, self._variables, self._seconds_left = source, variables, MOST_SECONDS

    def check(self) -> None:
        """Raises if the template does not compile."""
        self._run(None)

    def __call__(self, messages: list[dict[str, Any]], /, **variables: Any) -> str:
        return self._run({**self._variables, **variables, "messages": messages})

    def _run(self, variables: dict[str, Any] | None) -> str:
        size = len(json.dumps(variables))
        limits = {
            "bytes": _MOST_BYTES + _BYTES_FACTOR * size,
            "characters": _MOST_CHARACTERS + _CHARACTERS_FACTOR * size,
        }
        request = {"source": self._source, "variables": variables, "seconds": self._seconds_left, **limits}
        outcome, text, seconds = ask_a_worker(_SCRIPT, request) if self._seconds_left > 0 else ("time", "", 0)
        self._seconds_left -= seconds
        if outcome == "rendered":
            return str(text)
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
        raise ValueError(f"the chat template is {faults[outcome]}")
