"""Messages as OpenAI's clients send them, checked and in one form."""

import json
import random
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

from qdequant.models.text.tokenizer import check_text

Message = dict[str, Any]
"""A message in the one form. Its `content` is a str, a list of text parts, or None beside `tool_calls`. That key is
absent or has calls, whose `arguments` are a dict. No other key's value is None."""

INSTRUCTING_ROLES = ("system", "developer")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""The names under which clients send old reasoning back, and templates read it."""
CALL_ID = re.compile(r"[A-Za-z0-9]{9}")
"""An id that every template takes. Mistral's take no other."""

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {"function": "tool"}
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
"""Where a part has its text, by its type."""
_MEDIA_KEYS = ("images", "audio")
"""Of ollama's messages, and of OpenAI's."""


def read_messages(messages: object) -> list[Message]:
    if not isinstance(messages, list | tuple):
        raise TypeError(f"messages must be a list of dicts, found {type(messages).__name__}")
    if not messages:
        raise ValueError("messages must not be empty")
    return [_read_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def alternating(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """The chat for a strict template: later system messages are the user's, and the user's in a row are one."""
    chat: list[Message] = []
    for message in read_messages(messages):
        if message["role"] in INSTRUCTING_ROLES and chat and chat[-1]["role"] not in INSTRUCTING_ROLES:
            message["role"] = "user"
        if message["role"] == "user" and chat and chat[-1]["role"] == "user":
            chat[-1]["content"] = f"{text_of(chat[-1]['content'])}\n\n{text_of(message['content'])}"
        else:
            chat.append(message)
    return chat


def new_call_id(source: random.Random) -> str:
    return "".join(source.choices(string.ascii_letters + string.digits, k=9))


def text_of(content: str | list[dict[str, Any]] | None) -> str:
    """A content as one text. Its parts go on lines of their own, as in llama-server."""
    return "\n".join(part["text"] for part in content) if isinstance(content, list) else content or ""


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """The dict with a call's name and arguments. Templates also take those from the call itself."""
    function: dict[str, Any] = call.get("function", call)
    return function


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    """A copy of a call with another name or other arguments."""
    return call | ({"function": call["function"] | changes} if "function" in call else changes)


def _read_message(given: object, name: str) -> Message:
    if not isinstance(given, Mapping):
        raise TypeError(f"{name} must be a dict with 'role' and 'content', found {type(given).__name__}")
    # Clients send their unused fields as None, and templates ask only whether a key is there.
    message = {key: value for key, value in given.items() if value is not None}
    if media := [key for key in _MEDIA_KEYS if message.get(key)]:
        raise ValueError(f"{name} must have only text, since the model reads nothing else, found {media[0]!r}")
    calls = message.pop("tool_calls", None) or []
    if not isinstance(calls, list | tuple):
        raise TypeError(f"{name}['tool_calls'] must be a list of dicts, found {type(calls).__name__}")
    if "function_call" in message:  # the older form of a call
        calls = [*calls, {"function": message.pop("function_call")}]
    if "role" not in message or not ("content" in given or "refusal" in message or calls):
        raise ValueError(f"{name} must have a 'role', and 'content' or 'tool_calls'")
    role = check_text(message["role"], f"{name}['role']")
    message["role"] = role = _ROLES.get(role.strip().lower(), role)
    content = message.get("content", message.get("refusal"))
    if content is None and role not in ("assistant", "tool"):
        raise ValueError(f"{name} has the role {role!r}, so its 'content' must be a str or a list of parts, found None")
    if calls:
        message["tool_calls"] = [_read_call(call, f"{name}['tool_calls'][{i}]") for i, call in enumerate(calls)]
    message["content"] = None if content is None and calls else _read_content(content, f"{name}['content']")
    return message


def _read_content(content: object, name: str) -> str | list[dict[str, Any]]:
    if not isinstance(content, str | list | tuple | None):
        raise TypeError(f"{name} must be a str or a list of parts, found {type(content).__name__}")
    if isinstance(content, str) or not content:
        return check_text(content or "", name)
    return [_read_part(part, f"{name}[{i}]") for i, part in enumerate(content)]


def _read_part(part: object, name: str) -> dict[str, Any]:
    if isinstance(part, str):
        part = {"text": part}
    if not isinstance(part, Mapping):
        raise TypeError(f"{name} must be a dict with 'type' and 'text', found {type(part).__name__}")
    if (key := _TEXT_KEYS.get(str(kind := part.get("type", "text")))) is None:
        raise ValueError(f"{name} must have the type 'text', since the model reads nothing else, found {kind!r}")
    return {**part, "type": "text", "text": check_text(part.get(key), f"{name}[{key!r}]")}


def _read_call(call: object, name: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping) or not function.get("name"):
        raise ValueError(f"{name} must be a dict whose 'function' has a 'name' and 'arguments'")
    read = {
        "name": check_text(function["name"], f"the name in {name}"),
        "arguments": _read_arguments(function.get("arguments"), f"the arguments of {name}"),
    }
    rest = {key: value for key, value in call.items() if value is not None}
    return {"type": "function", **rest, "function": read} if "function" in call else rest | read


def _read_arguments(arguments: object, name: str) -> Mapping[str, Any]:
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments) if arguments.strip() else None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name} must be a dict or its JSON text, found invalid JSON: {error}") from None
    if not isinstance(arguments, Mapping | None):
        raise ValueError(f"{name} must be a dict or its JSON text, found {type(arguments).__name__}")
    return arguments or {}
