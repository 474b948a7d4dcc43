"""The server's paths."""

import time
from collections.abc import Awaitable, Callable

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from qdequant.server.apis.chat_completions import ChatCompletions
from qdequant.server.apis.completions import Completions
from qdequant.server.apis.messages import Messages, count_tokens
from qdequant.server.apis.models import describe_model, list_models
from qdequant.server.apis.responses import Responses
from qdequant.server.apis.tokens import describe_tokenizer, detokenize, tokenize
from qdequant.server.errors import ApiError
from qdequant.server.guards import HEALTH_PATH, Access, Guard
from qdequant.server.refusal import Refusal
from qdequant.server.service import Generation, Query, Service
from qdequant.server.wire import to_json


def build_app(service: Service, access: Access) -> Starlette:
    served, started = service.served, int(time.time())

    async def health(request: Request) -> Response:
        has_failed = served.model.failure.done()
        return JSONResponse({"status": "failed" if has_failed else "ok"}, 500 if has_failed else 200)

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    with_body: dict[str, Generation | Query] = {
        "/v1/chat/completions": Generation(service, ChatCompletions),
        "/v1/completions": Generation(service, Completions),
        "/v1/responses": Generation(service, Responses),
        "/v1/messages": Generation(service, Messages),
        "/v1/messages/count_tokens": Query(service, count_tokens),
        "/tokenize": Query(service, tokenize),
        "/detokenize": Query(service, detokenize),
    }
    without_body = {
        HEALTH_PATH: health,
        "/metrics": metrics,
        "/v1/models": _constant(list_models(served, started)),
        "/v1/models/{name:path}": _constant(describe_model(served, started)),
        "/tokenizer_info": _constant(describe_tokenizer(served)),
    }
    routes = [Route(path, endpoint, methods=["POST"]) for path, endpoint in with_body.items()]
    routes += [Route(path, endpoint) for path, endpoint in without_body.items()]

    middleware = [Middleware(Guard, access)]
    if access.origins:  # ahead of the guard, since a browser asks for leave without the key
        cors = Middleware(
            CORSMiddleware,
            allow_origins=list(access.origins),
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
        )
        middleware.insert(0, cors)
    app = Starlette(routes=routes, middleware=middleware, exception_handlers={HTTPException: _no_route})
    app.router.redirect_slashes = False
    return app


def _constant(content: object) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        return Response(to_json(content), media_type="application/json")

    return endpoint


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"the server has no {request.method} {request.scope['path']:.200}"
    refusal = Refusal(request.scope, ApiError(error.status_code, message))
    refusal.headers.update(error.headers or {})
    return refusal
