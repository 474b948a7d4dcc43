"""The process that renders chat templates, with what transformers gives one. `template.py` has it started.

A template is code from a file. Jinja's sandbox keeps it from the system, but one filter, comparison or constant can
take any time or memory inside a single C call, which only the end of a process interrupts.
"""

import functools
import json
import time
from collections.abc import Iterator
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


class _Sandbox(ImmutableSandboxedEnvironment):
    """A list may be a queue, as in Kimi's templates for llama.cpp. Each list is this rendering's own."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return (type(obj) is list and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)


class _Refusal(Exception):
    pass


def _refuse(reason: str) -> NoReturn:
    raise _Refusal(reason)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson`, which sorts the keys and escapes HTML."""
    value = list(value) if isinstance(value, Iterator) else value  # in llama.cpp's Jinja, `map` gives a list
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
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


def answer(request: dict[str, Any]) -> tuple[str, str]:
    return _render(request["source"], request["variables"], request["characters"])
