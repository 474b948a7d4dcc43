"""The process that renders chat templates, with what transformers gives one. `template.py` starts it as a script.

A template is code from a file. Jinja's sandbox keeps it from the system, but one filter, comparison or constant can
take any time or memory inside a single C call, which only the end of a process interrupts.

Each line of stdin is a request in JSON, and gets a line on stdout: its outcome, and the prompt or the reason for none.
"""

import contextlib
import faulthandler
import functools
import json
import mmap
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Refusal(Exception):
    pass


def _refuse(reason: str) -> NoReturn:
    raise _Refusal(reason)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson`, which sorts the keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda pattern: time.strftime(pattern))
    return sandbox.from_string(source)


def _render(source: str, variables: dict[str, Any] | None, most_characters: int) -> tuple[str, str]:
    """The outcome and its text. Without variables the template is only compiled."""
    template = None
    try:
        template = _compile(source)
        prompt = "" if variables is None else template.render(variables)
    except MemoryError:
        return "memory", ""
    except _Refusal as refusal:
        return "refused", _brief(refusal)
    except SecurityError as error:
        return "unsafe", _brief(error)
    except Exception as error:  # a template's expressions can raise whatever Python's can
        return "broken" if template is None else "failed", f"{type(error).__name__}: {_brief(error)}"
    return ("rendered", prompt) if len(prompt) <= most_characters else ("length", "")


def _brief(error: Exception) -> str:
    return str(error)[:1000]


def _address_space() -> int:
    """The bytes that the process has mapped."""
    return int(Path("/proc/self/statm").read_bytes().split()[0]) * mmap.PAGESIZE if sys.platform == "linux" else 0


@contextlib.contextmanager
def _address_space_of(most_bytes: int) -> Iterator[None]:
    """Makes an allocation past this limit raise MemoryError. Only Linux enforces one."""
    if sys.platform != "linux":
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    lowered = most_bytes if soft == resource.RLIM_INFINITY else min(most_bytes, soft)
    resource.setrlimit(resource.RLIMIT_AS, (lowered, hard))
    yield
    resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def _serve() -> None:
    at_start = _address_space()
    for line in sys.stdin.buffer:
        request = json.loads(line)
        faulthandler.dump_traceback_later(request["seconds"], exit=True)  # its watchdog does not need the GIL
        with _address_space_of(at_start + request["bytes"]):
            answer = _render(request["source"], request["variables"], request["characters"])
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
