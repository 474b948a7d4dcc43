"""Decides who may call the server."""

import hashlib
import hmac
import ipaddress
from collections.abc import Collection
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from qdequant.server.errors import ApiError
from qdequant.server.refusal import Refusal

HEALTH_PATH = "/health"
_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")
"""No public DNS has these names, so no web page can be served from them."""


@dataclass(frozen=True)
class Access:
    """With a key, only that counts. Without one, the checks keep out the web pages in the user's browser.

    A browser tells a page's `Origin` on each POST. A page whose own name was made to point here has that in `Host`.
    """

    key: str | None = field(repr=False)
    hosts: Collection[str]
    """In lower case and without ports. "*" allows all, here and among the origins."""
    origins: Collection[str]
    is_on_loopback: bool

    def check(self, headers: Headers) -> None:
        if self.key is not None:
            self._check_key(headers, self.key)
            return
        if not self._allows_host(name := host_name(headers.get("host", "localhost"))):
            raise ApiError(403, f"the Host must be local or given to --allow-host, found {name!r:.80}")
        if "origin" in headers and not {headers["origin"], "*"}.intersection(self.origins):
            raise ApiError(403, f"a web page's Origin must be given to --allow-origin, found {headers['origin']!r:.80}")

    def _allows_host(self, name: str) -> bool:
        if name in _LOCAL_NAMES or name in self.hosts or "*" in self.hosts:
            return True
        try:
            return ipaddress.ip_address(name).is_loopback or not self.is_on_loopback
        except ValueError:
            return False

    @staticmethod
    def _check_key(headers: Headers, key: str) -> None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offers = [headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""]
        if not any(hmac.compare_digest(_digest(offer), _digest(key)) for offer in offers):
            message = "the server's key must be in 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
            raise ApiError(401, f"{message}, found {'another' if any(offers) else 'none'}", code="invalid_api_key")


class Guard:
    """Middleware. Anyone may ask for the server's health, as a balancer must."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            if scope["path"] != HEALTH_PATH:
                self._access.check(Headers(scope=scope))
        except ApiError as error:
            app = Refusal(scope, error)
        await app(scope, receive, send)


def host_name(host: str) -> str:
    """The name or address in a `Host`, without its port or brackets."""
    name, colon, port = host.rpartition(":")
    return (name if colon and port.isdecimal() else host).removeprefix("[").removesuffix("]").lower()


def _digest(key: str) -> bytes:
    """Digests have one length, so the time of comparing them does not tell the key's."""
    return hashlib.sha256(key.encode()).digest()
