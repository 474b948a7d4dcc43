"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from qdequant.models.completion import Completion, Delta
from qdequant.models.request import Request
from qdequant.server.chat import (
    AssistantTurn,
    ChatExchange,
    ChatFields,
    ChatRequest,
    Message,
    Part,
    function_tool,
    named_choice,
    parts_of,
    text_message,
    tool_result,
)
from qdequant.server.errors import ApiError
from qdequant.server.exchange import Served
from qdequant.server.fields import PLAIN_TEXT, Fields, Format, ListOf, text_as
from qdequant.server.wire import named_event, new_id

_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: \w+=[^;\n]*;)*\s*")
"""Claude Code begins its system prompt with this. It differs in each request, so no prefix would ever be cached."""
_MODES = {"auto": "auto", "any": "required", "none": "none"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "answer": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
"""For each kind of part, the type of its deltas and the key of their text."""
_SIGNATURE = "unsigned"
"""Some clients send thinking back only if it has a signature."""


class _Text(Fields):
    type: Literal["text"]
    text: str


_Texts = Annotated[ListOf[Annotated[_Text, Field(discriminator="type")]], text_as("text")]


class _Thinking(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Texts = []
    is_error: bool = False


_Block = Annotated[_Text | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[ListOf[_Block], text_as("text")]


class _Tool(Fields):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingSwitch(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class _OutputConfig(Fields):
    effort: str | None = None
    format: Format | None = None


class _Body(ChatFields):
    LACKING: ClassVar[Mapping[str, object]] = {
        **ChatFields.LACKING,
        "mcp_servers": [],
        "container": None,
        "thread": None,
    }

    messages: ListOf[_Message]
    system: _Texts = []
    stop_sequences: ListOf[str] = []
    tools: ListOf[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingSwitch | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: Format | None = None


def count_tokens(body: Mapping[str, Any], served: Served) -> dict[str, Any]:
    return {"input_tokens": _read_chat(_Body.read(body)).count_tokens(served)}


def _read_chat(body: _Body) -> ChatRequest:
    if not body.messages:
        raise ApiError(400, "messages must not be empty", param="messages")
    system = [text for block in body.system if (text := _BILLING_HEADER.sub("", block.text))]
    messages = [text_message("system", system)] if system else []
    for role, turn in itertools.groupby(body.messages, lambda message: message.role):
        blocks = [block for message in turn for block in message.content]
        messages += [_assistant_message(blocks)] if role == "assistant" else _other_messages(role, blocks)
    is_begun = messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]
    answer_start = messages.pop()["content"] if is_begun else None

    body.stop += body.stop_sequences
    choice, config = body.tool_choice, body.output_config
    switch = None if body.thinking is None else body.thinking.type != "disabled"
    return ChatRequest(
        body,
        messages,
        [function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in body.tools],
        named_choice(choice.name) if choice.type == "tool" else _MODES[choice.type],
        not choice.disable_parallel_tool_use,
        thinking=switch if switch is False or config.effort is None else config.effort,
        form=config.format or body.output_format or PLAIN_TEXT,
        answer_start=answer_start,
    )


def _assistant_message(blocks: Iterable[_Block]) -> Message:
    turn = AssistantTurn()
    for block in blocks:
        if isinstance(block, _Text):
            turn.texts.append(block.text)
        elif isinstance(block, _Thinking):
            turn.reasoning.append(block.thinking)
        elif isinstance(block, _ToolUse):
            turn.add_call(block.id, block.name, block.input)
        else:
            raise _misplaced(block, "assistant")
    return turn.message()


def _other_messages(role: str, blocks: list[_Block]) -> Iterator[Message]:
    """Each result is a message of its own, and must follow its call, ahead of any text."""
    texts = []
    for block in blocks:
        if isinstance(block, _Text):
            texts.append(block.text)
        elif isinstance(block, _ToolResult):
            yield tool_result(block.tool_use_id, ["Error:"] * block.is_error + [part.text for part in block.content])
        else:
            raise _misplaced(block, role)
    if texts or not blocks:
        yield text_message(role, texts)


def _misplaced(block: _Block, role: str) -> ApiError:
    return ApiError(400, f"a message of the role {role!r} cannot have a {block.type} block", param="messages")


class Messages(ChatExchange):
    def __init__(self, body: Mapping[str, Any], served: Served) -> None:
        fields = _Body.read(body)
        if fields.max_tokens is None:
            raise ApiError(400, "max_tokens: Field required", param="max_tokens")
        self._set_chat(_read_chat(fields), served)
        self._max_tokens = fields.max_tokens
        self._head = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": fields.model or served.name,
        }
        self._index, self._open_kind = -1, ""

    def whole(self, requests: list[Request]) -> dict[str, Any]:
        completion, content = requests[0].result(), [_block(part) for part in parts_of(requests[0].take_deltas())]
        return self._head | {"content": content, **self._ending(completion), "usage": _usage(completion)}

    def begin(self, requests: list[Request]) -> str:
        """How much of the prompt was cached is known only later, and the last event then corrects the usage."""
        usage = {"input_tokens": requests[0].prompt_tokens, "output_tokens": 0}
        empty: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return named_event("message_start", message=self._head | empty)

    def more(self, index: int, deltas: list[Delta]) -> str:
        events = []
        for part in parts_of(deltas):
            if part.kind != self._open_kind:
                events.append(self._close_block())
                self._index, self._open_kind = self._index + 1, part.kind
                events.append(named_event("content_block_start", index=self._index, content_block=_empty_block(part)))
            kind, key = _DELTAS[part.kind]
            events.append(self._delta({"type": kind, key: part.text}))
            if part.kind == "call":
                events.append(self._close_block())
        return "".join(events)

    def end(self, index: int, completion: Completion) -> str:
        return self._close_block()

    def finish(self, completions: list[Completion]) -> str:
        ending = named_event("message_delta", delta=self._ending(completions[0]), usage=_usage(completions[0]))
        return ending + named_event("message_stop")

    def fail(self, error: ApiError) -> str:
        return named_event("error", **error.for_anthropic())

    def keep_alive(self) -> str:
        return named_event("ping")

    def _delta(self, delta: dict[str, str]) -> str:
        return named_event("content_block_delta", index=self._index, delta=delta)

    def _close_block(self) -> str:
        kind, self._open_kind = self._open_kind, ""
        signature = self._delta({"type": "signature_delta", "signature": _SIGNATURE}) if kind == "reasoning" else ""
        return signature + named_event("content_block_stop", index=self._index) if kind else ""

    def _ending(self, completion: Completion) -> dict[str, str | None]:
        if completion.finish_reason == "length":
            reason = "max_tokens" if len(completion.tokens) == self._max_tokens else "model_context_window_exceeded"
        elif completion.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "end_turn" if completion.stop_text is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": completion.stop_text if reason == "stop_sequence" else None}


def _empty_block(part: Part) -> dict[str, Any]:
    if part.kind == "call":
        return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": {}}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


def _block(part: Part) -> dict[str, Any]:
    if part.kind == "call":
        return _empty_block(part) | {"input": json.loads(part.text, parse_float=_nearest_float)}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": _SIGNATURE}
    return {"type": "text", "text": part.text}


def _nearest_float(text: str) -> float:
    """A model may write 1e999, and JSON has no infinity."""
    return max(min(float(text), sys.float_info.max), -sys.float_info.max)


def _usage(completion: Completion) -> dict[str, int]:
    return {
        "input_tokens": completion.prompt_tokens - completion.cached_tokens,
        "cache_read_input_tokens": completion.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(completion.tokens),
    }
