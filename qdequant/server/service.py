"""Takes a request from its body to its answer: admits it, does its slow work in a thread, and tells what went wrong."""

import asyncio
import contextlib
import logging
import time
import traceback
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from qdequant.errors import PromptTooLongError
from qdequant.models.request import Request
from qdequant.server.allowance import Allowance, Share
from qdequant.server.answer import Answer
from qdequant.server.body import MAX_BODY_BYTES, parse_body, read_body
from qdequant.server.errors import ApiError, ContextError
from qdequant.server.exchange import Exchange, Served
from qdequant.server.metrics import Metrics
from qdequant.server.refusal import Refusal
from qdequant.server.wire import to_json

_CLIENT_LEFT = 499
"""The status by which nginx counts a request whose client has gone."""
_MAX_HELD_BYTES = 16 * MAX_BODY_BYTES
_MAX_QUERY_BYTES = 4 * 2**20
"""A query encodes all its text, while a prompt is given up soon after it passes the context."""
_SMALL_BODY_BYTES, _THREADS, _THREADS_FOR_LARGE_BODIES = 2**18, 32, 4

_Result = TypeVar("_Result")
_log = logging.getLogger(__name__)


class Service:
    """What all requests share."""

    def __init__(self, served: Served, max_queue: int) -> None:
        self.served = served
        self.places = Allowance(served.model.max_sequences + max_queue, "running and waiting sequences")
        self.metrics = Metrics(served.model, self.places)
        self._held_bytes = Allowance(_MAX_HELD_BYTES, "bytes of bodies")
        # Large bodies take turns, which bounds their memory, and keeps the small ones from waiting behind them.
        self._threads = ThreadPoolExecutor(_THREADS, "qdequant-request")
        self._threads_for_large = ThreadPoolExecutor(_THREADS_FOR_LARGE_BODIES, "qdequant-large-request")
        self._is_stopped = False

    def stop(self) -> None:
        """Ends all replies, and waits for the engine."""
        self._is_stopped = True
        self.served.model.close()

    async def work_on_body(self, http: HttpRequest, most_bytes: int, work: Callable[[Any], _Result]) -> _Result:
        with self._held_bytes.share() as held_bytes:
            body = await read_body(http, most_bytes, held_bytes)
            threads = self._threads if len(body) <= _SMALL_BODY_BYTES else self._threads_for_large
            return await asyncio.wrap_future(threads.submit(lambda: work(parse_body(body))))

    @contextlib.asynccontextmanager
    async def admitted(self, http: HttpRequest, send: Send) -> AsyncIterator["Ticket"]:
        """Holds a request's places, and answers any error that its work raises."""
        with self.places.share() as places:
            ticket = Ticket(places)
            try:
                yield ticket
            except Exception as error:
                places.resize(0)
                refusal = self.api_error(error)
                ticket.status = refusal.status
                await Refusal(http.scope, refusal)(http.scope, http.receive, send)
            finally:
                self.metrics.requests.labels(http.scope["path"], ticket.status).inc()

    def api_error(self, error: Exception) -> ApiError:
        if (failure := self.served.model.failure).done():
            return ApiError(500, f"the GPU has failed, and the server is ending: {failure.result()}")
        if self._is_stopped:
            return ApiError(503, "the server was stopped before the reply had ended")
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ClientDisconnect):
            return ApiError(_CLIENT_LEFT, "the client has left")
        if isinstance(error, PromptTooLongError):
            return ContextError(error)
        if isinstance(error, ValueError | TypeError | NotImplementedError):
            return ApiError(400, str(error))
        frames = "".join(traceback.format_tb(error.__traceback__))
        _log.error("a request failed with %s\n%s", type(error).__name__, frames)  # its message might quote a prompt
        return ApiError(500, f"{type(error).__name__}: {error}")


@dataclass
class Ticket:
    places: Share
    status: int = 200
    """What the request is counted as. A stream that fails has long sent its 200."""


@dataclass(frozen=True)
class Query:
    """The endpoint for a function from a body to its answer, which needs no GPU."""

    service: Service
    function: Callable[[Mapping[str, Any], Served], object]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self.service.admitted(http := HttpRequest(scope, receive), send) as ticket:
            ticket.places.resize(1)
            text = await self.service.work_on_body(
                http, _MAX_QUERY_BYTES, lambda body: to_json(self.function(body, self.service.served))
            )
            await Response(text, media_type="application/json")(scope, receive, send)


@dataclass(frozen=True)
class Generation:
    """The endpoint for an API that generates."""

    service: Service
    api: type[Exchange]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, arrival = self.service, time.monotonic()
        async with service.admitted(http := HttpRequest(scope, receive), send) as ticket:
            ticket.places.resize(1)
            exchange, requests, refusal = await service.work_on_body(
                http, MAX_BODY_BYTES, lambda body: self._start(http, body, ticket)
            )
            answer = Answer(service.served.model, exchange, requests, receive, send)
            try:
                with answer:
                    if refusal:
                        await answer.begin_stream()
                        raise refusal
                    completions = await (answer.stream() if exchange.is_streamed else answer.wait())
            except Exception as error:
                if not answer.is_streaming:
                    raise
                failure = service.api_error(error)
                ticket.status = failure.status
                await answer.end_stream(exchange.fail(failure))
                return
            now = time.monotonic()
            first_token = (answer.first_token_at or now) - arrival
            service.metrics.add_answer(completions, exchange.choices_per_prompt, first_token, now - arrival)
            if exchange.is_streamed:
                await answer.end_stream(exchange.finish(completions))
            else:
                text = await asyncio.to_thread(lambda: to_json(exchange.whole(requests)))
                await Response(text, media_type="application/json")(scope, receive, send)

    def _start(self, http: HttpRequest, body: Any, ticket: Ticket) -> tuple[Exchange, list[Request], ApiError | None]:
        """Also gives an error that is to be told in a stream, and raises any other."""
        exchange = self.api(body, self.service.served)
        ticket.places.resize(exchange.num_sequences)
        try:
            return exchange, exchange.submit(), None
        except PromptTooLongError as error:
            if not exchange.streams_long_prompt_error(http.headers):
                raise
            return exchange, [], ContextError(error)
