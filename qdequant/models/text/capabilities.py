"""Puts messages and tools into the forms that a template takes, and finds how it writes calls.

No file says which those are, and given another a template may fail, skip it, or print it as Python would. So each
form is tried once on a small chat.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from qdequant.models.text.escaping import disguised
from qdequant.models.text.messages import REASONING_KEYS, Message, function_of, text_of, with_function
from qdequant.models.text.reply_parser import ReplyFormat, ReplyParser
from qdequant.models.text.syntax import CALL_SYNTAXES, THINK_TAGS, TIGHT_THINK_TAGS, CallSyntax, ReasoningSyntax
from qdequant.models.text.template import MessagesError, Renderer
from qdequant.models.text.tool_turns import arrange_tool_turns, join_interjections, with_named_ids, with_short_ids
from qdequant.models.text.tools import Tool

# Digits pass through any filter unchanged.
_TEXT, _MORE_TEXT, _HIDDEN, _KEY, _VALUE = (f"7319046{digit}" for digit in range(5))
_CALL_ID = "call00001"  # Mistral's templates want nine letters or digits
_TOOL_NAME = "f73190465"
_PARAMETERS = {"type": "object", "properties": {_KEY: {"type": "string", "description": "a"}}, "required": [_KEY]}
_FUNCTION: dict[str, Any] = {"name": _TOOL_NAME, "description": "a", "parameters": _PARAMETERS}
_TOOL = {"type": "function", "function": _FUNCTION}
_CHOICE = {"type": "integer", "description": "a", "enum": [1], "default": 1}
_KEYWORDS = ("description", "type", "properties", "required", "nullable")
"""The parameters that Gemma 4's first templates leave out, as if they were a schema's own keys."""


class Capabilities:
    """What has been found out about one template. Its renderers have none of a caller's variables."""

    def __init__(self, source: str) -> None:
        self._knows_developer = bool(re.search(r"""["']developer["']""", source))
        self._samples: dict[str, str | None] = {}

    def call_syntax(self, render: Renderer) -> CallSyntax | None:
        """The syntax that reads back a call that the template has written."""
        form = self._call_form("", render)
        for syntax in CALL_SYNTAXES:
            chat = _tool_chat(*form, "a", question=_TEXT, call_id=_id_in(syntax, 0))
            asked, answered = (self._sample(turns, render, tools=[_TOOL]) or "" for turns in (chat[:1], chat))
            reply = answered.removeprefix(asked) if answered.startswith(asked) else answered.partition(_TEXT)[2]
            parsed = ReplyParser(ReplyFormat(calls=syntax, tools={_TOOL_NAME: _TOOL})).add(reply, is_last=True)
            if [json.loads(call["function"]["arguments"]) for call in parsed.tool_calls] == [{_KEY: _VALUE}]:
                return syntax
        return None

    def shows_tools(self, render: Renderer) -> bool:
        return _TOOL_NAME in (self._sample(self._chat("user", _TEXT, render), render, tools=[_TOOL]) or "")

    def spaced(self, syntax: ReasoningSyntax | None, render: Renderer) -> ReasoningSyntax | None:
        """The syntax with the white space that the template has between the reasoning and an answer."""
        is_tight = syntax is THINK_TAGS and THINK_TAGS.end + _TEXT in self._with_old_answer(render)
        return TIGHT_THINK_TAGS if is_tight else syntax

    def always_reasons(self, syntax: ReasoningSyntax, render: Renderer) -> bool:
        """Whether even old answers follow an empty reasoning, and no switch gives a new one that, as in Kimi's."""
        return syntax.start + syntax.end + _TEXT in self._with_old_answer(render) and not self._with_old_answer(
            render, enable_thinking=False, thinking=False
        ).rstrip().endswith(syntax.end)

    def first_effort(self, efforts: Sequence[str], switches: dict[str, bool], render: Renderer) -> str:
        """The first that the template takes. Qwen3.8's refuses all but three."""
        chat = self._chat("user", "a", render)
        taken = (each for each in efforts if self._sample(chat, render, reasoning_effort=each, **switches) is not None)
        return next(taken, efforts[0])

    def adapt_tools(self, tools: list[Tool], render: Renderer) -> list[Tool]:
        """Some templates fail on a tool that has only a name, and gpt-oss's on a choice whose default is no text."""
        functions = [tool["function"] for tool in tools]
        if not self._takes_function({"name": _TOOL_NAME}, render):
            functions = list(map(_with_empty_fields, functions))
        if not self._takes_function(_FUNCTION | {"parameters": {"properties": {_KEY: _CHOICE}}}, render):
            functions = list(map(_with_text_defaults, functions))
        if self._drops_keywords(render):
            functions = list(map(_with_disguised_keywords, functions))
        return [tool | {"function": function} for tool, function in zip(tools, functions, strict=True)]

    def adapt_turns(self, messages: list[Message], render: Renderer) -> tuple[list[int], list[Message]]:
        """The index that each message had, and the chat with its calls and results as the template needs them."""
        counts = [len(message.get("tool_calls", ())) for message in messages]
        one_at_a_time = max(counts) > 1 and not self._takes_two_calls(render)
        arranged = list(arrange_tool_turns(messages, one_at_a_time=one_at_a_time))
        if any(counts) and not self._takes_interjections(render):
            arranged = join_interjections(arranged)
        messages = [message for _, message in arranged]
        if any(counts) and not self._takes_any_id(render):
            messages = with_short_ids(messages)
        return [position for position, _ in arranged], messages

    def adapt_ids(self, messages: list[Message], render: Renderer) -> list[Message]:
        """Kimi's own templates write a call's id alone, which must therefore have the name in it."""
        syntax = self.call_syntax(render) if any("tool_calls" in message for message in messages) else None
        if syntax is None or not syntax.id_form:
            return messages
        first, second = (_tool_chat(*self._call_form("", render), "a", call_id=_id_in(syntax, i)) for i in (0, 1))
        prompt = self._sample([*first, *second[1:]], render) or ""
        counts_anew = prompt.count(_id_in(syntax, 0)) > prompt.count(_id_in(syntax, 1))
        return with_named_ids(messages, syntax.id_form, counts_anew=counts_anew)

    def adapt(self, message: Message, render: Renderer) -> Message:
        """A copy of a message in a form that the template takes, which is the given one where it can be."""
        reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), None)
        if "tool_calls" in message and message["content"] and self._trips_on_remarks(render):
            remark, message = text_of(message["content"]), message | {"content": None}
            reasoning = f"{reasoning}\n\n{remark}" if isinstance(reasoning, str) else remark
        adapted = self._adapt_content(message, render)
        if message["role"] != "assistant" or not isinstance(reasoning, str):
            return adapted
        for place in (*REASONING_KEYS, "content"):
            if self._takes_reasoning(place, "", render):
                if "tool_calls" in message and message["content"] and not self._takes_reasoning(place, "a", render):
                    # gpt-oss's template has one place for the reasoning and the remark beside a call.
                    reasoning, adapted["content"] = f"{reasoning}\n\n{text_of(message['content'])}", ""
                return _with_reasoning(adapted, place, reasoning)
        return adapted

    def _takes_function(self, function: dict[str, Any], render: Renderer) -> bool:
        tools = [_TOOL | {"function": function}]
        return bool(self._sample(self._chat("user", "a", render), render, tools=tools))

    def _drops_keywords(self, render: Renderer) -> bool:
        def shows(key: str) -> bool:
            properties = {key: {"type": "string", "description": _VALUE}}
            tools = [_TOOL | {"function": _FUNCTION | {"parameters": _PARAMETERS | {"properties": properties}}}]
            return _VALUE in (self._sample(self._chat("user", "a", render), render, tools=tools) or "")

        return not shows(_KEYWORDS[0]) and shows(_KEY)

    def _with_old_answer(self, render: Renderer, **variables: Any) -> str:
        return self._sample(self._chat("assistant", _TEXT, render), render, **variables) or ""

    def _trips_on_remarks(self, render: Renderer) -> bool:
        """A remark makes DeepSeek's templates drop the calls. Gemma 4's take it for the answer after the results."""
        question, calling, result = _tool_chat(*self._call_form("", render), _MORE_TEXT)
        prompt = self._sample([question, calling | {"content": _TEXT}, result], render) or ""
        if _VALUE in prompt:
            return _TEXT in prompt.partition(_MORE_TEXT)[2]
        return _VALUE in (self._sample([question, calling, result], render) or "")

    def _takes_reasoning(self, place: str, remark: str, render: Renderer) -> bool:
        question, calling, result = _tool_chat(*self._call_form("", render), "a")
        calling = _with_reasoning(calling | {"content": remark}, place, _TEXT)
        prompt = self._sample([question, calling, result], render) or ""
        return _TEXT in prompt and "'thinking'" not in prompt  # which would be the parts, printed as Python does

    def _takes_two_calls(self, render: Renderer) -> bool:
        question, calling, result = _tool_chat(*self._call_form("", render), "a")
        prompt = self._sample([question, calling | {"tool_calls": 2 * calling["tool_calls"]}, result, result], render)
        return (prompt or "").count(_VALUE) >= 2

    def _takes_interjections(self, render: Renderer) -> bool:
        """Mistral's templates want an answer between a result and the user's next message."""
        chat = _tool_chat(*self._call_form("", render), "a")
        return self._sample([*chat, chat[0]], render) is not None or self._sample(chat, render) is None

    def _takes_any_id(self, render: Renderer) -> bool:
        form = self._call_form("", render)
        usual, long = (self._sample(_tool_chat(*form, "a", call_id=own), render) for own in (_CALL_ID, 2 * _CALL_ID))
        return long is not None or usual is None

    def _adapt_content(self, message: Message, render: Renderer) -> Message:
        role = "system" if message["role"] == "developer" and not self._knows_developer else message["role"]
        adapted, content = {**message, "role": role}, message["content"]
        if "tool_calls" in message:
            empty, as_text = self._call_form(None if content is None else "", render)
            if as_text:
                adapted["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
            if not content:
                return adapted | {"content": empty}
        return adapted | {"content": self._content(role, content, render)}

    def _content(self, role: str, content: Any, render: Renderer) -> Any:
        if isinstance(content, str):
            needs_parts = not self._takes_text("user", render) and self._takes_parts("user", render)
            return [_part(content)] if needs_parts and not self._takes_text(role, render) else content
        if not self._takes_parts(role, render) and (self._takes_text(role, render) or self._takes_text("user", render)):
            return text_of(content)
        return content

    def _takes_text(self, role: str, render: Renderer) -> bool:
        return _TEXT in (self._sample(self._chat(role, _TEXT, render), render) or "")

    def _takes_parts(self, role: str, render: Renderer) -> bool:
        parts = [_part(_TEXT) | {"hidden": _HIDDEN}, _part(_MORE_TEXT)]
        prompt = self._sample(self._chat(role, parts, render), render) or ""
        return _TEXT in prompt and _MORE_TEXT in prompt and _HIDDEN not in prompt

    def _chat(self, role: str, content: Any, render: Renderer) -> list[Message]:
        """The shortest usual chat that has such a message. A role of the caller's own is tried as the user's."""
        question = {"role": "user", "content": "a"}
        if role in ("system", "developer"):
            return [{"role": role, "content": content}, question]
        if role == "assistant":
            return [question, {"role": role, "content": content}, question]
        if role == "tool":
            return _tool_chat(*self._call_form("", render), content)
        return [{"role": "user", "content": content}]

    def _call_form(self, given: str | None, render: Renderer) -> tuple[str | None, bool]:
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

    def _sample(self, messages: list[Message], render: Renderer, **variables: Any) -> str | None:
        """The prompt for one of this module's chats, or None if the template does not take it."""
        if (key := repr((messages, variables))) not in self._samples:
            try:
                self._samples[key] = render(messages, **variables)
            except MessagesError:
                self._samples[key] = None
        return self._samples[key]


def _part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _with_empty_fields(function: dict[str, Any]) -> dict[str, Any]:
    empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return function | {key: value for key, value in empty.items() if key not in function}


def _with_text_defaults(function: dict[str, Any]) -> dict[str, Any]:
    """A parameter that is one of some choices gets its default as JSON text."""
    if not isinstance(properties := function.get("parameters", {}).get("properties"), dict):
        return function
    changed = {
        key: own | {"default": json.dumps(own["default"], ensure_ascii=False)}
        for key, own in properties.items()
        if isinstance(own, dict) and own.keys() & {"enum", "oneOf"} and not isinstance(own.get("default", ""), str)
    }
    return function | {"parameters": function["parameters"] | {"properties": properties | changed}}


def _with_disguised_keywords(value: Any, names_properties: bool = False) -> Any:
    if isinstance(value, list):
        return list(map(_with_disguised_keywords, value))
    if not isinstance(value, dict):
        return value
    return {
        disguised(key) if names_properties and key in _KEYWORDS else key: _with_disguised_keywords(
            item, key == "properties" and not names_properties
        )
        for key, item in value.items()
    }


def _id_in(syntax: CallSyntax, index: int) -> str:
    return syntax.id_form.format(name=_TOOL_NAME, index=index) or _CALL_ID


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    return with_function(call, arguments=json.dumps(function_of(call)["arguments"], ensure_ascii=False))


def _with_reasoning(message: Message, place: str, reasoning: str) -> Message:
    """The place is a key, or "content" for a part ahead of the text, as in Mistral's templates."""
    message = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    if place != "content":
        return message | {place: reasoning}
    return message | {"content": [{"type": "thinking", "thinking": reasoning}, _part(text_of(message["content"]))]}


def _tool_chat(
    empty: str | None, as_text: bool, result: Any, *, question: str = "a", call_id: str = _CALL_ID
) -> list[Message]:
    call = {"id": call_id, "type": "function", "function": {"name": _TOOL_NAME, "arguments": {_KEY: _VALUE}}}
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": empty, "tool_calls": [_with_text_arguments(call) if as_text else call]},
        {"role": "tool", "tool_call_id": call_id, "name": _TOOL_NAME, "content": result},
    ]
