"""The thread that owns an engine. Other threads reach it through one queue.

They share no lock with it, so neither Ctrl-C nor a finalizer in any of them can leave it waiting or half changed.
"""

import contextlib
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from qdequant.device import Backend
from qdequant.models.engine.engine import Engine
from qdequant.models.engine.request import EngineRequest, Output
from qdequant.models.engine.waiting import grouped_by_prefix

Listener = Callable[[Output], bool | None]
"""Gets each output of a request, on the engine's thread, so it must never wait. True ends the request."""

_PAUSE_SECONDS = 0.05


class _Message(NamedTuple):
    added: Mapping[EngineRequest, Listener] = {}
    cancelled: Sequence[EngineRequest] = ()


class Worker:
    def __init__(self, backend: Backend, engine: Engine, stream: object) -> None:
        self._backend, self._engine, self._stream = backend, engine, stream
        self._inbox: queue.SimpleQueue[_Message] = queue.SimpleQueue()
        self._listeners: dict[EngineRequest, Listener] = {}
        self.is_closed = False
        self._has_left_loop = False
        self.stats = engine.stats()
        """Replaced before the outputs of a step are given."""
        self.failure = Future[BaseException]()
        """If the device fails for good, its result is set to the error, before any request hears of that."""
        self.failure.set_running_or_notify_cancel()  # so that no waiter can cancel it
        device = backend.driver.current_device()
        self._thread = threading.Thread(target=self._run, args=(device,), name="qdequant-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: Mapping[EngineRequest, Listener]) -> None:
        """The requests arrive together, between two steps."""
        self._inbox.put(_Message(added={request: requests[request] for request in grouped_by_prefix(requests)}))
        if self._has_left_loop:  # the thread may have looked for the last time
            self._refuse_waiting()

    def cancel(self, requests: Sequence[EngineRequest]) -> None:
        if not self.is_closed:
            self._inbox.put(_Message(cancelled=requests))

    def close(self, timeout: float | None = None) -> None:
        """Cancels all requests, and waits for the engine's memory to be freed."""
        self.is_closed = True
        self._inbox.put(_Message())
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout)

    def _run(self, device: int) -> None:
        driver, fatal = self._backend.driver, None
        try:
            driver.attach(device)
            with driver.scope(self._stream):
                while not self.is_closed:
                    self._read_inbox()
                    if self._engine.has_work and not self.is_closed:
                        self._deliver(self._engine.step())
                driver.synchronize()
        except BaseException as error:  # the engine could not even start over
            self.failure.set_result(fatal := error)
        self.is_closed = self._has_left_loop = True
        self.stats = self.stats._replace(running=0, waiting=0, used_pages=0, cached_pages=0)
        for request, listener in self._listeners.items():
            _tell(listener, Output(request, finish_reason=None if fatal else "cancelled", error=fatal))
        self._listeners.clear()
        self._refuse_waiting()
        self._engine.close()
        if not fatal:
            self._backend.memory.release_unused()

    def _read_inbox(self) -> None:
        """Waits only if the engine has nothing to do. Later messages stay, so that no flood of them stops the steps."""
        if not self._engine.has_work:
            self._read(self._wait_for_message())
        for _ in range(self._inbox.qsize()):
            self._read(self._inbox.get_nowait())

    def _wait_for_message(self) -> _Message:
        """A pause of some length goes to preparing the engine."""
        with contextlib.suppress(queue.Empty):
            return self._inbox.get(timeout=_PAUSE_SECONDS)
        while self._inbox.empty() and self._engine.prepare():
            pass
        return self._inbox.get()

    def _read(self, message: _Message) -> None:
        self._listeners.update(message.added)
        for request in message.added:
            self._engine.add_request(request)
        for request in message.cancelled:
            self._engine.abort(request)
        self._deliver(self._engine.take_outputs())

    def _deliver(self, outputs: list[Output]) -> None:
        self.stats = self._engine.stats()
        for output in outputs:
            if (listener := self._listeners.get(output.request)) is not None and _tell(listener, output):
                del self._listeners[output.request]
                self._engine.abort(output.request)

    def _refuse_waiting(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                for request, listener in self._inbox.get_nowait().added.items():
                    _tell(listener, Output(request, finish_reason="cancelled"))


def _tell(listener: Listener, output: Output) -> bool:
    """Whether that ends the request. A listener that raises gets its own error as the last output."""
    try:
        return bool(listener(output)) or output.is_last
    except BaseException as error:
        with contextlib.suppress(BaseException):
            listener(Output(output.request, error=error))
        return True
