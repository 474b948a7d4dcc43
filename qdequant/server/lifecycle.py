"""The server's socket, and how its process runs and ends."""

import asyncio
import contextlib
import gc
import ipaddress
import math
import socket
import sys
import time
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from qdequant.errors import NoDeviceError
from qdequant.server.service import Service

_IDLE_SECONDS = 120
"""Longer than clients and balancers keep an idle connection, so that none sends on one that we are just closing."""
_STALL_SECONDS, _SECONDS_FOR_LAST_WORDS = 600, 3
_POLL_SECONDS, _TICKS_PER_SECOND = 0.05, 10
_SWITCH_SECONDS = 0.0002
"""The engine gives up the GIL many times in a step, and beside a busy thread waits so long for it each time."""


def resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple[object, ...], bool]:
    """The address to bind to, and whether only this machine can reach it."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        raise ValueError(f"--host must be an address or a name of this machine, found {host!r}: {error}") from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, address, ipaddress.ip_address(address[0]).is_loopback


def bind(family: socket.AddressFamily, address: tuple[object, ...]) -> socket.socket:
    """A socket that does not listen yet, so connections are refused until the server is ready."""
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)  # only so does asyncio set TCP_NODELAY
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise OSError(f"cannot listen on port {address[1]} of {address[0]}: {error.strerror}") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


def run(
    app: ASGIApp, service: Service, listener: socket.socket, drain_seconds: float, greet: Callable[[], None]
) -> None:
    """Serves until a signal has come and the requests have ended. Raises if the GPU fails."""
    _allow_many_connections()
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # or each full collection would walk the vocabulary, while the engine stands still
    (failure := service.served.model.failure).add_done_callback(lambda _: _silence_destructors())
    _Server(app, service, drain_seconds, greet).run([listener])
    if failure.done():
        raise NoDeviceError(f"the GPU has failed: {failure.result()}")


def _silence_destructors() -> None:
    """On a failed GPU each of CuPy's prints a traceback, through both hooks, and hundreds would bury the cause."""
    sys.excepthook, sys.unraisablehook = lambda *_: None, lambda _: None


class _Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, service: Service, drain_seconds: float, greet: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app,
            http=H11Protocol,  # which bounds the size of the headers
            ws="none",
            loop="asyncio",
            lifespan="off",
            log_level="error",  # its warnings are of what any client may send, such as an offer to upgrade
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_IDLE_SECONDS,
        )
        super().__init__(config)
        self._service, self._failure = service, service.served.model.failure
        self._drain_seconds, self._greet, self._deadline = drain_seconds, greet, math.inf
        self._stalls: dict[object, tuple[object, float]] = {}
        """For each connection that waits for its client, how far it has come, and since when."""

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._greet()

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SECOND == 0:
            self._drop_stalled()
        return await super().on_tick(counter) or self._failure.done()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal drains, and a second ends the replies at once."""
        self._deadline = time.monotonic() + (0 if self.should_exit else self._drain_seconds)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(super().shutdown(sockets))
        while not (draining.done() or self._failure.done()) and time.monotonic() < self._deadline:
            await asyncio.wait([draining], timeout=_POLL_SECONDS)
        await asyncio.to_thread(self._service.stop)
        await asyncio.wait([draining], timeout=_SECONDS_FOR_LAST_WORDS)
        for connection in list(self.server_state.connections):  # those of clients that do not read, or do not send
            connection.transport.abort()
        await draining

    def _drop_stalled(self) -> None:
        """A client that never reads would keep its place for ever, and one that never ends its headers a socket."""
        earlier, self._stalls, now = self._stalls, {}, time.monotonic()
        for connection in [each for each in self.server_state.connections if isinstance(each, H11Protocol)]:
            unsent, request = progress = connection.transport.get_write_buffer_size(), connection.cycle
            if unsent or request is None or request.response_complete:
                before, since = earlier.get(connection, (None, now))
                self._stalls[connection] = progress, since if progress == before else now
                if progress == before and now - since > _STALL_SECONDS:
                    connection.transport.abort()


def _allow_many_connections() -> None:
    """The usual limit on open files is less than a full queue takes."""
    if sys.platform != "win32":
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError):  # macOS states a limit that it does not grant
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
