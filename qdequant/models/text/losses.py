"""Finds what a template leaves out of a prompt, by rendering the chat again with a tracer in each of its texts."""

import re
from typing import Any, NamedTuple

from qdequant.models.text.messages import Message, function_of, with_function
from qdequant.models.text.template import MessagesError, Render

_TRACER = "58204417"
"""A tracer is these digits and nine of its own. Digits pass through any filter unchanged."""


class Loss(NamedTuple):
    position: int
    """The message's index."""
    what: str


def find_losses(messages: list[Message], source: str, render: Render) -> list[Loss]:
    """What the prompt lacks of the messages. The remark beside a call may go, as many formats have no place for it."""
    traced: list[Loss] = []

    def trace(text: str, position: int, what: str) -> str:
        traced.append(Loss(position, what))
        tracer = f"{_TRACER}{len(traced) - 1:09}"
        return tracer + text + tracer  # a template may cut either end, as it does to drop old reasoning

    def trace_message(position: int, message: Message) -> Message:
        content, changes = message["content"], dict[str, Any]()
        if "tool_calls" in message:
            changes["tool_calls"] = [
                with_function(call, name=trace(function_of(call)["name"], position, f"tool call {i}"))
                for i, call in enumerate(message["tool_calls"])
            ]
        elif isinstance(content, list):
            changes["content"] = [
                part | {"text": trace(part["text"], position, "the content")} if "text" in part else part
                for part in content
            ]
        elif content:
            changes["content"] = trace(content, position, "the content")
        # A role that the template does not name must be printed. Otherwise it passes for another, by an `else`.
        if tells_roles_apart and message["role"] not in named_roles:
            changes["role"] = trace(message["role"], position, "the role")
        return message | changes

    words = set(re.findall(r"[\w-]+", source))
    tells_roles_apart, named_roles = bool(words & {"user", "assistant"}), words | {"user", "assistant"}
    try:
        prompt = render([trace_message(position, message) for position, message in enumerate(messages)])
    except MessagesError:  # the template parses some text itself, and so has not overlooked it
        return []
    found = set(map(int, re.findall(f"{_TRACER}([0-9]{{9}})", prompt)))
    return [loss for number, loss in enumerate(traced) if number not in found]
