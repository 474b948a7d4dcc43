"""Puts messages into the forms that a template takes.

No file says which those are, and given another a template may fail, skip it, or print it as Python would. So each
form is tried once on a small chat.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from qdequant.models.text.messages import Message, function_of, text_of, with_function
from qdequant.models.text.template import MessagesError

Render = Callable[[list[Message]], str]

# Digits pass through any filter unchanged.
_TEXT, _MORE_TEXT, _HIDDEN, _KEY, _VALUE = (f"7319046{digit}" for digit in range(5))
_CALL_ID = "call00001"  # Mistral's templates want nine letters or digits


class Capabilities:
    """What has been found out about one template."""

    def __init__(self, source: str) -> None:
        self._knows_developer = bool(re.search(r"""["']developer["']""", source))
        self._samples: dict[str, str | None] = {}

    def adapt(self, message: Message, render: Render) -> Message:
        """A copy of a message in a form that the template takes, which is the given one where it can be."""
        role = "system" if message["role"] == "developer" and not self._knows_developer else message["role"]
        adapted, content = {**message, "role": role}, message["content"]
        if "tool_calls" in message:
            empty, as_text = self._call_form(None if content is None else "", render)
            if as_text:
                adapted["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
            if not content:
                return adapted | {"content": empty}
        return adapted | {"content": self._content(role, content, render)}

    def _content(self, role: str, content: Any, render: Render) -> Any:
        if isinstance(content, str):
            needs_parts = not self._takes_text("user", render) and self._takes_parts("user", render)
            return [_part(content)] if needs_parts and not self._takes_text(role, render) else content
        if not self._takes_parts(role, render) and (self._takes_text(role, render) or self._takes_text("user", render)):
            return text_of(content)
        return content

    def _takes_text(self, role: str, render: Render) -> bool:
        return _TEXT in (self._sample(self._chat(role, _TEXT, render), render) or "")

    def _takes_parts(self, role: str, render: Render) -> bool:
        parts = [_part(_TEXT) | {"hidden": _HIDDEN}, _part(_MORE_TEXT)]
        prompt = self._sample(self._chat(role, parts, render), render) or ""
        return _TEXT in prompt and _MORE_TEXT in prompt and _HIDDEN not in prompt

    def _chat(self, role: str, content: Any, render: Render) -> list[Message]:
        """The shortest usual chat that has such a message. A role of the caller's own is tried as the user's."""
        question = {"role": "user", "content": "a"}
        if role in ("system", "developer"):
            return [{"role": role, "content": content}, question]
        if role == "assistant":
            return [question, {"role": role, "content": content}, question]
        if role == "tool":
            return _tool_chat(*self._call_form("", render), content)
        return [{"role": "user", "content": content}]

    def _call_form(self, given: str | None, render: Render) -> tuple[str | None, bool]:
        """The content of a message that has only calls, and whether their arguments must be JSON text."""
        for as_text in False, True:
            for empty in given, "" if given is None else None:
                prompt = self._sample(_tool_chat(empty, as_text, "a"), render) or ""
                is_garbled = any(quote + _KEY in prompt for quote in ("'", '\\"'))
                if empty is None and (other := self._sample(_tool_chat("", as_text, "a"), render)):
                    is_garbled |= any(prompt.count(word) > other.count(word) for word in ("None", "null"))
                if _VALUE in prompt and not is_garbled:
                    return empty, as_text
        return "", False

    def _sample(self, messages: list[Message], render: Render) -> str | None:
        """The prompt for one of this module's chats, or None if the template does not take it."""
        if (key := repr(messages)) not in self._samples:
            try:
                self._samples[key] = render(messages)
            except MessagesError:
                self._samples[key] = None
        return self._samples[key]


def _part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    return with_function(call, arguments=json.dumps(function_of(call)["arguments"], ensure_ascii=False))


def _tool_chat(empty: str | None, as_text: bool, result: Any) -> list[Message]:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "f", "arguments": {_KEY: _VALUE}}}
    return [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": empty, "tool_calls": [_with_text_arguments(call) if as_text else call]},
        {"role": "tool", "tool_call_id": _CALL_ID, "name": "f", "content": result},
    ]
