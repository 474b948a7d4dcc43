"""The body of OpenAI's /v1/responses, as a chat request."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from qdequant.server.chat import (
    AssistantTurn,
    ChatFields,
    ChatRequest,
    Message,
    function_tool,
    named_choice,
    text_message,
    tool_result,
)
from qdequant.server.errors import ApiError, unsupported
from qdequant.server.fields import PLAIN_TEXT, Fields, Format, ListOf, text_as

_CUSTOM_INPUT = "input"
"""Models know only functions, so a custom tool is one with this single parameter."""
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {_CUSTOM_INPUT: {"type": "string", "description": "The tool's whole input, as free text."}},
    "required": [_CUSTOM_INPUT],
    "additionalProperties": False,
}
_LOGPROBS = "message.output_text.logprobs"


class _Text(Fields):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class _Refusal(Fields):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


_Texts = Annotated[ListOf[Annotated[_Text | _Refusal, Field(discriminator="type")]], text_as("text")]


class _FunctionTool(Fields):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _InputFormat(Fields):
    type: Literal["text", "grammar"]
    syntax: str | None = None
    definition: str | None = None


class _CustomTool(Fields):
    type: Literal["custom"]
    name: str
    description: str | None = None
    format: _InputFormat | None = None


class _Namespace(Fields):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: ListOf[Annotated[_FunctionTool | _CustomTool, Field(discriminator="type")]]


class _BuiltInTool(Fields):
    """Codex offers these to every model. Beside tools of the client's own they are left out, and so never called."""

    type: Literal["web_search", "web_search_preview", "image_generation", "tool_search"]


_Tools = ListOf[Annotated[_FunctionTool | _CustomTool | _Namespace | _BuiltInTool, Field(discriminator="type")]]


class _Message(Fields):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: _Texts


class _Reasoning(Fields):
    type: Literal["reasoning"]
    content: _Texts = []
    summary: _Texts = []


class _Call(Fields):
    call_id: str
    name: str
    namespace: str | None = None


class _FunctionCall(_Call):
    type: Literal["function_call"]
    arguments: str


class _CustomCall(_Call):
    type: Literal["custom_tool_call"]
    input: str


class _CallOutput(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Texts


class _AdditionalTools(Fields):
    type: Literal["additional_tools"]
    tools: _Tools


def _as_items(given: Any) -> Any:
    """A text is the user's message, and a message may leave out its type."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item for item in items]


_Item = Annotated[
    _Message | _Reasoning | _FunctionCall | _CustomCall | _CallOutput | _AdditionalTools, Field(discriminator="type")
]


class _NamedTool(Fields):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class _AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: ListOf[_NamedTool]


class _Mode(Fields):
    type: Literal["auto", "none", "required"]


class _TextOptions(Fields):
    format: Format = PLAIN_TEXT


class _ReasoningOptions(Fields):
    effort: str | None = None


class Body(ChatFields):
    LACKING: ClassVar[Mapping[str, object]] = {
        **ChatFields.LACKING,
        **{"previous_response_id": None, "conversation": None, "prompt": None, "background": False},
        **{"top_logprobs": 0, "moderation": None, "response_format": None},
    }

    input: Annotated[ListOf[_Item], BeforeValidator(_as_items)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: _Tools = []
    tool_choice: Annotated[
        _Mode | _NamedTool | _AllowedTools,
        Field(discriminator="type"),
        BeforeValidator(lambda choice: {"type": choice} if isinstance(choice, str) else choice),
    ] = _Mode(type="auto")
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: ListOf[str] = []
    metadata: dict[str, Any] = {}

    def settings(self) -> dict[str, Any]:
        """What a response repeats of its request."""
        same = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p"}
        choice = self.tool_choice
        return {name: getattr(self, name) for name in same} | {
            "tools": [tool.model_dump(exclude_none=True) for tool in self.tools if not isinstance(tool, _BuiltInTool)],
            "tool_choice": choice.type if isinstance(choice, _Mode) else choice.model_dump(exclude_none=True),
        }


class ClientTool(NamedTuple):
    """A tool as its client knows it."""

    name: str
    namespace: str | None
    is_custom: bool


def read_chat(body: Body) -> tuple[ChatRequest, dict[str, ClientTool]]:
    """Also gives the tools, by the names that the model knows them by."""
    if _LOGPROBS in body.include:
        raise unsupported("include", _LOGPROBS, "without log-probabilities")
    if body.max_output_tokens is not None:
        body.max_tokens = body.max_output_tokens
    offered = [*body.tools, *(tool for item in body.input if isinstance(item, _AdditionalTools) for tool in item.tools)]
    tools = list(_functions(offered))
    if offered and not tools:
        raise unsupported("tools", offered[0].type, "the client's own")
    chat = ChatRequest(
        body,
        _messages(body),
        [function for _, function in tools],
        tool_choice=None,
        parallel_tool_calls=body.parallel_tool_calls,
        thinking=body.reasoning.effort,
        form=body.text.format,
    )
    if isinstance(choice := body.tool_choice, _AllowedTools):
        chat.allow_only({_flat_name(tool.namespace, tool.name) for tool in choice.tools}, choice.mode)
    elif isinstance(choice, _NamedTool):
        chat.tool_choice = named_choice(_flat_name(choice.namespace, choice.name))
    else:
        chat.tool_choice = choice.type
    return chat, {function["function"]["name"]: known for known, function in tools}


def _functions(tools: Iterable[Fields], namespace: str | None = None) -> Iterator[tuple[ClientTool, dict[str, Any]]]:
    for tool in tools:
        if isinstance(tool, _Namespace):
            yield from _functions(tool.tools, tool.name)
        elif isinstance(tool, _FunctionTool):
            function = function_tool(_flat_name(namespace, tool.name), tool.description, tool.parameters, tool.strict)
            yield ClientTool(tool.name, namespace, is_custom=False), function
        elif isinstance(tool, _CustomTool):
            description = tool.description or ""
            if tool.format and tool.format.definition:
                description += f"\n\nThe input must follow this {tool.format.syntax} grammar:\n{tool.format.definition}"
            function = function_tool(_flat_name(namespace, tool.name), description.strip(), _CUSTOM_PARAMETERS)
            yield ClientTool(tool.name, namespace, is_custom=True), function


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _messages(body: Body) -> list[Message]:
    if not body.input:
        raise ApiError(400, "input must not be empty", param="input")
    messages = [text_message("system", [body.instructions])] if body.instructions else []
    for is_reply, items in itertools.groupby(body.input, _is_from_assistant):
        if is_reply:
            messages.append(_assistant_message(items))
            continue
        for item in items:
            if isinstance(item, _Message):
                messages.append(text_message(item.role, [part.text for part in item.content]))
            elif isinstance(item, _CallOutput):
                messages.append(tool_result(item.call_id, [part.text for part in item.output]))
    return messages


def _is_from_assistant(item: _Item) -> bool:
    return item.role == "assistant" if isinstance(item, _Message) else isinstance(item, _Reasoning | _Call)


def _assistant_message(items: Iterable[_Item]) -> Message:
    turn = AssistantTurn()
    for item in items:
        if isinstance(item, _Message):
            turn.texts += [part.text for part in item.content]
        elif isinstance(item, _Reasoning):
            turn.reasoning += [part.text for part in item.content or item.summary]
        elif isinstance(item, _FunctionCall | _CustomCall):
            arguments = item.arguments if isinstance(item, _FunctionCall) else {_CUSTOM_INPUT: item.input}
            turn.add_call(item.call_id, _flat_name(item.namespace, item.name), arguments)
    return turn.message()
