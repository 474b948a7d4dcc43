"""OpenAI's /v1/responses, without stored state."""

import itertools
import json
import time
from collections.abc import Mapping
from typing import Any

from starlette.datastructures import Headers

from qdequant.models.completion import Completion, Delta
from qdequant.models.request import Request
from qdequant.server.apis.responses_request import Body, ClientTool, read_chat
from qdequant.server.chat import ChatExchange, Part, parts_of
from qdequant.server.errors import ApiError
from qdequant.server.exchange import Served
from qdequant.server.wire import named_event, new_id

_TEXT_TYPES = {"reasoning": "reasoning_text", "answer": "output_text"}


class Responses(ChatExchange):
    def __init__(self, body: Mapping[str, Any], served: Served) -> None:
        fields = Body.read(body)
        chat, self._tools = read_chat(fields)
        self._set_chat(chat, served)
        self._head = fields.settings() | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": fields.model or served.name,
            "store": False,
        }
        self._numbers = itertools.count()
        self._output: list[dict[str, Any]] = []
        """The items that are done."""
        self._open_kind, self._open_id, self._open_texts = "", "", list[str]()

    def whole(self, requests: list[Request]) -> dict[str, Any]:
        self.more(0, requests[0].take_deltas())
        self.end(0, completion := requests[0].result())
        return self._ended(completion)

    def begin(self, requests: list[Request]) -> str:
        return self._event("created", response=self._response("in_progress")) + self.keep_alive()

    def more(self, index: int, deltas: list[Delta]) -> str:
        events = []
        for part in parts_of(deltas):
            if part.kind != self._open_kind:
                events.append(self._close_text("completed"))
                events.append(self._add_call(part) if part.kind == "call" else self._open_text(part.kind))
            if part.kind != "call":
                self._open_texts.append(part.text)
                events.append(self._text_event("delta", delta=part.text))
        return "".join(events)

    def end(self, index: int, completion: Completion) -> str:
        return self._close_text(_status(completion))

    def finish(self, completions: list[Completion]) -> str:
        return self._event(_status(completions[0]), response=self._ended(completions[0]))

    def fail(self, error: ApiError) -> str:
        cause = {
            "code": error.code or ("server_error" if error.status >= 500 else "invalid_prompt"),
            "message": str(error),
        }
        return self._event("failed", response=self._response("failed") | {"error": cause})

    def keep_alive(self) -> str:
        """An event, since Codex gives up on a stream that has only comments."""
        return self._event("in_progress", response=self._response("in_progress"))

    def streams_long_prompt_error(self, headers: Headers) -> bool:
        """Only that makes Codex shorten its chat. It names itself in this header."""
        return self.is_streamed and headers.get("originator", "").lower().startswith("codex")

    def _event(self, kind: str, **fields: Any) -> str:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def _response(self, status: str) -> dict[str, Any]:
        unset = {"error": None, "incomplete_details": None, "usage": None}
        return self._head | unset | {"status": status, "output": self._output}

    def _ended(self, completion: Completion) -> dict[str, Any]:
        usage = {
            "input_tokens": completion.prompt_tokens,
            "input_tokens_details": {"cached_tokens": completion.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(completion.tokens),
            "output_tokens_details": {"reasoning_tokens": completion.reasoning_tokens},
            "total_tokens": completion.prompt_tokens + len(completion.tokens),
        }
        details = {"reason": "max_output_tokens"} if completion.finish_reason == "length" else None
        return self._response(_status(completion)) | {"usage": usage, "incomplete_details": details}

    def _open_text(self, kind: str) -> str:
        self._open_kind, self._open_id, self._open_texts = kind, new_id("msg_" if kind == "answer" else "rs_"), []
        added = self._event(
            "output_item.added", output_index=len(self._output), item=self._text_item("in_progress", [])
        )
        return added + self._part_event("content_part.added", part=self._text_part(""))

    def _close_text(self, status: str) -> str:
        if not self._open_kind:
            return ""
        part = self._text_part(text := "".join(self._open_texts))
        events = self._text_event("done", text=text) + self._part_event("content_part.done", part=part)
        events += self._add_done(self._text_item(status, [part]))
        self._open_kind = ""
        return events

    def _text_item(self, status: str, content: list[dict[str, Any]]) -> dict[str, Any]:
        item = {"id": self._open_id, "status": status, "content": content}
        if self._open_kind == "answer":
            return item | {"type": "message", "role": "assistant"}
        return item | {"type": "reasoning", "summary": []}

    def _text_part(self, text: str) -> dict[str, Any]:
        further: dict[str, Any] = {"annotations": [], "logprobs": []} if self._open_kind == "answer" else {}
        return {"type": _TEXT_TYPES[self._open_kind], "text": text, **further}

    def _text_event(self, stage: str, **fields: Any) -> str:
        further: dict[str, Any] = {"logprobs": []} if self._open_kind == "answer" else {}
        return self._part_event(f"{_TEXT_TYPES[self._open_kind]}.{stage}", **fields, **further)

    def _part_event(self, kind: str, **fields: Any) -> str:
        return self._event(kind, item_id=self._open_id, output_index=len(self._output), content_index=0, **fields)

    def _add_call(self, call: Part) -> str:
        tool = self._tools.get(call.name) or ClientTool(call.name, None, is_custom=False)
        if tool.is_custom:
            kind, prefix, key, text = "custom_tool_call", "ctc_", "input", _custom_input(call.text)
        else:
            kind, prefix, key, text = "function_call", "fc_", "arguments", call.text
        item = {"id": new_id(prefix), "type": kind, "call_id": call.call_id, "name": tool.name}
        item |= {"namespace": tool.namespace} if tool.namespace else {}
        index = len(self._output)
        events = [
            self._event("output_item.added", output_index=index, item=item | {key: "", "status": "in_progress"}),
            self._event(f"{kind}_{key}.delta", item_id=item["id"], output_index=index, delta=text),
            self._event(f"{kind}_{key}.done", item_id=item["id"], output_index=index, name=tool.name, **{key: text}),
            self._add_done(item | {key: text, "status": "completed"}),
        ]
        return "".join(events)

    def _add_done(self, item: dict[str, Any]) -> str:
        self._output.append(item)
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)


def _status(completion: Completion) -> str:
    return "incomplete" if completion.finish_reason == "length" else "completed"


def _custom_input(arguments: str) -> str:
    """A model may give the one parameter another name. Any other arguments reach the tool as their JSON."""
    values = json.loads(arguments)
    given = next(iter(values.values()), "")
    return given if isinstance(given, str) and len(values) <= 1 else arguments
