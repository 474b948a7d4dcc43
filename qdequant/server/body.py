"""Reads a request's body and its JSON, within limits that are checked before the work that they bound."""

import asyncio
import contextlib
import json
import math
from typing import Any

import numpy as np
from starlette.requests import Request
from starlette.types import Receive, Scope

from qdequant.server.allowance import Share
from qdequant.server.errors import ApiError

MAX_BODY_BYTES = 16 * 2**20
_MAX_DEPTH, _MAX_VALUES = 64, 2**20
_SECONDS_TO_SEND, _SECONDS_TO_DISCARD = 60, 5
_IS_READ = "qdequant.is_body_read"
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGES = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


async def read_body(request: Request, most_bytes: int, held_bytes: Share) -> bytearray:
    def check_size(size: int) -> None:
        if size > most_bytes:
            raise ApiError(413, f"the body must have at most {most_bytes:,} bytes, found at least {size:,}")

    check_size(int(request.headers.get("content-length", 0)))
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise ApiError(415, f"the body must not be compressed, found the Content-Encoding {encoding!r:.80}")
    body = bytearray()
    try:
        async with asyncio.timeout(_SECONDS_TO_SEND):
            async for piece in request.stream():
                body += piece
                check_size(len(body))
                held_bytes.resize(len(body))
    except TimeoutError:
        raise ApiError(408, f"the body must arrive within {_SECONDS_TO_SEND} s, found {len(body):,} bytes") from None
    request.scope[_IS_READ] = True
    return body


async def discard_body(scope: Scope, receive: Receive) -> None:
    """If we closed while a client still sent, it would get a reset in place of our answer."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_SECONDS_TO_DISCARD):
            while not scope.get(_IS_READ) and (await receive()).get("more_body"):
                pass


def parse_body(body: bytearray) -> dict[str, Any]:
    _check_structure(body)
    try:
        parsed = json.loads(body.decode("utf-8-sig"), parse_float=_finite, parse_constant=_finite)
    except ValueError as error:
        raise ApiError(400, f"the body must be JSON in UTF-8: {error}") from None
    if not isinstance(parsed, dict):
        raise ApiError(400, f"the body must be a JSON object, found {type(parsed).__name__}")
    return parsed


def _check_structure(body: bytearray) -> None:
    """Parsed values take up to 30 times their bytes, and the parser holds the GIL until it has them all."""
    without_escapes = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(without_escapes.translate(None, _NOT_STRUCTURE), np.uint8)
    is_quote = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(is_quote) | is_quote)]  # those outside strings
    changes = _DEPTH_CHANGES[marks]
    if (values := int(np.count_nonzero(changes >= 0))) > _MAX_VALUES:  # each follows a comma or an opening
        raise ApiError(400, f"the body must have at most {_MAX_VALUES:,} JSON values, found {values:,}")
    if (depth := int(np.cumsum(changes[changes != 0], dtype=np.int32).max(initial=0))) > _MAX_DEPTH:
        raise ApiError(400, f"the body's nesting must be at most {_MAX_DEPTH} deep, found {depth:,}")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"a number must be finite, found {text:.80}")
    return number
