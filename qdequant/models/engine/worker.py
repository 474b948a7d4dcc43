"""The thread that owns an engine. Other threads reach it through one queue.

They share no lock with it, so neither Ctrl-C nor a finalizer in any of them can leave it waiting or half changed.
"""

import contextlib
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from qdequant.device import Backend
from qdequant.models.engine.engine import Engine
from qdequant.models.engine.request import EngineRequest, Output

Listener = Callable[[Output], bool | None]
"""Gets each output of a request, on the engine's thread, so it must never wait. True ends the request."""


class _Message(NamedTuple):
    added: Mapping[EngineRequest, Listener] = {}
    cancelled: Sequence[EngineRequest] = ()


class Worker:
    def __init__(self, backend: Backend, engine: Engine, stream: object) -> None:
        self._backend, self._engine, self._stream = backend, engine, stream
        self._inbox: queue.SimpleQueue[_Message] = queue.SimpleQueue()
        self._listeners: dict[EngineRequest, Listener] = {}
        self.is_closed = False
        device = backend.driver.current_device()
        self._thread = threading.Thread(target=self._run, args=(device,), name="qdequant-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: Mapping[EngineRequest, Listener]) -> None:
        """The requests arrive together, between two steps."""
        self._inbox.put(_Message(added=requests))
        if self.is_closed:  # the thread may have looked for the last time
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
            fatal = error
        self.is_closed = True
        for request, listener in self._listeners.items():
            with contextlib.suppress(Exception):
                listener(Output(request, finish_reason=None if fatal else "cancelled", error=fatal))
        self._listeners.clear()
        self._refuse_waiting()
        del self._engine
        if not fatal:
            self._backend.memory.release_unused()

    def _read_inbox(self) -> None:
        """Waits for a message only if the engine has nothing to do."""
        with contextlib.suppress(queue.Empty):
            while not self.is_closed:
                self._read(self._inbox.get(block=not self._engine.has_work))

    def _read(self, message: _Message) -> None:
        self._listeners.update(message.added)
        for request in message.added:
            self._engine.add_request(request)
        for request in message.cancelled:
            self._engine.abort(request)
        self._deliver(self._engine.take_outputs())

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            if (listener := self._listeners.get(request := output.request)) is None:
                continue
            try:
                ends = listener(output)
            except Exception as error:
                ends = listener(Output(request, error=error)) or True
            if ends or output.is_last:
                del self._listeners[request]
                self._engine.abort(request)

    def _refuse_waiting(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                for request, listener in self._inbox.get_nowait().added.items():
                    listener(Output(request, finish_reason="cancelled"))
