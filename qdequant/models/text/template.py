"""A chat template, with what transformers gives one. It is code from a file, so it runs in a sandbox and on a clock."""

import json
import time
from collections.abc import Sized
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.exceptions import SecurityError, TemplateError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

MOST_SECONDS = 10.0
_MOST_ITEMS, _MOST_BITS = 2**24, 2**16
_DEADLINE = "the deadline"
"""A variable that no template can name."""


class Template:
    def __init__(self, source: str) -> None:
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda pattern: time.strftime(pattern))
        try:
            tree = sandbox.parse(source)
            for loop in list(tree.find_all(nodes.For)):
                tick = nodes.Call(nodes.EnvironmentAttribute("tick"), [], [], None, None)
                loop.body.insert(0, nodes.ExprStmt(tick, lineno=loop.lineno))
            tree.set_environment(sandbox)
            self._template = sandbox.from_string(tree)
        except (TemplateError, SyntaxError, RecursionError) as error:
            raise ValueError(f"the file's chat template is broken: {error}") from error

    def render(self, **variables: Any) -> str:
        try:
            return self._template.render({**variables, _DEADLINE: time.monotonic() + MOST_SECONDS})
        except _Refusal as refusal:
            raise ValueError(f"the chat template refuses these messages: {refusal}") from None
        except SecurityError as error:
            raise ValueError(f"the file's chat template is unsafe: {error}") from error
        except Exception as error:  # its expressions can raise whatever Python's can
            raise ValueError(f"the chat template failed on these messages: {error!r}") from error


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def tick(self) -> None:
        """Each turn of a loop calls this, since calls are what looks at the clock."""

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if time.monotonic() > context[_DEADLINE]:
            raise SecurityError(f"it ran for more than {MOST_SECONDS:g} s")
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if _is_huge(operator, left, right) or (operator == "*" and _is_huge(operator, right, left)):
            raise SecurityError(f"the result of its {operator} is too large")
        return super().call_binop(context, operator, left, right)


def _is_huge(operator: str, left: Any, right: Any) -> bool:
    if not isinstance(right, int):
        return False
    if isinstance(left, int):
        return left.bit_length() * (right if operator == "**" else 1) > _MOST_BITS
    return isinstance(left, Sized) and len(left) * right > _MOST_ITEMS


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
    """Jinja's own sorts the keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
