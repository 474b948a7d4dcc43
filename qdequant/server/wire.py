"""JSON and server-sent events as they are sent."""

import json
import secrets
from typing import Any

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
"""Gives only ASCII, since some clients also cut lines at Unicode's other line breaks."""


def data_event(data: object) -> str:
    return f"data: {to_json(data)}\n\n"


def named_event(kind: str, /, **fields: Any) -> str:
    """An event that has its type both as its name and in its data."""
    return f"event: {kind}\n{data_event({'type': kind, **fields})}"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
