"""`Request`: what `Model.submit` returns."""

import functools
import threading
import time
from collections.abc import Callable
from typing import NoReturn, Self

from qdequant.arguments import real
from qdequant.models.completion import Completion, Delta
from qdequant.models.reply import Reply, Signal


class Request:
    """A reply that is being generated. It is an iterator of `Delta`s, for `for` and `async for` alike.

    The engine never waits for a reader, and keeps the deltas until they are read. Dropping a request cancels it.
    """

    def __init__(self, reply: Reply, cancel: Callable[[], None], prompt_tokens: int = 0) -> None:
        self._reply, self._cancel = reply, cancel
        self.prompt_tokens = prompt_tokens
        """The prompt's length."""

    def __del__(self) -> None:
        self.cancel()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Request cannot be copied or pickled, but its result can")

    def cancel(self) -> None:
        """Ends the request within a step, with the tokens that it has by then. Does nothing if it has ended."""
        if not self.is_done:
            self._cancel()

    def result(self, timeout: float | None = None) -> Completion:
        """Waits for the whole reply. After `timeout` seconds it raises `TimeoutError`, and the request goes on."""
        seconds = None if timeout is None else real(timeout, "timeout", 0, threading.TIMEOUT_MAX)
        if not wait_until(lambda: self.is_done, self._reply.has_ended, seconds):
            raise TimeoutError(f"the request has not ended after {timeout} s")
        return self._reply.completion()

    @property
    def is_done(self) -> bool:
        """Whether the reply has ended. If so, no delta is still to come, and `result` does not wait."""
        return self._reply.last is not None

    def take_deltas(self) -> list[Delta]:
        """The deltas that have come and are unread. It neither waits nor raises."""
        return list(iter(self._reply.take_delta, None))

    def on_news(self, wake: Callable[[], object]) -> None:
        """Calls `wake` when there may be an unread delta, or the reply has ended.

        The call may come from the engine's thread, so it must not wait, and it may come twice.
        """
        self._reply.has_news.waiters.append(wake)
        if self._has_news():
            wake()

    def on_done(self, wake: Callable[[], object]) -> None:
        """As `on_news`, for the end alone."""
        self._reply.has_ended.waiters.append(wake)
        if self.is_done:
            wake()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        while (delta := self._take_delta(StopIteration)) is None:
            wait_until(self._has_news, self._reply.has_news)
        return delta

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        import asyncio  # slow to import, and loaded already in any program that comes here

        while (delta := self._take_delta(StopAsyncIteration)) is None:
            event = asyncio.Event()
            self.on_news(functools.partial(asyncio.get_running_loop().call_soon_threadsafe, event.set))
            await event.wait()
        return delta

    def _has_news(self) -> bool:
        return self.is_done or self._reply.has_unread

    def _take_delta(self, end: type[Exception]) -> Delta | None:
        """None if the next is yet to come."""
        last = self._reply.last  # read first, since no delta comes after it
        if (delta := self._reply.take_delta()) is None and last:
            raise last.error or end
        return delta


def wait_until(condition: Callable[[], bool], signal: Signal, timeout: float | None = None) -> bool:
    """False if the time ran out."""
    deadline = None if timeout is None else time.monotonic() + timeout
    while not condition():
        sleep = threading.Lock()
        sleep.acquire()
        signal.waiters.append(sleep.release)
        if not condition() and not sleep.acquire(
            timeout=-1 if deadline is None else max(deadline - time.monotonic(), 0)
        ):
            return False
    return True
