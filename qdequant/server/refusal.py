"""An error as an HTTP response."""

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from qdequant.server.body import discard_body
from qdequant.server.errors import ApiError
from qdequant.server.wire import to_json

_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class Refusal(Response):
    """Its body has the form of the API that was called, which on a shared path only a header tells."""

    media_type = "application/json"

    def __init__(self, scope: Scope, error: ApiError) -> None:
        is_anthropic = scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)
        body = error.for_anthropic() if is_anthropic else error.for_openai()
        super().__init__(to_json(body), error.status, _HEADERS.get(error.status))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        await discard_body(scope, receive)
        await send({"type": "http.response.body"})
