"""The work that servers are timed on, and the check that they did all of it."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.load import Load, Reply, Request, run_load
from benchmarks.made_up_vocabulary import fresh_messages
from benchmarks.record import Row
from benchmarks.servers import Server, ServerError

SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
"""Both servers' defaults."""
SPEED, MEDIAN, TAIL = "tokens a second", "first token, median ms", "first token, 99% ms"

_FIELDS = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["reader", "writer", "owner"]},
    "active": {"type": "boolean"},
    "note": {"type": "string", "maxLength": 200},
}
_PERSON = {"type": "object", "properties": _FIELDS, "required": [*_FIELDS], "additionalProperties": False}
SCHEMA = {"type": "array", "items": _PERSON, "minItems": 100}
"""No reply is long enough to complete it. The limits make a model without sense leave its strings."""


@dataclass(frozen=True)
class Work:
    vocab_size: int
    prompt_tokens: int = 512
    reply_tokens: int = 256
    rounds: int = 4
    """Requests for each client. Fewer than four clients make as many as four would."""

    def __str__(self) -> str:
        return f"streamed chats with fresh prompts of {self.prompt_tokens} tokens and replies of {self.reply_tokens}"

    def num_requests(self, clients: int) -> int:
        return self.rounds * max(clients, 4)

    def messages(self) -> list[dict[str, str]]:
        return fresh_messages(self.vocab_size, self.prompt_tokens)

    def request(self, schema: Mapping[str, Any] | None = None) -> Request:
        body = {"model": "any", "messages": self.messages(), "max_tokens": self.reply_tokens, "ignore_eos": True}
        if schema:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "people", "schema": schema}}
        return Request(body | SAMPLING)

    def fault(self, reply: Reply) -> str | None:
        """What is wrong with a reply, if anything."""
        if reply.error or reply.was_dropped:
            return reply.error
        found = tuple((reply.usage or {}).get(key) for key in ("prompt_tokens", "completion_tokens"))
        if found != (expected := (self.prompt_tokens, self.reply_tokens)):
            return f"the prompt and the reply must have {expected} tokens, found {found}"
        return None if reply.estimated_tokens else "the reply has no text"

    def send(self, server: Server, clients: int, count: int, schema: Mapping[str, Any] | None = None) -> Load:
        """Raises unless every reply is whole."""
        load = run_load(server.port, [self.request(schema) for _ in range(count)], clients)
        if faults := [fault for reply in load.replies if (fault := self.fault(reply))]:
            raise ServerError(f"{len(faults)} of {count} requests failed, first with: {faults[0]}")
        return load

    def measure(self, server: Server, clients: int, schema: Mapping[str, Any] | None = None) -> Row:
        """The figures of a run that follows one round, which bears all first uses."""
        self.send(server, clients, clients, schema)
        load = self.send(server, clients, self.num_requests(clients), schema)
        waits = [1e3 * reply.first_token_seconds for reply in load.replies if reply.first_token_seconds]
        return {
            SPEED: len(load.replies) * self.reply_tokens / load.seconds,
            MEDIAN: statistics.median(waits),
            TAIL: float(np.percentile(waits, 99)),
            "clients' % of a core": 100 * load.cpu_seconds / load.seconds,
        }
