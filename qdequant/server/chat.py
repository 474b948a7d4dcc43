"""The one form that every API's chat request is brought into, and the parts that its reply is written from."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from qdequant.models.completion import Delta
from qdequant.models.request import Request
from qdequant.models.text.messages import alternating
from qdequant.models.text.template import MessagesError
from qdequant.server.errors import ApiError
from qdequant.server.exchange import Exchange, Served
from qdequant.server.fields import Fields, Format, Sampling, without_none

Message = dict[str, Any]
_Result = TypeVar("_Result")


class ChatFields(Sampling):
    chat_template_kwargs: dict[str, Any] | None = None


class _Name(Fields):
    name: str


class NamedTool(Fields):
    function: _Name


@dataclass
class ChatRequest:
    """Messages, tools and the choice among them are in the form of OpenAI's chat completions."""

    fields: ChatFields
    messages: list[Message]
    tools: list[dict[str, Any]]
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    thinking: bool | str | None
    form: Format
    answer_start: str | None = None
    logprobs: int | None = None
    n: int = 1

    def allow_only(self, names: set[str], mode: str) -> None:
        """The other tools are left out of the prompt."""
        offered = [NamedTool.read(tool).function.name for tool in self.tools]
        if unknown := names.difference(offered):
            message = f"an allowed tool must be among the tools, found {min(unknown)!r:.80}"
            raise ApiError(400, message, param="tool_choice")
        self.tools = [tool for tool, name in zip(self.tools, offered, strict=True) if name in names]
        self.tool_choice = mode

    def submit(self, served: Served) -> list[Request]:
        options = self.fields.options(served.defaults, served.model.stop_tokens, self.form)
        options |= self._prompt_options(served)
        options |= without_none({"logprobs": self.logprobs, "tool_choice": self.tool_choice})
        options["parallel_tool_calls"] = self.parallel_tool_calls
        return self._with_messages(lambda messages: served.model.submit_chat_choices(messages, self.n, **options))

    def count_tokens(self, served: Served) -> int:
        options = self._prompt_options(served) | ({"tools": None} if self.tool_choice == "none" else {})
        return len(self._with_messages(lambda messages: served.model.chat_prompt(messages, **options)))

    def _prompt_options(self, served: Served) -> dict[str, Any]:
        variables = self.fields.chat_template_kwargs or {}
        follows_flag = self.thinking is None and not variables.keys() & {"enable_thinking", "reasoning_effort"}
        return {
            "tools": self.tools,
            "thinking": served.thinking if follows_flag else self.thinking,
            "chat_template_kwargs": variables,
            "answer_start": self.answer_start,
        }

    def _with_messages(self, call: Callable[[list[Message]], _Result]) -> _Result:
        """Agents send late system messages, and the user's in a row, which some templates refuse."""
        try:
            return call(self.messages)
        except MessagesError:
            return call(alternating(self.messages))


class ChatExchange(Exchange):
    def _set_chat(self, chat: ChatRequest, served: Served) -> None:
        self._chat, self._served = chat, served
        self.is_streamed, self.num_sequences = chat.fields.stream, chat.n

    def submit(self) -> list[Request]:
        requests = self._chat.submit(self._served)
        del self._chat  # a request that waits its turn keeps only its tokens
        return requests


@dataclass
class AssistantTurn:
    """Gathers the pieces of an earlier reply, which some APIs send back one by one."""

    reasoning: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)

    def add_call(self, call_id: str, name: str, arguments: str | Mapping[str, Any]) -> None:
        self.calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})

    def message(self) -> Message:
        reasoning = {"reasoning_content": "".join(self.reasoning)} if self.reasoning else {}
        return {"role": "assistant", "content": "".join(self.texts), "tool_calls": self.calls, **reasoning}


def text_message(role: str, texts: Iterable[str]) -> Message:
    parts = [{"type": "text", "text": text} for text in texts]
    return {"role": role, "content": parts[0]["text"] if len(parts) == 1 else parts}


def tool_result(call_id: str, texts: Iterable[str]) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "content": "\n".join(texts)}


def function_tool(name: str, description: str | None, parameters: object, strict: bool | None = None) -> dict[str, Any]:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": without_none(function)}


def named_choice(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name}}


class Part(NamedTuple):
    """A run of reasoning or of the answer, or one call, whose `text` is then its arguments as JSON."""

    kind: Literal["reasoning", "answer", "call"]
    text: str
    name: str = ""
    call_id: str = ""


def parts_of(deltas: Iterable[Delta]) -> list[Part]:
    """What the deltas say, in its order and in as few parts as can be."""
    runs: list[tuple[Part, list[str]]] = []

    def add(kind: Literal["reasoning", "answer"], text: str) -> None:
        if not runs or runs[-1][0].kind != kind:
            runs.append((Part(kind, ""), []))
        runs[-1][1].append(text)

    for delta in deltas:
        if delta.reasoning:
            add("reasoning", delta.reasoning)
        if delta.text:
            add("answer", delta.text)
        for call in delta.tool_calls:
            runs.append((Part("call", "", call["function"]["name"], call["id"]), [call["function"]["arguments"]]))
    return [Part(part.kind, "".join(texts), part.name, part.call_id) for part, texts in runs]
