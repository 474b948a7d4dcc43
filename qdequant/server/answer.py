"""Follows a request's replies on the event loop, and sends them."""

import asyncio
import functools
import time
from collections.abc import Sequence

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Send

from qdequant.models.completion import Completion
from qdequant.models.model import Model
from qdequant.models.request import Request
from qdequant.server.exchange import Exchange

_KEEP_ALIVE_SECONDS = 5
_MOST_DELTAS_ON_LOOP = 64
"""A longer backlog is written in a thread, as is an echoed prompt: with log-probabilities it would stall the loop."""
_PAUSE_PER_SEQUENCE, _SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.008, 0.1
"""A write costs many times what a token does, and takes the GIL from the engine. So the more sequences run, the longer
a stream gathers tokens after each write, and all together write about 500 times a second."""
_EAGER_DELTAS = 3
"""No pause comes before so many are read, since a reply may begin with markers or with a part of a character."""
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class Answer:
    """As a context, it cancels the replies when it ends, and as soon as the client leaves."""

    def __init__(self, model: Model, exchange: Exchange, requests: list[Request], receive: Receive, send: Send) -> None:
        self._model, self._exchange, self._requests = model, exchange, requests
        self._receive, self._send = receive, send
        self._loop, self._alarm = asyncio.get_running_loop(), asyncio.Event()
        self._wake = functools.partial(self._loop.call_soon_threadsafe, self._alarm.set)
        self._listened_to: set[int] = set()
        self._last_write = time.monotonic()
        self._has_client_left = self.is_streaming = False
        self.first_token_at: float | None = None

    def __enter__(self) -> None:
        self._watcher = asyncio.create_task(self._watch_client())
        for request in (*self._exchange.scores, *self._requests):
            request.on_done(self._wake)
        if self._requests:
            self._requests[0].on_news(self._note_first_token)

    def __exit__(self, *error: object) -> None:
        self._watcher.cancel()
        del self._watcher  # its traceback has this answer, so the replies would wait for the garbage collector
        self._cancel()

    async def wait(self) -> list[Completion]:
        """The replies, when all have ended."""
        await self._wait_for(self._exchange.scores)
        return await self._wait_for(self._requests)

    async def stream(self) -> list[Completion]:
        """Sends the replies as they come, up to the end of the last one."""
        exchange, unfinished, completions = self._exchange, dict(enumerate(self._requests)), dict[int, Completion]()
        await self.begin_stream()
        await self._wait_for(exchange.scores)
        num_read = 0
        while unfinished:
            self._alarm.clear()
            events, num_read_before = [], num_read
            for index, request in list(unfinished.items()):
                is_done = request.is_done  # read first, since no delta comes after it
                deltas = request.take_deltas()
                if self._has_client_left:
                    raise ClientDisconnect
                if len(deltas) > _MOST_DELTAS_ON_LOOP or (exchange.scores and (deltas or is_done)):
                    events.append(await asyncio.to_thread(exchange.more, index, deltas))
                elif deltas:
                    events.append(exchange.more(index, deltas))
                num_read += len(deltas)
                if is_done:
                    try:
                        completions[index] = self._completion(unfinished.pop(index))
                    except Exception:
                        await self._write("".join(events))  # the tokens before an error are still the client's
                        raise
                    events.append(exchange.end(index, completions[index]))
            await self._write("".join(events))
            if unfinished:
                await self._wait_for_news(unfinished, may_pause=num_read > max(num_read_before, _EAGER_DELTAS))
        return [completions[index] for index in range(len(completions))]

    async def begin_stream(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self.is_streaming = True
        await self._write(self._exchange.begin(self._requests))

    async def end_stream(self, events: str) -> None:
        await self._send({"type": "http.response.body", "body": events.encode()})

    async def _wait_for(self, requests: Sequence[Request]) -> list[Completion]:
        completions = []
        for request in requests:
            self._alarm.clear()
            while not request.is_done:
                await self._sleep(_KEEP_ALIVE_SECONDS)
                self._alarm.clear()
                if self.is_streaming:
                    await self._write("")
            completions.append(self._completion(request))
        return completions

    async def _wait_for_news(self, unfinished: dict[int, Request], may_pause: bool) -> None:
        """A reply's end cuts any pause short."""
        pause = min(self._model.stats.running * _PAUSE_PER_SEQUENCE, _LONGEST_PAUSE)
        if may_pause and pause >= _SHORTEST_PAUSE:
            await self._sleep(pause)
            return
        for index in unfinished.keys() - self._listened_to:
            self._listened_to.add(index)
            unfinished[index].on_news(functools.partial(self._hear, index))
        await self._sleep(self._last_write + _KEEP_ALIVE_SECONDS - time.monotonic())

    def _hear(self, index: int) -> None:
        """Runs on the engine's thread."""
        self._listened_to.discard(index)
        self._wake()

    def _note_first_token(self) -> None:
        self.first_token_at = self.first_token_at or time.monotonic()

    async def _sleep(self, seconds: float) -> None:
        timer = self._loop.call_later(seconds, self._alarm.set)
        try:
            await self._alarm.wait()
        finally:
            timer.cancel()

    async def _write(self, events: str) -> None:
        """Without events it only keeps the stream alive, if that is due."""
        if not events:
            if time.monotonic() < self._last_write + _KEEP_ALIVE_SECONDS:
                return
            events = self._exchange.keep_alive()
        await self._send({"type": "http.response.body", "body": events.encode(), "more_body": True})
        self._last_write = time.monotonic()

    def _completion(self, request: Request) -> Completion:
        """Only a client that leaves cancels a reply, or the end of the server, which the service knows of."""
        if (completion := request.result()).finish_reason == "cancelled":
            raise ClientDisconnect
        return completion

    async def _watch_client(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._has_client_left = True
        self._cancel()

    def _cancel(self) -> None:
        """The waiting ones go first, or they would start in the others' place."""
        for request in reversed([*self._requests, *self._exchange.scores]):
            request.cancel()
