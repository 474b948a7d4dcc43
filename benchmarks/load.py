"""Clients that stream chat completions, each sending its next request when the last has ended.

They speak HTTP on bare asyncio streams: the usual libraries take longer over an event than the server does.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks.servers import HOST, ServerError

_SECONDS_FOR_A_REPLY = 600
_ERROR_BYTES = 500
_CHARACTERS_PER_TOKEN = 6
"""In the made-up vocabulary, on average."""


class Request(NamedTuple):
    body: Mapping[str, Any]
    leave_after: int | None = None
    """The number of tokens after which the client hangs up, as far as it can tell them from their text."""


@dataclass
class Reply:
    first_token_seconds: float | None = None
    """From the start of connecting to the first event that has text."""
    estimated_tokens: int = 0
    usage: Mapping[str, Any] | None = None
    """The server's own count, since an event may have several tokens."""
    was_dropped: bool = False
    error: str | None = None


class Load(NamedTuple):
    replies: list[Reply]
    seconds: float
    cpu_seconds: float
    """The clients' own. Near `seconds`, they are what limits the rate."""


def run_load(port: int, requests: Iterable[Request], clients: int) -> Load:
    waiting, replies = iter(requests), list[Reply]()

    async def client() -> None:
        for request in waiting:
            replies.append(await _reply(port, request))

    async def all_clients() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    start, cpu_start = time.perf_counter(), time.thread_time()
    asyncio.run(all_clients())
    return Load(replies, time.perf_counter() - start, time.thread_time() - cpu_start)


async def _reply(port: int, request: Request) -> Reply:
    body = json.dumps({**request.body, "stream": True, "stream_options": {"include_usage": True}}).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: {HOST}:{port}\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    reply, start = Reply(), time.perf_counter()
    try:
        async with asyncio.timeout(_SECONDS_FOR_A_REPLY):
            reader, writer = await asyncio.open_connection(HOST, port)
            try:
                writer.write(head.encode() + body)
                async for event in _events(reader):
                    _note(reply, event, start)
                    if request.leave_after is not None and reply.estimated_tokens >= request.leave_after:
                        reply.was_dropped = True
                        break
            finally:
                writer.close()
    except (OSError, EOFError, ValueError, ServerError) as error:
        reply.error = repr(error)
    return reply


def _note(reply: Reply, event: Mapping[str, Any], start: float) -> None:
    if "error" in event:
        raise ServerError(event["error"])
    reply.usage = event.get("usage") or reply.usage
    if text := event["choices"] and event["choices"][0]["delta"].get("content"):
        reply.estimated_tokens += max(round(len(text) / _CHARACTERS_PER_TOKEN), 1)
        reply.first_token_seconds = reply.first_token_seconds or time.perf_counter() - start


async def _events(reader: asyncio.StreamReader) -> AsyncIterator[Any]:
    """The JSON of each server-sent event in a chunked response."""
    head = await reader.readuntil(b"\r\n\r\n")
    if not head.startswith(b"HTTP/1.1 200"):
        raise ServerError(head.partition(b"\r\n")[0], await reader.read(_ERROR_BYTES))
    unfinished = b""
    while size := int(await reader.readuntil(b"\r\n"), 16):
        chunk = await reader.readexactly(size + 2)
        *lines, unfinished = (unfinished + chunk[:size]).split(b"\n")
        for line in lines:
            if line == b"data: [DONE]":
                return
            if line.startswith(b"data: "):
                yield json.loads(line.removeprefix(b"data: ").decode())
    raise ServerError("the stream ended without [DONE]")
