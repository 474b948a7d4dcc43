"""OpenAI's /v1/chat/completions."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from qdequant.models.completion import Completion, Delta
from qdequant.models.request import Request
from qdequant.models.text.messages import read_messages, text_of
from qdequant.server.apis.choices import ChoicesBody, ChoicesExchange, finite
from qdequant.server.chat import ChatExchange, ChatFields, ChatRequest, NamedTool
from qdequant.server.errors import ApiError
from qdequant.server.exchange import Served
from qdequant.server.fields import Fields, ListOf, without_none


class _AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: ListOf[NamedTool]


class _AllowedChoice(Fields):
    allowed_tools: _AllowedTools


class _Body(ChoicesBody, ChatFields):
    LACKING: ClassVar[Mapping[str, object]] = {
        **ChatFields.LACKING,
        **{"audio": None, "modalities": ["text"], "web_search_options": None, "moderation": None},
        **{"functions": [], "function_call": "none", "echo": False, "documents": []},
    }

    messages: ListOf[dict[str, Any]]
    tools: ListOf[dict[str, Any]] = []
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    continue_final_message: bool = False
    add_generation_prompt: bool = True


def _read_chat(body: _Body) -> ChatRequest:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true, found false", param="top_logprobs")
    chat = ChatRequest(
        body,
        body.messages,
        body.tools,
        body.tool_choice,
        body.parallel_tool_calls,
        thinking=body.reasoning_effort,
        form=body.response_format,
        logprobs=body.top_logprobs if body.logprobs else None,
        n=body.n,
    )
    if isinstance(body.tool_choice, dict) and body.tool_choice.get("type") == "allowed_tools":
        allowed = _AllowedChoice.read(body.tool_choice).allowed_tools
        chat.allow_only({tool.function.name for tool in allowed.tools}, allowed.mode)
    if body.continue_final_message:
        *chat.messages, last = read_messages(body.messages)
        if last["role"] != "assistant" or "tool_calls" in last:
            raise ApiError(400, "continue_final_message needs a last message that is the assistant's, without calls")
        chat.answer_start = text_of(last["content"])
    elif not body.add_generation_prompt:
        raise ApiError(400, "add_generation_prompt may be false only beside continue_final_message, found it alone")
    return chat


class ChatCompletions(ChatExchange, ChoicesExchange):
    def __init__(self, body: Mapping[str, Any], served: Served) -> None:
        fields = _Body.read(body)
        self._set_chat(_read_chat(fields), served)
        self._set_up(fields, served, "chatcmpl-", "chat.completion.chunk")
        self._has_logprobs = fields.logprobs
        self._num_calls, self._has_begun = [0] * fields.n, False

    def whole(self, requests: list[Request]) -> dict[str, Any]:
        completions = [request.result() for request in requests]
        choices = [
            {
                "index": index,
                "message": _message(completion),
                "logprobs": self._logprobs([completion]),
                "finish_reason": completion.finish_reason,
            }
            for index, completion in enumerate(completions)
        ]
        return self._head | {"object": "chat.completion", "choices": choices, "usage": self._usage(completions)}

    def more(self, index: int, deltas: list[Delta]) -> str:
        delta: dict[str, Any] = {}
        if reasoning := "".join([each.reasoning or "" for each in deltas]):
            delta["reasoning_content"] = reasoning
        if text := "".join([each.text or "" for each in deltas]):
            delta["content"] = text
        if calls := [call for each in deltas for call in each.tool_calls]:
            delta["tool_calls"] = [{"index": i, **call} for i, call in enumerate(calls, self._num_calls[index])]
            self._num_calls[index] += len(calls)
        if not delta and not self._has_logprobs:
            return ""
        return self._roles_once() + self._delta(index, delta, self._logprobs(deltas))

    def end(self, index: int, completion: Completion) -> str:
        delta = {"content": ""} if _message(completion)["content"] == "" else {}
        return self._roles_once() + self._delta(index, delta, finish_reason=completion.finish_reason)

    def _roles_once(self) -> str:
        """The openai package's reader needs the choices to begin in their order, each in a chunk without tokens."""
        if self._has_begun:
            return ""
        self._has_begun = True
        return "".join([self._delta(index, {"role": "assistant"}) for index in range(self.choices_per_prompt)])

    def _delta(self, index: int, delta: object, logprobs: object = None, finish_reason: str | None = None) -> str:
        return self._chunk({"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason})

    def _logprobs(self, parts: Sequence[Delta | Completion]) -> dict[str, Any] | None:
        if not self._has_logprobs:
            return None
        content = [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*other) for other in top.items()]}
            for part in parts
            for token, logprob, top in zip(part.tokens, part.logprobs or (), part.top_logprobs or (), strict=True)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        name, spelling = self._spell(token)
        return {"token": name, "logprob": finite(logprob), "bytes": list(spelling)}


def _message(completion: Completion) -> dict[str, Any]:
    content = None if completion.tool_calls and not completion.text else completion.text
    further = {"reasoning_content": completion.reasoning or None, "tool_calls": completion.tool_calls or None}
    return {"role": "assistant", "content": content, "refusal": None, **without_none(further)}
